"""`dynamic` keeps a function's signature, its control flow and its derivatives."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec
from packed_functions import FOUR_BITS, as_floats, assert_near, check, is_packed, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("lenient")]

X = normal(4, 64)
STACK = {"w": normal(3, 64, 64) / 2, "b": normal(3, 64)}


def layer(x, own):
    return jnp.tanh(x @ own["w"] + own["b"])


def nth(w, index):
    return jax.tree.map(lambda leaf: leaf[index], w)


def scanned(w, x, **options):
    return lax.scan(lambda x, own: (layer(x, own), x), x, w, **options)


def until_small(w, x):
    def body(state):
        return state[0] + 1, layer(state[1], nth(state[2], state[0] % 3)), state[2]

    return lax.while_loop(lambda state: state[0] < 2 + (x[..., 0] > 0).sum(), body, (0, x, w))[:2]


@jax.custom_vjp
def with_halved_gradient(x, w):
    return x @ w


with_halved_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T / 2, None))


@jax.custom_jvp
def with_doubled_gradient(x, w):
    return x @ w


with_doubled_gradient.defjvp(lambda p, t: (p[0] @ p[1], 2 * t[0] @ p[1]))

DIFFERENTIABLE = {
    "scan": (scanned, [1]),
    "scan backwards": (lambda w, x: scanned(w, x, reverse=True, unroll=2), [1]),
    "scan over time": (
        lambda w, x: lax.scan(lambda h, x: (layer(h + x, nth(w, 1)), h), x[0], x),
        [1],
    ),
    "carried": (
        lambda w, x: lax.scan(
            lambda c, i: ((layer(c[0], nth(c[1], i)), c[1]), i), (x, w), jnp.arange(3)
        )[0][0],
        [1],
    ),
    "fori_loop": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, nth(w, i)), x), [1]),
    "unrolled": (lambda w, x: layer(layer(x, nth(w, 0)), nth(w, -1)), [1, 1]),
    "cond": (
        lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda x, o: -layer(x, o), x, nth(w, 2)),
        [1, 1],
    ),
    "remat": (
        lambda w, x: lax.scan(jax.checkpoint(lambda x, o: (layer(x, o), None)), x, w)[0],
        [1],
    ),
    "nested jit": (lambda w, x: jax.jit(lambda w, x: jax.jit(scanned)(w, x))(w, x), [1]),
    "vmap over layers": (lambda w, x: jax.vmap(layer, (None, 0))(x, w), [1]),
    "custom_vjp": (lambda w, x: with_halved_gradient(x, w["w"][1]), [1]),
    "custom_jvp": (lambda w, x: with_doubled_gradient(x, w["w"][1]), [1]),
}
FUNCTIONS = DIFFERENTIABLE | {
    "while": (until_small, [1]),
    "while under vmap": (lambda w, x: jax.vmap(until_small, (None, 0))(w, x), [1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_products_inside_take_the_kernel(name):
    fn, calls = FUNCTIONS[name]
    small = check(fn, STACK, X, calls=calls)
    assert is_packed(small["w"])
    assert small["b"] is STACK["b"]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_over_frozen_weights(name):
    fn, _ = DIFFERENTIABLE[name]
    small = jq.quantize_weights(fn, STACK, X, recipe=FOUR_BITS)

    def gradient(fn, frozen):
        def loss(b, x):
            return jnp.sin(jax.tree.leaves(jax.jit(fn)({"w": frozen, "b": b}, x))[0]).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(STACK["b"], X)

    assert_near(gradient(jq.dynamic(fn), small["w"]), gradient(fn, as_floats(small)["w"]))


def test_a_stack_can_also_be_scanned_or_mapped_from_outside():
    small = jq.quantize_weights(scanned, STACK, X, recipe=FOUR_BITS)
    outside = lax.scan(lambda x, own: (jq.dynamic(layer)(x, own), x), X, small)
    assert_near(outside, jq.dynamic(scanned)(small, X), 1e-3)
    mapped = jax.vmap(jq.dynamic(layer), (None, 0))(X, small)
    assert_near(mapped, jax.vmap(layer, (None, 0))(X, as_floats(small)))


def test_under_shard_map():
    small = jq.quantize_weights(scanned, STACK, X, recipe=FOUR_BITS)
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("i")), "out_specs": PartitionSpec("i")}

    def fn(w, x):
        return scanned(w, x)[0] + w["w"].sum((0, 1))

    found = jax.jit(jax.shard_map(jq.dynamic(fn), mesh=mesh, **specs))(small, X)
    assert_near(found, fn(as_floats(small), X))


def test_arguments_and_results_of_any_kind():
    seen = []

    def fn(x, key, *, weights, mask=None, repeats=1, name="layer"):
        """A docstring."""
        for _ in range(repeats):
            x = x @ weights["w"] + jax.random.normal(key, x.shape)
        jax.debug.callback(seen.append, mask.sum())
        return {
            "y": jnp.where(mask, x, 0),
            "key": key,
            "name": name.upper(),
            "n": repeats,
            "no": None,
        }

    key, mask, weights = jax.random.key(0), X > 0, nth(STACK, 0)
    small = jq.quantize_weights(lambda w: fn(X, key, weights=w, mask=mask), weights)
    assert inspect.signature(jq.dynamic(fn)) == inspect.signature(fn)
    for count in 1, 4:
        options = {"mask": mask[:count], "repeats": 2}
        found = jq.dynamic(fn)(X[:count], key, weights=small, **options)
        assert_near(found.pop("y"), fn(X[:count], key, weights=as_floats(small), **options)["y"])
        assert found == {"key": key, "name": "LAYER", "n": 2, "no": None}
    jax.effects_barrier()
    assert seen == [mask[:1].sum()] * 2 + [mask.sum()] * 2


def test_float_weights_run_as_written():
    assert_same(jq.dynamic(layer)(X, nth(STACK, 0)), layer(X, nth(STACK, 0)))


def test_export_with_a_symbolic_batch():
    small = jq.quantize_weights(scanned, STACK, X, recipe=FOUR_BITS)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 64"), np.float32)
    with jq.use_backend("jnp"):
        stored = jax.export.export(jax.jit(jq.dynamic(scanned)))(small, batch).serialize()
    assert_near(jax.export.deserialize(stored).call(small, X), scanned(as_floats(small), X))
