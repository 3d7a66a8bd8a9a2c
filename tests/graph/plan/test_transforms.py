"""A plan under JAX's transformations, in threads, and in stored programs."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import Network, plan_counts
from jax.experimental import checkify, serialize_executable
from networks import calibrate, normal
from samples import assert_same, compiled_text, kernel_calls

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("on_cpu")


def new_case():
    net = Network()
    x = net.conv(net.image(24, 24, 3), 32, 3, activation="relu")
    x = net.binary("Add", x, net.conv(net.conv(x, None, 3), 32))
    model, (x,), (y,) = net.case(net.dense(net.pool("MAX", x, 2, 2), 10), batch=8)
    return model, x, y


@pytest.fixture(scope="module")
def case():
    return new_case()


def on_shards(run, x):
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    return jax.jit(jax.shard_map(run, mesh=mesh, out_specs=jax.P("batch")))(x)


def on_mesh(axis_type):
    def transform(run, x):
        mesh = jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
        y = jax.jit(run)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch"))))
        assert y.sharding.spec[0] == "batch"
        return y

    return transform


def without_jit(run, x):
    with jax.disable_jit():
        return run(x)


def exported(shape):
    def transform(run, x):
        names = "product", "binary", "pool"
        allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jaxquant_{n}_v1") for n in names]
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, like=x.shape), x.dtype)
        stored = jax.export.export(jax.jit(run), platforms=["cpu"], disabled_checks=allowed)(
            spec
        ).serialize()
        return jax.export.deserialize(stored).call(x)

    return transform


def reloaded(run, x):
    stored = serialize_executable.serialize(jax.jit(run).lower(x).compile())
    devices = jax.devices("cpu")[:1]
    return serialize_executable.deserialize_and_load(*stored, "cpu", devices)(x)


# Each comes with the number of plans that it runs.
TRANSFORMS = {
    "vmap": (lambda run, x: jax.vmap(run)(x), 1),
    "nested vmap": (
        lambda run, x: jax.vmap(jax.vmap(run), 1, 1)(x.reshape(2, 2, 2, *x.shape[1:])).reshape(
            8, -1
        ),
        1,
    ),
    "scan": (lambda run, x: jax.lax.map(run, x), 8),
    "cond": (lambda run, x: jax.lax.cond(x.max() > 0, run, lambda x: -run(x), x), 1),
    "remat": (lambda run, x: jax.checkpoint(run)(x), 1),
    "checkify": (lambda run, x: checkify.checkify(run, checkify.all_checks)(x)[1], 1),
    "shard_map": (on_shards, 4),
    "a stored executable": (reloaded, 1),
    "an automatic mesh": (on_mesh(jax.sharding.AxisType.Auto), 0),
    "an explicit mesh": (on_mesh(jax.sharding.AxisType.Explicit), 0),
    "disable_jit": (without_jit, 0),
    "export": (exported("..."), 0),
    "export for any batch": (exported("batch, ..."), 0),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(case, name):
    (model, x, expected), (transform, plans) = case, TRANSFORMS[name]
    with plan_counts() as counts:
        assert_same(transform(lambda x: model(x).values, x), expected)
    assert counts.get("plan", 0) == plans


def test_it_is_one_call_unless_the_model_is_an_argument(case):
    model, x, expected = case
    assert kernel_calls(compiled_text(model, x)) == 1
    with plan_counts() as counts:
        assert_same(jax.jit(lambda model, x: model(x).values)(model, x), expected)
    assert not counts


def test_vmap_over_one_of_two_inputs():
    net = Network()
    y = net.binary("Sub", net.conv(net.image(3, 4, 5), 6), net.image(3, 4, 6))
    model, (a, b), (expected,) = net.case(y, batch=3)
    with plan_counts() as counts:
        found = np.asarray(jax.vmap(lambda a: model(a, b[1]).values)(a))
    assert_same(found[1], expected[1])
    assert counts["plan"] == 1


def test_a_float_layer_parts_two_plans():
    def fn(weights, x):
        return jnp.cumsum(jax.nn.relu(x @ weights[0]), 1) @ weights[1]

    weights, x = [normal(12, 20), normal(20, 5)], normal(6, 12)
    scales = calibrate(fn, weights, x)
    model = jq.convert(fn, scales, weights, x)
    with plan_counts() as counts:
        assert_same(model(x).dequantize(), jq.simulate(fn, scales)(weights, x))
    assert (counts["plan"], counts["product"]) == (2, 2)


def test_a_gradient_passes_a_frozen_model(case):
    model, x, expected = case
    slope = jax.jit(jax.grad(lambda gain: (gain * model(x).values.astype(np.float32)).sum()))(1.0)
    assert float(slope) == expected.sum()


def test_concurrent_calls(case):
    model, x, expected = case
    run, order = jax.jit(lambda x: model(x).values), np.arange(400) % 8
    with concurrent.futures.ThreadPoolExecutor(8) as pool, plan_counts() as counts:
        on_cpu = [jax.device_put(example, jax.devices("cpu")[0]) for example in x]
        found = list(pool.map(lambda i: np.asarray(run(on_cpu[i])), order))
    assert_same(found, expected[order])
    assert counts["plan"] == 400
