"""Loaded weights under `dynamic`: transposed, stacked, sharded and stored."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf_files import loaded, read
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from packed_functions import assert_near, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
X, IDS = normal(3, 512), np.int32([5, 0, 63])
USES = {
    "transposed": (lambda w: X @ w.T, 1),
    "on the left": (lambda w: w @ X.T, 1),
    "by heads": (lambda w: jnp.einsum("hck,tk->thc", w.reshape(4, 16, 512), X), 1),
    "split": (lambda w: X @ jnp.split(w, 2)[1].T, 1),
    "in bfloat16": (lambda w: X.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T, 1),
    "along its other axis": (lambda w: X[:, :64] @ w, 0),
    "looked up": (lambda w: w[IDS], 0),
    "for a gradient": (lambda w: jax.grad(lambda x: (x @ w.T).sum())(X), 0),
}


def kernels_in(compiled):
    return compiled.as_text().count('custom_call_target="jaxquant_block_product')


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_1", "IQ4_XS"])
@pytest.mark.parametrize("use", USES)
def test_uses_of_a_matrix(on_cpu, tmp_path, name, use):
    (w, floats), (fn, kernels) = loaded(tmp_path, name, 64, 512), USES[use]
    compiled = jax.jit(jq.dynamic(fn)).lower(w).compile()
    assert_near(compiled(w), fn(jnp.asarray(floats)))
    assert kernels_in(compiled) == kernels


def test_a_gradient_passes_through_the_kernel(tmp_path):
    w, floats = loaded(tmp_path, "Q5_K", 64, 512)
    found = jax.grad(jq.dynamic(lambda x, w: (x @ w.T).sum()))(X[0], w)
    assert_near(found, floats.sum(0), 1e-5)  # Only the order of float32 sums differs.


def test_experts_are_read_in_place(on_cpu, tmp_path):
    def fn(w, sizes):
        return jax.lax.ragged_dot(X, w.swapaxes(1, 2), sizes), X @ w[sizes[0]].T

    (w, floats), sizes = loaded(tmp_path, "MXFP4", 4, 24, 512), np.int32([1, 0, 2, 0])
    compiled = jax.jit(jq.dynamic(fn)).lower(w, sizes).compile()
    assert_near(compiled(w, sizes), fn(jnp.asarray(floats), sizes))
    assert kernels_in(compiled) == 2


def scanned(w):
    return jax.lax.scan(lambda _, own: (None, X @ own["up"].T * own["gain"]), None, w)[1]


@pytest.mark.parametrize(
    "names", [["Q4_K"] * 3, ["Q4_K", "Q6_K", "Q4_K", "Q4_1"]], ids=["alike", "mixed"]
)
def test_layers_are_stacked_for_scan(on_cpu, tmp_path, names):
    pairs = [loaded(tmp_path, name, 32, 512, seed=i) for i, name in enumerate(names)]
    layers, floats = (
        [{"up": pair[side], "gain": np.float32(i + 1)} for i, pair in enumerate(pairs)]
        for side in (0, 1)
    )
    stack, floats = jq.stack_weights(layers), jq.stack_weights(floats)
    np.testing.assert_array_equal(jq.dequantize_weights(stack)["up"], floats["up"])
    compiled = jax.jit(jq.dynamic(scanned)).lower(stack).compile()
    assert_near(compiled(stack), scanned(floats))
    assert kernels_in(compiled) == len(set(names))
    if len(set(names)) == 1:
        assert_same(compiled(jax.tree.map(lambda *x: jnp.stack(x), *layers)), compiled(stack))
    else:
        with pytest.raises(ValueError, match="scanned or indexed only inside"):
            jq.dynamic(lambda w: X @ w["up"].T)(jax.tree.map(lambda x: x[0], stack))
    jax.tree.map(assert_same, jq.unstack_weights(stack), layers)
    with pytest.raises(ValueError, match="take each layer's prefix off"):
        jq.stack_weights([{"0.up": X}, {"1.up": X}])
    with pytest.raises(ValueError, match="'up' must have one shape in all layers"):
        jq.stack_weights([layers[0], {"up": X, "gain": 1.0}])


def test_they_are_stored_whole(tmp_path):
    tensors = {name: loaded(tmp_path, name, 20, 256)[0] for name in ("Q4_K", "Q5_1", "MXFP4")}
    jq.save(tensors, path := tmp_path / "a.safetensors")
    exported = jax.export.export(jax.jit(lambda w: w))(tensors).serialize()
    for found in (
        jq.load(path),
        pickle.loads(pickle.dumps(tensors)),
        jax.export.deserialize(exported).call(tensors),
    ):
        assert jax.tree.structure(found) == jax.tree.structure(tensors)
        jax.tree.map(assert_same, found, tensors)
    with pytest.raises(ValueError, match="the values of the weight MXFP4 must be int8"):
        jq.dequantize_weights(jax.tree.map(lambda x: x.astype(np.float32), tensors))


def test_they_are_no_arrays(tmp_path):
    w, _ = loaded(tmp_path, "Q4_0", 16, 64)
    assert (w.dtype, w.ndim, w.nbytes) == (np.float32, 2, 576)
    with pytest.raises(TypeError, match="is no array"):
        np.asarray(w)
    cast = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float16 else x, w)
    with pytest.raises(ValueError, match="the scale of .* must be float16"):
        jq.dequantize_weights(cast)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q6_K"])
@pytest.mark.parametrize(
    "spec", [P(None, ("x", "y")), P(None, "y", "x"), P("x", None, "y")], ids=str
)
def test_shards_have_the_same_values_and_gather_nothing(on_cpu, tmp_path, kind, name, spec):
    def fn(w, x):
        return jnp.einsum(
            "enk,tk->etn", w, x, **({"out_sharding": P()} if kind == AxisType.Explicit else {})
        )

    (w, floats), mesh = loaded(tmp_path, name, 2, 40, 512), mesh_of(kind)
    sharded = jq.shard_weights({"w": w}, NamedSharding(mesh, spec))["w"]
    assert all(
        4 * leaf.addressable_shards[0].data.size == leaf.size for leaf in jax.tree.leaves(sharded)
    )
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(jq.dequantize_weights(sharded), floats)
        compiled = jax.jit(jq.dynamic(fn)).lower(sharded, np.asarray(X)).compile()
        assert_near(compiled(sharded, np.asarray(X)), np.einsum("enk,tk->etn", floats, X))
    assert kernels_in(compiled) == 1 and not re.search(r"= \(?s(8|16)\[.*all-", compiled.as_text())
    jq.gguf.save({"w": sharded}, tmp_path / "a.gguf")
    np.testing.assert_equal(read(tmp_path / "a.gguf")["w"], (name, floats))


@pytest.mark.thorough
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, None, "y")], ids=str)
def test_leaves_that_are_placed_by_hand_give_the_same_result(on_cpu, tmp_path, spec):
    stack = jq.stack_weights({"up": loaded(tmp_path, "Q4_K", 32, 512, seed=i)[0]} for i in (0, 1))
    placed = jax.device_put(stack, NamedSharding(mesh_of(AxisType.Auto), spec))
    fn = jax.jit(jq.dynamic(lambda w: scanned(w | {"gain": jnp.ones(2)})))
    assert_same(fn(placed), fn(stack))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P(None, ("x", "y")), "multiple of 256 along .* got 128"),
        (P(("x", "y")), "cannot be cut into"),
    ],
    ids=str,
)
def test_shards_that_are_refused(tmp_path, spec, message):
    with pytest.raises(ValueError, match=message):
        jq.shard_weights(
            loaded(tmp_path, "Q4_K", 6, 512)[0], NamedSharding(mesh_of(AxisType.Auto), spec)
        )
