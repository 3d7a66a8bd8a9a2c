"""The scale that a layer's weights really get, and its bias, against NumPy."""

import jax
import numpy as np
import pytest
from networks import normal
from samples import assert_same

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
