"""Weights that a function slices, joins or scales, and the experts of `ragged_dot`."""

import warnings

import block_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packed_functions import FOUR_BITS, as_floats, assert_near, check, equations, is_packed, normal

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]

X = normal(3, 64)


def each(parts):
    return [X @ part for part in parts]


def in_layers(step):
    return lambda w: jax.lax.scan(lambda x, own: (jnp.tanh(step(x, own))[:, :64], None), X, w)[0]


# Each has a function of the weights, their shapes, and the products in each call of the kernel.
CASES = {
    "split unevenly": (lambda w: each(jnp.split(w, [64, 81], 1)), (64, 98), [1]),
    "split as grouped heads": (lambda w: each(jnp.split(w, [64, 80], 1)), (64, 96), [1]),
    "a half and two quarters": (lambda w: each(jnp.split(w, [64, 96], 1)), (64, 128), [2]),
    "sliced and transposed": (lambda w: each([w[:50].T, w[50:].T]), (70, 64), [1]),
    "sliced into heads": (
        lambda w: jnp.einsum("td,dhk->htk", X, w[:, 16:64].reshape(64, 3, 16)),
        (64, 80),
        [1],
    ),
    "sliced along the depth": (lambda w: X @ w[:64] + X[:, :9] @ w[64:], (73, 20), [1, 1]),
    "sliced in a stack": (
        in_layers(lambda x, w: x @ w[:, :70] + x @ w[:, 70:71]),
        (3, 64, 71),
        [1],
    ),
    "experts that are split": (
        lambda w: each(jnp.split(w, 2, -1)),
        (2, 64, 32),
        [2],
    ),
    "ragged experts that are split unevenly": (
        lambda w: [
            jax.lax.ragged_dot(X, part, jnp.array([1, 2])) for part in jnp.split(w, [20], -1)
        ],
        (2, 64, 32),
        [1, 1],
    ),
    "split before a scan": (lambda w: in_layers(jnp.matmul)(w[1:, :, :64]), (4, 64, 80), [1]),
    "a slice of what is divided": (
        lambda w: X @ (w / np.float32(np.arange(70) < 64)[:, None])[:64],
        (70, 20),
        [1],
    ),
    "times a number": (lambda w: X @ (0.5 * w), (64, 20), [1]),
    "over a number": (lambda w: X @ (w / 8).T, (20, 64), [1]),
    "times a gain for each column": (lambda w: X @ (w[0] * w[1]), [(64, 20), (20,)], [1]),
    "times a gain for each depth": (
        lambda w: (w[1][:, None] * w[0]).T @ X.T,
        [(64, 20), (64,)],
        [1],
    ),
    "scaled and reshaped": (
        lambda w: jnp.einsum("td,dhk->thk", X, (w[0] * w[1]).reshape(64, 4, 5)),
        [(64, 20), (20,)],
        [1],
    ),
    "a scaled stack": (
        lambda w: in_layers(jnp.matmul)(w[0] * w[1]),
        [(3, 64, 64), (3, 1, 64)],
        [1],
    ),
    "joined": (lambda w: X @ jnp.concatenate(w, 1), [(64, 20), (64, 33)], [2]),
    "joined and transposed": (lambda w: X @ jnp.concatenate(w).T, [(20, 64), (33, 64)], [2]),
    "joined along the depth": (lambda w: X @ jnp.concatenate(w), [(24, 20), (40, 20)], [1, 1]),
    "stacked": (lambda w: jnp.einsum("td,sdf->stf", X, jnp.stack(w)), [(64, 20)] * 2, [2]),
    "joined stacks": (
        lambda w: in_layers(jnp.matmul)(jnp.concatenate(w, 2)),
        [(3, 64, 40), (3, 64, 24)],
        [2],
    ),
}


def weights_of(shapes):
    if isinstance(shapes, tuple):
        return normal(*shapes)
    return [normal(*shape, seed=seed) + (len(shape) == 1) for seed, shape in enumerate(shapes)]


def made_floats(fn, *args):
    """The size of the greatest array of floats that the function computes."""
    made = [v.aval for e in equations(jax.make_jaxpr(fn)(*args)) for v in e.outvars]
    return max(aval.size for aval in made if aval.dtype == np.float32)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_serves_and_no_weight_is_decoded(name):
    fn, shapes, calls = CASES[name]
    small = check(fn, weights_of(shapes), calls=calls)
    assert made_floats(jq.dynamic(fn), small) < 24 * 20
    packed = [w for w in jax.tree.leaves(small, is_leaf=is_packed) if is_packed(w)]
    assert all(w.values.nbytes < 1.5 * as_floats(w).size for w in packed)  # Little is padding.


def test_a_joined_weight_may_have_a_part_in_float():
    fn, shapes, _ = CASES["joined"]
    check(fn, weights_of(shapes), calls=[1], recipe=jq.Recipe(overrides={"1": "float"}))


def test_a_token_that_is_joined_to_activations_is_no_matrix():
    weights = {"token": normal(4, 64), "w": normal(64, 20)}
    small = check(lambda w, x: jnp.concatenate([w["token"], x]) @ w["w"], weights, X, calls=[1])
    assert not is_packed(small["token"])


def test_a_scaled_table_is_looked_up():
    ids = np.int32([5, 299, 0])
    small = check(lambda w, ids: (w * 8)[ids], normal(300, 64), ids, calls=[], tolerance=0)
    assert is_packed(small)


def test_a_gain_gets_its_gradient():
    fn, shapes, _ = CASES["times a gain for each column"]
    w, gain = jq.quantize_weights(fn, weights_of(shapes))
    found, expected = (
        jax.grad(lambda gain, w=own: jnp.square(jq.dynamic(fn)([w, gain])).sum())(gain)
        for own in (w, as_floats(w))
    )
    assert_near(found, expected)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize("sizes", [[9, 0, 1, 20], [0, 0, 30, 0], [3, 4, 5, 6]], ids=str)
def test_ragged_dot_reads_each_groups_matrix(backend, sizes):
    def fn(w, x, sizes):
        return jax.lax.ragged_dot(x, w, sizes)

    x, sizes = normal(30, 64), np.int32(sizes)
    small = jq.quantize_weights(fn, normal(4, 64, 70), x, sizes, recipe=FOUR_BITS)
    found, first = jax.jit(jq.dynamic(fn))(small, x, sizes), 0
    for group, size in enumerate(sizes):
        w = jax.tree.map(lambda leaf, group=group: leaf[group], small).unpack()
        oracle.assert_product(found[first : first + size], x[first : first + size], w, 32)
        first += size
    assert not found[first:].any()
    assert made_floats(jq.dynamic(fn), small, x, sizes) < 64 * 70


def test_ragged_dot_in_a_stack_and_its_gradient():
    def fn(w, x, sizes):
        def layer(x, own):
            return jnp.tanh(jax.lax.ragged_dot(x, own.swapaxes(1, 2), sizes)), None

        return jax.lax.scan(layer, x, w)[0]

    x, sizes = normal(200, 64), np.int32([120, 7, 73])
    small = check(fn, normal(2, 3, 64, 64), x, sizes, calls=[1])

    def gradient(w, x):
        return jax.grad(lambda x: jq.dynamic(fn)(w, x, sizes).sum())(x)

    assert_near(jax.jit(gradient)(small, x), jax.jit(gradient)(as_floats(small), x))
    assert made_floats(gradient, small, x) <= 2 * 200 * 64  # No row has a copy of its matrix.


def test_an_adapter_that_comes_as_an_argument_is_warned_of_too():
    with pytest.warns(UserWarning, match="'w' .* because of `add`"):
        jq.quantize_weights(
            lambda w, x, d: x @ (w["w"] + d).T, {"w": normal(1024, 64)}, X, normal(1024, 64)
        )


def test_a_large_matrix_in_float_is_named_with_its_line():
    def fn(w, x):
        x = x @ w["plain"] + w["positions"][:3]
        x = x @ jnp.tanh(w["squashed"])  # the line at fault
        return x @ (w["merged"] + w["a"] @ w["b"])

    weights = dict.fromkeys(
        ["plain", "positions", "squashed", "merged", "unused"], normal(256, 256)
    )
    weights |= {"a": normal(256, 4), "b": normal(4, 256)}
    with pytest.warns(UserWarning, match="stay in float") as caught:
        jq.quantize_weights(fn, weights, normal(3, 256))
    (warning,), line = caught, fn.__code__.co_firstlineno + 2
    assert warning.filename == __file__
    assert f"'squashed' (256, 256), because of `tanh` at {__file__}:{line}" in str(warning.message)
    assert [name for name in weights if repr(name) in str(warning.message)] == [
        "squashed",
        "merged",
    ]
    with warnings.catch_warnings(action="error"):
        accepted = jq.Recipe(overrides={"squashed": "float", "merged": "float"})
        jq.quantize_weights(fn, weights, normal(3, 256), recipe=accepted)
