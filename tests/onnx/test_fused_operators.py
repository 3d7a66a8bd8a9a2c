"""The target "onnxruntime" gives the codes of each operator that ONNX Runtime fuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from networks import calibrate, conv, kernel, normal
from onnx_files import Saved
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
W = {
    "dense": kernel(8, 9),
    "full": kernel(3, 3, 8, 5),
    "odd": kernel(3, 2, 3, 5),
    "depthwise": kernel(3, 3, 1, 8),
    "twice": kernel(3, 3, 1, 16),
    "grouped": kernel(3, 3, 4, 6),
    "b": normal(8),
}
X = {name: normal(24, 6, 7, 8, seed=seed) for seed, name in enumerate("ab")}


def average(x, window, strides, padding):
    def total(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, *window, 1), (1, *strides, 1), padding)

    return total(x) / total(jnp.ones_like(x[:1, ..., :1]))


CASES = {
    "dense": ("QGemm", lambda w, a, b: nn.relu6(9 * a @ w["dense"] + w["b"][0])),
    "conv": ("QLinearConv", lambda w, a, b: jnp.clip(conv(a, w["full"], (2, 1)), -1, 1)),
    "odd conv": ("QLinearConv", lambda w, a, b: conv(a[..., :3], w["odd"], rhs_dilation=(1, 2))),
    "depthwise": ("QLinearConv", lambda w, a, b: conv(a, w["depthwise"], feature_group_count=8)),
    "twice": ("QLinearConv", lambda w, a, b: conv(a, w["twice"], feature_group_count=8)),
    "grouped": ("QLinearConv", lambda w, a, b: conv(a, w["grouped"], feature_group_count=2)),
    "matmul": ("QLinearMatMul", lambda w, a, b: a @ b.swapaxes(2, 3)),
    "add": ("QLinearAdd", lambda w, a, b: nn.relu(a + b)),
    "broadcast add": ("QLinearAdd", lambda w, a, b: a[..., :1] + b),
    "multiply": ("QLinearMul", lambda w, a, b: a * b[:, :1]),
    "average pool": ("QLinearAveragePool", lambda w, a, b: average(a, (2, 2), (2, 2), "VALID")),
    "padded pool": ("QLinearAveragePool", lambda w, a, b: average(a, (3, 2), (1, 2), "SAME")),
    "mean": ("QLinearGlobalAveragePool", lambda w, a, b: a.mean((1, 2))),
    "mean of a row": ("QLinearGlobalAveragePool", lambda w, a, b: a.mean(1, keepdims=True)),
    "softmax": ("QLinearSoftmax", lambda w, a, b: nn.softmax(1.7 * a)),
    "short softmax": ("QLinearSoftmax", lambda w, a, b: nn.softmax(a[..., :2])),
    "sigmoid": ("QLinearSigmoid", lambda w, a, b: nn.sigmoid(a)),
    "concatenate": ("QLinearConcat", lambda w, a, b: jnp.concatenate([a, b], 2)),
    # These are not fused, but are exact all the same.
    "leaky relu": (None, lambda w, a, b: nn.leaky_relu(a, 0.25)),
    "subtract": (None, lambda w, a, b: jnp.maximum(a - b, b)),
    "functions": (None, lambda w, a, b: nn.gelu(a) - nn.hard_swish(b) - nn.silu(a) * jnp.sin(b)),
    "one logit": (None, lambda w, a, b: nn.softmax(a[..., :1]) * b),
}


def with_ties(scales):
    """Scales whose ratios are simple fractions put many results on a tie."""
    return {
        name: jq.QParams(0.01 * np.ceil(x.scale / 0.01), x.zero_point, x.qtype)
        if x.qtype == jq.QASYMM8_SIGNED
        else x
        for name, x in scales.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_the_codes_are_equal(name, tmp_path):
    operator, function = CASES[name]

    def fn(w, x):
        return function(w, **x)

    scales = calibrate(fn, W, X, recipe=jq.Recipe(activations=8, min_snr=0), strict=True)
    for own in scales, with_ties(scales):
        model = jq.convert(fn, own, W, jax.tree.map(lambda x: x[:1], X), target="onnxruntime")
        saved, expected = Saved(model, tmp_path), model(X).dequantize()
        assert len(np.unique(expected)) > 9
        assert_same(saved(X)[0], expected)
        assert operator is None or saved.operators()[operator] == 1
    assert_same(jq.simulate(fn, own, target="onnxruntime")(W, X), expected)


@pytest.mark.parametrize("name", ["dense", "full", "odd"])
@pytest.mark.parametrize("target", ["reference", "onnxruntime"])
def test_no_product_saturates(name, target, tmp_path):
    """Without VNNI, two products of bytes are added in 16 bits. Weights that fit may be signed."""
    w = np.sign(W[name][..., :1, :]) * (1 + W[name] / 9)
    x = np.float32(normal(9, 6, 7, w.shape[-2]) > -1)

    def fn(w, x):
        return x @ w if name == "dense" else conv(x, w)

    scales = calibrate(fn, w, x, target=target)
    model = jq.convert(fn, scales, w, x, target="onnxruntime")
    saved = Saved(model, tmp_path)
    assert_same(saved(x)[0], model(x).dequantize())
    (stored,) = (t for t in saved.graph.initializer if np.prod(t.dims) == w.size)
    assert stored.data_type == (stored.INT8 if target == "onnxruntime" else stored.UINT8)
