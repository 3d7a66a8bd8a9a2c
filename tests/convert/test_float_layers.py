"""A float layer holds its function as data, so its Model is stored like any other."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from networks import calibrate, kernel, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
WEIGHTS, X = {"first": kernel(4, 6), "gain": normal(6), "last": kernel(6, 3)}, normal(8, 5, 4)


def fn(w, x):
    return jnp.sort(jax.nn.standardize(x @ w["first"]) * w["gain"], 1) @ w["last"]


@pytest.fixture(scope="module")
def scales():
    with jax.numpy_rank_promotion("allow"):
        return calibrate(fn, WEIGHTS, X, recipe=jq.Recipe(overrides={"last": "float"}))


@pytest.fixture
def model(scales):
    return jq.convert(fn, scales, WEIGHTS, X[:2])


@pytest.mark.thorough
def test_equal_conversions_have_equal_structures(model, scales):
    jax.clear_caches()
    again = jq.convert(lambda *a: fn(*a), scales, jax.tree.map(lambda w: w / 2, WEIGHTS), X[:2])
    assert jax.tree.structure(again) == jax.tree.structure(model)
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), model, again)
    found = jax.vmap(lambda m: m(X).values)(both)
    assert_same(found, np.stack([model(X).values, again(X).values]))


def test_it_is_stored_and_takes_any_batch(model, scales, tmp_path):
    expected = jq.simulate(fn, scales)(WEIGHTS, X)
    jq.save(model, tmp_path / "model.safetensors")
    with jq.use_backend("jnp"):
        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 4"), np.float32)
        stored = jax.export.export(jax.jit(lambda m, x: m(x)))(model, any_batch).serialize()
    loaded = jq.load(tmp_path / "model.safetensors")
    for run in (
        loaded,
        jax.vmap(pickle.loads(pickle.dumps(model))),
        lambda x: jax.export.deserialize(stored).call(loaded, x),
    ):
        for size in (1, 7):
            assert_same(run(X[:size]).dequantize(), expected[:size])
    assert loaded(X[:0]).shape == (0, 5, 3)
    assert_same(loaded(X.reshape(2, 4, 5, 4)).dequantize(), expected.reshape(2, 4, 5, 3))


@pytest.mark.thorough
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("way", ["automatic", "explicit", "shard_map"])
def test_it_runs_on_a_mesh(way, model, scales):
    kind, rows = AxisType.Explicit if way == "explicit" else AxisType.Auto, PartitionSpec("data")
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    expected = model(X).dequantize()

    def run(x):
        return model(x).dequantize()

    if way == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, rows))
        compiled = jax.jit(run).lower(x).compile()
        converted_here = pickle.dumps(jq.convert(fn, scales, WEIGHTS, X[:2]))
    assert "all-gather" not in compiled.as_text()
    assert_same(compiled(x), expected)
    assert_same(pickle.loads(converted_here)(X).dequantize(), expected)


def test_a_callback_runs_but_cannot_be_stored(tmp_path):
    def fn(_, x):
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(np.sin, result, x, vmap_method="expand_dims")

    model = jq.convert(fn, calibrate(fn, (), X), (), X)
    np.testing.assert_allclose(model(X).dequantize(), np.sin(X), atol=0.03)
    for store in pickle.dumps, lambda model: jq.save(model, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match="layer 'pure_callback_0' cannot be stored"):
            store(model)
