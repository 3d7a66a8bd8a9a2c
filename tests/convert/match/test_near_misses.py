"""What only looks like a pattern is not taken for it, and what mixes examples is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from networks import calibrate, converted, decibels, kernel, kinds, normal

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W, X = {"two": kernel(8, 2), "square": kernel(8, 8)}, normal(64, 8)


def test_a_clamp_before_a_softmax():
    def fn(_, x):
        return nn.softmax(jnp.clip(x, -10, 10))

    model, _ = converted(fn, (), 8 * X)
    found = model(np.float32([[20, 12, 0, 0, 0, 0, 0, 0]])).dequantize()
    np.testing.assert_array_equal(found, [[0.5, 0.5, 0, 0, 0, 0, 0, 0]])


def test_a_prior_before_a_softmax():
    def fn(_, x):
        return nn.softmax(x + np.log(np.float32([0.9, 0.1]))).argmax(-1)

    x = normal(512, 2, spread=2)
    assert (converted(fn, (), x)[1] == fn((), x)).mean() > 0.98


def over(total, exponent=lambda x: x - x.max(-1, keepdims=True)):
    return lambda w, x: jnp.exp(exponent(x)) / total(jnp.exp(exponent(x)))


def row_sums(e):
    return e.sum(-1, keepdims=True)


SOFTMAXES = {
    "tanh of two classes": (lambda w, x: nn.softmax(jnp.tanh(x @ w["two"])), "dense tanh softmax"),
    "normalized logits": (
        lambda w, x: nn.softmax(4 * x / jnp.sqrt(row_sums(x * x))),
        "rms_norm softmax",
    ),
    "capped": (lambda w, x: nn.softmax(jnp.minimum(x, 9)), "table softmax"),
    "the maximum of the batch": (over(row_sums, lambda x: x - x.max()), "softmax"),
    "a tiny epsilon": (over(lambda e: row_sums(e) + 1e-9), "softmax"),
    "a floor under the sum": (over(lambda e: jnp.maximum(row_sums(e), 1e-3), lambda x: x), "float"),
    "by logarithms": (lambda w, x: jnp.exp(nn.log_softmax(x / 2)), "softmax"),
    "by a reciprocal": (lambda w, x: jnp.exp(x) * (1 / row_sums(jnp.exp(x))), "softmax"),
    "a temperature per class": (lambda w, x: nn.softmax(x / np.full(8, 2.0)), "softmax"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_is_known_by_its_structure(name):
    (fn, expected), x = SOFTMAXES[name], 4 * X
    model, found = converted(fn, W, x)
    assert kinds(model) == expected.split()
    assert decibels(found, fn(W, x)) > 27


ACTIVATIONS = {
    "a notch": (lambda x: jnp.where((x > 17.1) & (x < 18.9), 0, nn.relu(x)), 10),
    "a narrow bump": (lambda x: nn.relu(x) + 3e3 * jnp.exp(-jnp.square((x - 800) / 5)), 500),
    "a tiny floor": (lambda x: jnp.maximum(x, 8e-7), 1e-6),
    "a tiny shift": (lambda x: nn.relu(x - 5e-7), 1e-6),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_holds_at_every_code(name):
    function, spread = ACTIVATIONS[name]
    model, _ = converted(lambda _, x: function(x), (), spread * X)
    every = jq.QArray(np.arange(-128, 128, dtype=np.int8).reshape(-1, 8), model.inputs[0].params)
    found = model(every)
    expected = jq.quantize(function(every.dequantize()), found.params)
    np.testing.assert_allclose(np.int32(found.values), expected.values, atol=1)


def test_a_tiny_floor_between_a_layer_and_a_table():
    def fn(w, x):
        return jnp.sin(jnp.maximum(x @ w["square"] * 1e-7, 5e-8) * 1e7)

    model, found = converted(fn, W, X)
    assert decibels(found, fn(W, X)) > 30
    assert min(row.snr for row in jq.report(fn, model, W, X)) > 30


def test_a_floor_that_no_code_tells_is_still_a_relu():
    model, _ = converted(lambda w, x: jnp.maximum(x @ w["square"], 1e-8), W, X)
    assert kinds(model) == ["dense"]


def batch_norm(h):
    return (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5)


def scanned(body, x):
    return lax.scan(lambda state, row: (body(state + row),) * 2, jnp.zeros_like(x[0]), x)[1]


MIXING = {
    "batch norm and argmax": (lambda w, x: batch_norm(x @ w["square"]).argmax(-1), "reduce_sum"),
    "under an offset": (lambda w, x: 100 + (x - x.mean(0)) @ w["square"], "reduce_sum"),
    "with its statistics": (lambda w, x: (batch_norm(x), x.mean(0)), "reduce_sum"),
    "only its statistics": (lambda w, x: (x, x.var(0)), "reduce_sum"),
    "a trace of it": (lambda w, x: x + 1e-6 * x.max(0), "reduce_max"),
    "reversed": (lambda w, x: x + 1e-3 * x[::-1], "rev"),
    "rolled": (lambda w, x: x + 1e-3 * jnp.roll(x, 1, 0), "slice"),
    "a running total": (lambda w, x: 1e3 + jnp.cumsum(x.T, 1).T, "cumsum"),
    "similarities": (lambda w, x: (x @ x.T) @ x, "dot_general"),
    "reshaped, not transposed": (lambda w, x: x.T.reshape(x.shape).argmax(1), "reshape"),
    "a loop over the batch": (lambda w, x: scanned(jnp.tanh, x), "scan"),
    "inside a loop": (lambda w, x: scanned(lambda h: h - h.mean(), x.T).T, "reduce_sum"),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_step_that_mixes_examples_is_named(name):
    fn, step = MIXING[name]
    message = f"on its own.* the step {step} at .*test_near_misses.py"
    with pytest.raises(ValueError, match=message):
        calibrate(fn, W, X)
    with pytest.raises(ValueError, match=message):
        jq.convert(fn, {}, W, X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x / len(x),
        lambda w, x: x[np.arange(len(x))[::-1]],
        lambda w, x: x * jax.random.bernoulli(jax.random.key(0), 0.999, x.shape),
    ],
    ids=["its size", "its order", "dropout"],
)
def test_other_ways_to_depend_on_the_batch(fn):
    with pytest.raises(ValueError, match="rest of its batch"):
        calibrate(fn, W, X[:8])


APART = {
    "two towers in one pass": lambda w, x: jnp.subtract(
        *jnp.split(jnp.tanh(jnp.concatenate([x, x[:, ::-1]]) @ w["square"]), 2)
    ),
    "batch last": lambda w, x: jnp.cumsum((w["square"] @ x.T).reshape(2, -1), 0).reshape(8, -1).T,
    "mapped": lambda w, x: lax.map(lambda row: row - row.mean(), x),
    "a Python loop": lambda w, x: jnp.stack([row @ w["square"] for row in x]),
    "picked by row": lambda w, x: x[jnp.arange(len(x)), x.argmax(1)],
    "every other row of many": lambda w, x: x.reshape(-1, 2)[::2].reshape(len(x), -1),
    "a loop of its own length": lambda w, x: jax.vmap(
        lambda row: lax.while_loop(lambda r: abs(r).max() > 1, lambda r: 0.99 * r, row)
    )(x),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", APART)
def test_examples_that_stay_apart(name):
    assert decibels(converted(APART[name], W, X[:8])[1], APART[name](W, X[:8])) > 25
