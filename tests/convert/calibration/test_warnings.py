"""`calibrate` says when a stated type is poor. Other tests fail if it says so of a sound one."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from networks import calibrate, converted, decibels, kernel, normal, reals

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
X, OUTLIER = normal(64, 16), np.float32([300] + [1] * 15)
W = {"first": kernel(16, 16), "wide": kernel(16, 16, seed=1), "last": kernel(16, 4)}


IN_BYTES = jq.Recipe(activations=8)


def network(hidden):
    return lambda w, x: hidden(nn.relu(x @ w["first"]), w["wide"], w["last"])


POOR = {
    "an outlier": (network(lambda h, a, b: h @ (a * OUTLIER) @ (b / OUTLIER[:, None])), X, "wide"),
    "an offset": (network(lambda h, a, b: (h @ a + 400) @ (b - b.mean(0))), X, "wide"),
    "uneven features": (lambda w, x: x @ (w["last"] / OUTLIER[:, None]), X * OUTLIER, "input"),
    "uneven results": (lambda w, x: (x @ (w["wide"] * OUTLIER))[:, :, None], X, "wide"),
    "many classes": (lambda w, x: nn.softmax(x @ jnp.tile(w["wide"], 64) / 9), X, "softmax_0"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", POOR)
def test_the_warning_names_the_layer_and_a_remedy_that_works(name):
    fn, x, layer = POOR[name]
    with pytest.warns(
        UserWarning, match=f"dB; the layer that costs the most is '{layer}'"
    ) as caught:
        calibrate(fn, W, x, recipe=IN_BYTES)
    (warning,) = caught
    assert warning.filename.endswith("networks.py")
    remedy = eval(re.search(r"Recipe\((.*)\)", str(warning.message))[0], vars(jq))
    assert remedy != IN_BYTES
    model = jq.convert(fn, calibrate(fn, W, x, recipe=remedy), W, x)
    assert decibels(reals(model(x)), fn(W, x)) > 20


def test_float_results_are_not_advised_where_the_error_comes_before():
    x = np.c_[X, X[:, 0] + 0.01 * normal(64, seed=3)].astype(np.float32)
    weights = {"last": np.c_[kernel(17, 4), np.eye(17)[0] - np.eye(17)[16]].astype(np.float32)}

    def with_a_difference(w, x):
        return x @ w["last"]

    with pytest.warns(match="channel 4 .* costs the most is 'input'") as caught:
        calibrate(with_a_difference, weights, x, recipe=IN_BYTES)
    assert "outputs" not in str(caught[0].message)
    _, found = converted(with_a_difference, weights, x)
    assert decibels(found[:, 4], with_a_difference(weights, x)[:, 4]) > 20


@pytest.mark.parametrize("in_override", [False, True])
def test_poor_weights_in_blocks_get_a_warning_and_a_remedy(in_override):
    is_first = np.arange(64) % 32 == 0
    weights = {"last": np.where(is_first[:, None], np.float32(3), kernel(64, 8))}
    blocks = {"weights": 4, "block_size": 32, "activations": "dynamic"}
    recipe = jq.Recipe(overrides={"last": blocks}) if in_override else jq.Recipe(**blocks)
    with pytest.warns(match=r"costs the most is 'last'.* Try Recipe\(\)"):
        calibrate(lambda w, x: x @ w["last"], weights, normal(64, 64) * ~is_first, recipe=recipe)


def test_weights_in_blocks_do_not_excuse_poor_activations():
    """One scale for a column would ruin these weights, but their blocks are accurate."""
    w, x = np.array(kernel(64, 8)), np.array(normal(64, 64))
    w[:32] *= 100
    x[:, :32], x[:, 0], w[0] = 0, 150, 0
    recipe = jq.Recipe(weights=4, block_size=32, activations="dynamic")
    with pytest.warns(match=r"comes out at 1\d\.\d dB"):
        calibrate(lambda w, x: x @ w["last"], {"last": w}, x, recipe=recipe)


def test_integer_results_are_judged_by_what_they_come_from():
    fn, x, layer = POOR["an outlier"]
    with pytest.warns(match=f"behind the result .* costs the most is '{layer}'"):
        calibrate(lambda w, x: fn(w, x).argmax(-1), W, x, recipe=IN_BYTES)


def test_a_result_is_named_by_its_key():
    fn, x, _ = POOR["an outlier"]
    with pytest.warns(match="the result 'scores' comes out at"):
        calibrate(
            lambda w, x: {"scores": fn(w, x).reshape(-1, 2, 2), "x": x}, W, x, recipe=IN_BYTES
        )


def test_single_examples_add_up_to_a_sample():
    fn, x, _ = POOR["uneven results"]
    with pytest.warns(match="channel"):
        jq.calibrate(fn, W, iter(x[:, None]), recipe=IN_BYTES, progress=False)


SOUND = {
    "classes that never win": lambda w, x: nn.softmax(x @ w["wide"] + 9 * (np.arange(16) < 2)),
    "units that seldom fire": lambda w, x: nn.relu(x @ w["wide"] - np.linspace(0, 3, 16)),
    "a constant channel": lambda w, x: x @ (w["last"] * np.arange(4)) + 1e-4,
    "zeros": lambda w, x: jnp.pad(x, ((0, 0), (1, 1))),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_brings_no_warning(name):
    assert decibels(converted(SOUND[name], W, X, activations=8)[1], SOUND[name](W, X)) > 25


@pytest.mark.parametrize("threshold", [0.5, np.linspace(-1, 1, 16, dtype=np.float32)])
def test_a_comparison_with_a_constant_is_judged_by_its_other_side(threshold):
    def fn(w, x):
        return x @ w["last"], x > threshold

    _, found = jq.convert(fn, calibrate(fn, W, X), W, X)(X)
    assert (found == (threshold < X)).mean() > 0.98  # A code spans 0.03.
