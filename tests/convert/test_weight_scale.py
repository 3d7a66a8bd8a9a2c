"""The scale that a layer's weights really get, and its bias, against NumPy."""

import jax
import numpy as np
import pytest
from networks import check_everywhere, conv, normal
from samples import assert_same, centred

import jaxquant as jq
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization

INPUT, RESULT = np.float32(0.37), np.float32(0.011)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("case", ["ties", "zeros", "huge bias"])
def test_scale_and_bias(backend, per_channel, case):
    w, scale = normal(3, 5, 300), np.linspace(0.01, 1, 300, dtype=np.float32)
    scale = scale if per_channel else scale[7]
    bias = np.float32(np.arange(-150, 150) + 0.5) * (INPUT * scale)
    if case == "zeros":
        w[..., :: 2 if per_channel else 1] = 0
    elif case == "huge bias":
        bias[-9] = -3e30

    def settled(w, bias):
        weights = jq.QParams(scale, 0, jq.QSYMM8, axis=-1 if per_channel else None)
        found, check = settle(
            w, bias, Quantization([jq.QParams(INPUT)], jq.QParams(RESULT), weights)
        )
        return found.weights.scale, found.bias, check

    is_zero = ~w.any((0, 1) if per_channel else None)
    expected = np.where(is_zero, np.minimum(scale, RESULT / (128 * INPUT)), scale)
    least = abs(bias) * np.float32(2**-30) / INPUT
    expected = np.maximum(expected, least if per_channel else least.max())
    both = jax.vmap(settled, (0, None))(np.stack([w, w]), bias)
    for found in jax.jit(settled)(w, bias), [leaf[1] for leaf in both]:
        assert_same(found[0], np.asarray(expected))
        assert_same(found[1], np.int32(np.rint(bias / (INPUT * expected))))
        assert found[2] == 0
    w[1, 2, 299] = np.inf
    assert np.isnan(jax.jit(settled)(w, bias)[2])


def dense(weights, x):
    return x @ weights["w"] + weights["b"][None]


def convolution(weights, x):
    y = conv(
        x.reshape(-1, 2, 2, x.shape[1] // 4), weights["w"].reshape(2, 2, -1, 2), padding="VALID"
    )
    return y.reshape(-1, 2) + weights["b"][None]


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
@pytest.mark.parametrize("fn", [dense, convolution])
@pytest.mark.parametrize(
    ("depth", "bias", "per_channel"),
    [(60000, 30000, True), (34000, 40000, False), (66000, 900, True)],
)
def test_a_deep_sum_and_its_bias_do_not_overflow(fn, depth, bias, per_channel, target, tmp_path):
    signs = np.float32([1, -1])
    weights = {"w": np.ones((depth, 1), np.float32) * signs, "b": bias * signs}
    x = np.linspace(0, 1, 4, dtype=np.float32)[:, None].repeat(depth, 1)
    model = check_everywhere(fn, weights, x, tmp_path, target, per_channel=per_channel)
    found = model(x)
    # The inputs lie on codes, so only the rounding of the result and of the weights is left.
    np.testing.assert_allclose(found.dequantize(), fn(weights, x), atol=found.scale.item())


@pytest.mark.parametrize("qtype", [jq.QType(8, True, True, True), jq.QASYMM8])
@pytest.mark.parametrize("depth", [16500, 33000])
def test_every_sum_fits_with_its_bias_and_only_scales_at_risk_are_raised(qtype, depth):
    reach = 127 if qtype.symmetric else 255
    depth *= 255 // reach
    w = np.broadcast_to(np.float32(np.geomspace(1e-3, 1, 64)), (depth, 64))
    given = jq.choose_params(w, qtype, axis=-1)
    steps = np.random.default_rng(0).permutation(np.geomspace(1e5, 1e12, 64))
    bias = np.float32(steps * INPUT * np.asarray(given.scale))
    found, _ = settle(w, bias, Quantization([jq.QParams(INPUT)], jq.QParams(RESULT), given))
    sums = 255 * centred(jq.quantize(w, found.weights)).sum(0)
    assert (sums + np.asarray(found.bias)).max() < 2**31
    is_safe = steps < min(2**31 - 2**13 - depth * 255 * reach, 2**30)
    assert 0 < is_safe.sum() < 64
    assert_same(np.asarray(found.weights.scale)[is_safe], np.asarray(given.scale)[is_safe])
