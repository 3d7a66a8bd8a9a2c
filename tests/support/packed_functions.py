"""Compares `dynamic(fn)` on packed weights with `fn` itself on their floats."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant.ops.formats.mixed_stack import MixedStack

FOUR_BITS = jq.Recipe(weights=4, block_size=32)


def is_packed(leaf):
    return isinstance(leaf, jq.ops.PackedWeights | MixedStack)


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(0, 0.2, shape))


def as_floats(small):
    """By `unpack`, and so apart from the views that `dynamic` and `dequantize_weights` use."""

    def floats(leaf):
        if isinstance(leaf, MixedStack):
            parts = [list(floats(part)) for part in leaf.parts]
            return jnp.stack([parts[place].pop(0) for place in leaf.places])
        return leaf.unpack().dequantize().astype(leaf.float_dtype) if is_packed(leaf) else leaf

    return jax.tree.map(floats, small, is_leaf=is_packed)


def equations(jaxpr):
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def kernel_calls(function, *args):
    """The number of products in each call of the kernel."""
    found = equations(jax.make_jaxpr(function)(*args))
    return [len(e.outvars) for e in found if e.primitive.name == "jaxquant_block_product"]


def assert_near(found, expected, tolerance=0.03):
    """Rows of 8 bits move a result by about one part in a hundred, and any mix-up by all of it."""

    def compare(found, expected):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        found, expected = np.float64(found), np.float64(expected)
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)

    jax.tree.map(compare, found, expected)


def check(fn, weights, *args, calls, recipe=FOUR_BITS, tolerance=0.03):
    small = jq.quantize_weights(fn, weights, *args, recipe=recipe)
    assert_near(as_floats(small), weights, 0.15)
    assert kernel_calls(jq.dynamic(fn), small, *args) == calls
    expected = jax.jit(fn)(as_floats(small), *args)
    assert_near(jax.jit(jq.dynamic(fn))(small, *args), expected, tolerance)
    return small
