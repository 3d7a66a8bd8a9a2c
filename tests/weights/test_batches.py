"""With batches, `quantize_weights` makes up for its errors, and spends bits where they help."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packed_functions import FOUR_BITS, as_floats, normal
from samples import assert_same

import jaxquant as jq
from jaxquant._weights.calibration import compensation
from jaxquant._weights.quantizers.gptq import quantize_with_compensation

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]


def inputs(seed, count=200, width=64):
    """Like real activations, they vary far more along some directions than along others."""
    spectrum = np.float32(0.85 ** np.arange(width))[:, None]
    return normal(count, width, seed=seed) @ (10 * spectrum * normal(width, width, seed=99))


def error(fn, small, weights, *args):
    found, expected = jax.jit(jq.dynamic(fn))(small, *args), jax.jit(fn)(weights, *args)
    return float(
        np.square(np.float32(found - expected)).sum() / np.square(np.float32(expected)).sum()
    )


def bits(small, weights):
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(small))
    return 8 * nbytes / sum(leaf.size for leaf in jax.tree.leaves(weights))


def format_of(small):
    return jax.tree.structure(small), list(map(jax.typeof, jax.tree.leaves(small)))


def layer(x, w):
    return x + jnp.tanh(x @ w) / 2


def stack(w, x):
    return jax.lax.scan(lambda x, own: (layer(x, own), None), x, w)[0]


def experts(w, x):
    group = jnp.sort(x[:, :3].argmax(1))
    return jax.lax.ragged_dot(x, w, jnp.bincount(group, length=3))


def until(w, x):
    return jax.lax.while_loop(
        lambda s: s[1] < 3, lambda s: (layer(s[0], w[s[1]]), s[1] + 1), (x, 0)
    )[0]


def recurrent(w, x):
    step = lambda h, x: (jnp.tanh(x @ w[0] + h @ w[1] / 2),) * 2  # noqa: E731
    return jax.lax.scan(step, jnp.zeros((len(x) // 5, 64)), x.reshape(5, -1, 64))[1]


FUNCTIONS = {
    "a list": lambda w, x: layer(layer(x, w[0]), w[1].T),
    "a scan": stack,
    "a loop with an index": lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "a loop of unknown length": until,
    "a branch": lambda w, x: jax.lax.cond(x.std() > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "a checkpoint under vmap": lambda w, x: jax.vmap(jax.checkpoint(stack), (None, 0))(w, x),
    "a recurrence": recurrent,
    "a shared stack": lambda w, x: stack(w, stack(w, x)),
    "experts": experts,
    "heads": lambda w, x: jnp.einsum("td,hkd->htk", x, w),
    "slices": lambda w, x: jnp.hstack([x @ (2 * w[0])[:, :41], x @ w[0][:, 41:]]),
    "bfloat16": lambda w, x: stack(w.astype(jnp.bfloat16), x.astype(jnp.bfloat16)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_on_other_data_falls_and_the_format_stays(name):
    fn, w, batches = FUNCTIONS[name], normal(3, 64, 64), [(inputs(0),), (inputs(1),)]
    plain, small = (
        jq.quantize_weights(fn, w, inputs(0), recipe=FOUR_BITS, batches=given)
        for given in (None, iter(batches))
    )
    assert format_of(small) == format_of(plain)
    assert error(fn, small, w, inputs(2)) < 0.6 * error(fn, plain, w, inputs(2))


@pytest.mark.parametrize(
    ("options", "depth"),
    [
        ({"weights": 4}, 70),
        ({"weights": 4, "per_channel": False}, 64),
        ({"weights": "uint4", "block_size": 64}, 150),
        ({"weights": 3, "block_size": 128}, 70),
        ({"block_size": 32}, 70),
    ],
    ids=str,
)
def test_every_kind_of_recipe(options, depth):
    fn, w, x = lambda w, x: x @ w, normal(depth, 20), inputs(0, 500, depth)
    plain, small = (
        jq.quantize_weights(fn, w, x, recipe=jq.Recipe(**options), batches=given)
        for given in (None, [x])
    )
    assert format_of(small) == format_of(plain)
    before, after = (
        np.square(inputs(1, 500, depth) @ (as_floats(own) - w)).sum() for own in (plain, small)
    )
    assert after < 0.5 * before


def test_the_codes_are_those_of_the_published_algorithm():
    w, x = normal(48, 30), np.float64(inputs(0, 500, 48))
    hessian = x.T @ x / np.square(x).sum(0).mean() + 0.01 * np.eye(48)
    found = quantize_with_compensation(w, np.float32(hessian), jq.Recipe(weights=4))
    order, scale = np.argsort(-hessian.diagonal()), np.abs(w).max(0) / 7
    rest, inverse, codes = np.float64(w[order]), np.linalg.inv(hessian[order][:, order]), []
    for i in range(48):
        codes.append(np.clip(np.rint(rest[i] / scale), -7, 7))
        rest -= np.outer(inverse[:, i] / inverse[i, i], rest[i] - codes[i] * scale)
        inverse -= np.outer(inverse[:, i], inverse[i] / inverse[i, i])
    # A float32 sum may fall on the other side of a tie, which changes the rest of that column.
    assert (np.asarray(found.values)[order] == codes).all(0).mean() > 0.9


@pytest.fixture
def held(monkeypatch):
    """The statistics of each round."""
    rounds, measure = [], compensation._measure
    spy = lambda *given: rounds.append(measure(*given)) or rounds[-1]  # noqa: E731
    monkeypatch.setattr(compensation, "_measure", spy)
    return rounds


def test_a_small_sample_of_unrelated_inputs_does_no_harm():
    fn, w, x = lambda w, x: x @ w, normal(128, 64), normal(160, 128)
    plain, small = (
        jq.quantize_weights(fn, w, x, recipe=FOUR_BITS, batches=own) for own in (None, [x])
    )
    # With the paper's damping alone, the error on other inputs would more than double.
    assert np.square(as_floats(small) - w).sum() < 1.25 * np.square(as_floats(plain) - w).sum()


def test_a_layer_sees_the_quantized_layers_before_it_and_is_measured_alone(held):
    w, x = normal(4, 64, 64), inputs(0)
    floats = as_floats(jq.quantize_weights(stack, w, x, recipe=FOUR_BITS, batches=[x, x[:50]]))
    assert list(map(len, held)) == [1] * 4
    rows = np.concatenate([stack(floats[:3], own) for own in (x, x[:50])])
    # The float weights would give a matrix that differs by one part in twenty.
    np.testing.assert_allclose(
        next(iter(held[3].values())).gram, rows.T @ rows, rtol=1e-3, atol=1e-2
    )


def test_the_statistics_of_a_loop_are_held_a_few_at_a_time(held, monkeypatch):
    monkeypatch.setattr(compensation, "_MAX_STATISTICS", 2 * 64 * 64 * 4)
    jq.quantize_weights(until, normal(3, 64, 64), inputs(0), batches=[inputs(0)])
    assert list(map(len, held)) == [2, 1]


def test_what_no_batch_reaches_is_rounded_plainly():
    def fn(w, ids, x):
        return w["table"][ids], x @ w["dead"]

    weights, args = (
        {"table": normal(50, 64), "dead": normal(64, 64)},
        (np.arange(3), np.zeros((2, 64))),
    )
    plain, small = (jq.quantize_weights(fn, weights, *args, batches=x) for x in (None, [args]))
    jax.tree.map(assert_same, small, plain)


GAINS = np.float32([0.02, 0.02, 1, 0.02])


def uneven(w, x):
    """Only the third layer matters much."""
    return jax.lax.scan(lambda x, own: (x + own[1] * (x @ own[0]), None), x, (w, GAINS))[0]


@pytest.mark.thorough
@pytest.mark.parametrize("is_stacked", [True, False])
def test_spare_bits_go_where_they_help_most(is_stacked):
    def listed(w, x):
        for own, gain in zip(w, GAINS, strict=True):
            x += gain * (x @ own)
        return x

    fn, w, x = (
        (uneven, normal(4, 64, 64), inputs(0))
        if is_stacked
        else (listed, list(normal(4, 64, 64)), inputs(0))
    )
    tight, loose = (
        jq.quantize_weights(
            fn, w, x, recipe=dataclasses.replace(FOUR_BITS, max_bits=most), batches=[x]
        )
        for most in (4.5, 6.4)
    )
    assert (bits(tight, w), bits(loose, w)) == (4.5, 5.5)
    rows = jq.report(fn, loose, w, x)
    assert [row.bits for row in (rows[0].layers if is_stacked else rows)] == [4.5, 4.5, 8.5, 4.5]
    assert error(fn, loose, w, inputs(1)) < error(fn, tight, w, inputs(1)) / 4


@pytest.mark.thorough
@pytest.mark.parametrize("fn", [until, lambda w, x: stack(w, x).argmax(-1)])
def test_bits_are_spent_on_a_function_without_gradients(fn):
    w, x, recipe = normal(3, 64, 64), inputs(0), dataclasses.replace(FOUR_BITS, max_bits=6)
    assert 5.8 < bits(jq.quantize_weights(fn, w, x, recipe=recipe, batches=[x]), w) <= 6


def test_floats_that_break_the_bound_are_warned_of():
    recipe, x = dataclasses.replace(FOUR_BITS, max_bits=5), inputs(0)
    with pytest.warns(UserWarning, match="takes 18.25 bits a weight, over max_bits=5"):
        jq.quantize_weights(
            lambda w, x: x @ w[0], [normal(64, 64), normal(4096)], x, recipe=recipe, batches=[x]
        )


def test_batches_as_users_bring_them():
    fn, w, x = lambda w, x: x @ w, normal(64, 20), inputs(0)
    expected = jq.quantize_weights(fn, w, x, batches=[(x,)])
    for batches in [x], [[x]], [(np.float64(x),)], [x.tolist()], x[None], (own for own in [x]):
        jax.tree.map(assert_same, jq.quantize_weights(fn, w, x, batches=batches), expected)


def test_bad_arguments():
    w, x = normal(64, 20), inputs(0)

    def pack(batches, w=w, **options):
        return jq.quantize_weights(
            lambda w, x, gain: gain * x @ w, w, x, 2.0, recipe=jq.Recipe(**options), batches=batches
        )

    for kind, message, call in [
        (ValueError, "batches must not be empty", lambda: pack([])),
        (TypeError, "batches must be an iterable", lambda: pack(3)),
        (TypeError, "batch 1 must be a tuple of the 2 arguments", lambda: pack([(x, 1.0), x])),
        (ValueError, r"batch 0 .* got shape \(64,\)", lambda: pack([(x[0], 1.0)])),
        (ValueError, "must be finite", lambda: pack([(x * np.nan, 1.0)])),
        (TypeError, "cannot run under jit", lambda: jax.jit(lambda w: pack([(x, 1.0)], w))(w)),
        (ValueError, "needs batches", lambda: pack(None, max_bits=9)),
        (ValueError, "at least 13.6, .* got 5", lambda: pack([(x, 1.0)], max_bits=5)),
        (ValueError, "positive, finite", lambda: jq.Recipe(max_bits=np.nan)),
        (
            ValueError,
            "only jaxquant.quantize_weights",
            lambda: jq.calibrate(jnp.dot, w.T, [x.T], recipe=jq.Recipe(max_bits=9)),
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
