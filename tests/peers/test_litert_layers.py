"""LiteRT's reference kernels as the oracle of matmul and conv."""

import litert
import numpy as np
import pytest
from samples import assert_same, random_qarray

import jaxquant as jq
from jaxquant import ops

WEIGHTS = jq.QType(8, symmetric=True, narrow=True)
LAYERS = {
    "dense": ((64, 100), (100, 70), {}),
    "conv": ((2, 13, 12, 9), (3, 3, 9, 20), {"strides": (2, 1), "activation": "relu"}),
    "dilated": ((1, 13, 12, 3), (3, 2, 3, 17), {"dilation": (2, 3), "padding": "VALID"}),
    "depthwise": ((2, 14, 15, 24), (3, 3, 1, 24), {"groups": 24, "activation": "relu6"}),
    "multiplier": ((1, 14, 15, 5), (5, 5, 1, 15), {"groups": 5, "strides": (2, 2)}),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", ["per channel", "per tensor", "uint8"])
def test_layer(backend, name, kind):
    (x_shape, w_shape, options), rng = LAYERS[name], np.random.default_rng(0)
    qtype, w_type = (jq.QASYMM8, jq.QASYMM8) if kind == "uint8" else (jq.QASYMM8_SIGNED, WEIGHTS)
    x = random_qarray(rng, qtype, x_shape)
    w = random_qarray(rng, w_type, w_shape, -1 if kind == "per channel" else None, (0.001, 0.004))
    bias, to = np.int32(rng.integers(-9999, 9999, w_shape[-1])), jq.QParams(0.11, 70, qtype)
    if name == "dense":
        found = ops.matmul(x, w, to=to, bias=bias, rounding="single")
    else:
        found = ops.conv(x, w, to=to, bias=bias, rounding="double", **options)
    expected = litert.run(litert.layer(x, w, bias, to, found.shape, **options), x.values)
    assert len(np.unique(expected)) > 30
    assert_same(found.values, expected)
