"""16-bit activations, alone and beside 8-bit ones, and smoothing."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from litert import TARGETS
from networks import check_everywhere, conv, converted, kernel, normal

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W = {"stem": kernel(3, 3, 4, 8), "depthwise": kernel(3, 3, 1, 8), "q": kernel(8, 8), "b": normal(8)}
X = normal(8, 6, 6, 4)


def network(w, x):
    h = nn.relu(conv(x, w["stem"]) + w["b"])
    h = h - nn.leaky_relu(conv(h, w["depthwise"], feature_group_count=8)) * nn.sigmoid(h)
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
    h = lax.reduce_window(h, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    h = h.reshape(-1, 9, 8)
    h = nn.softmax(jnp.tanh(h @ w["q"]) @ h.swapaxes(1, 2)) @ h
    return jnp.concatenate([h.mean(1), h.sum(1) / 9], 1)


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_16_bits(target, tmp_path):
    model = check_everywhere(network, W, X, tmp_path, target, least_decibels=42, activations=16)
    assert {layer.dtype for layer in model.layers} == {"int16"}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "wide", [("q", "matmul_1", "subtract*"), ("input", "depthwise", "softmax*", "mean*")]
)
def test_both_widths(wide, target, tmp_path):
    overrides = {name: {"activations": 16} for name in wide}
    model = check_everywhere(
        network, W, X, tmp_path, target, least_decibels=25, overrides=overrides
    )
    dtypes = {layer.name: layer.dtype for layer in model.layers}
    assert (dtypes[wide[1]], dtypes["stem"]) == ("int16", "int8")
    assert min(row.snr for row in jq.report(network, model, W, X)) > 20


@pytest.mark.thorough
@pytest.mark.parametrize("first", [nn.standardize, jnp.sin], ids=["normalized", "any other"])
def test_smoothing_saves_the_small_channels(first, tmp_path):
    def fn(w, x):
        h = first(x) * w["gain"]
        return h @ w["q"] + h[..., 1:2]

    gain = np.float32([200, *[1] * 7])
    w, x = {"gain": gain, "q": W["q"] / gain[:, None]}, normal(64, 8)
    recipe = {"activations": 16, "overrides": {"q": {"activations": 8}}}
    with pytest.warns(match="the layer that costs the most is 'q'"):
        converted(fn, w, x, **recipe)
    # The file normalizes in float32, whose last bit can change a 16-bit code by one step.
    model = check_everywhere(fn, w, x, tmp_path, steps=1, smoothing=0.5, **recipe)
    assert jq.report(fn, model, w, x)[-1].snr > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": 12}, "activations must have at most 8 bits, or be 16"),
        ({"weights": 16}, "weights must have at most 8"),
        ({"smoothing": 2}, "smoothing must be None or a number from 0 to 1, got 2"),
    ],
)
def test_bad_recipes(options, message):
    with pytest.raises(ValueError, match=message):
        jq.Recipe(**options)
