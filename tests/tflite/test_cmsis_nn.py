"""A file for Micro has nothing that CMSIS-NN's kernels get wrong, and gives the same codes."""

import jax.numpy as jnp
import litert
import numpy as np
import pytest
from jax import nn
from litert import Affine, schema
from networks import calibrate, conv, kernel, normal, run_file
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
W, X = {"dense": kernel(12, 5), "grouped": kernel(3, 3, 4, 6)}, normal(6, 4, 6, 12)
FOUR_AXES = ("TRANSPOSE", "PAD", "PADV2", "MAXIMUM", "MINIMUM", "BATCH_MATMUL", "FULLY_CONNECTED")


def in_five_axes(x):
    return x.reshape(-1, 4, 6, 3, 4)


CASES = {
    "a channel shuffle": lambda w, x: in_five_axes(x).swapaxes(3, 4).reshape(x.shape),
    "a reversal of axes": lambda w, x: in_five_axes(x).transpose(0, 4, 3, 2, 1),
    "padding": lambda w, x: jnp.pad(in_five_axes(x), [(0, 0), (1, 2), (0, 0), (2, 0), (0, 1)]),
    "padding by a number": lambda w, x: jnp.pad(
        in_five_axes(x), [(0, 0), *[(1, 0)] * 4], constant_values=1
    ),
    "extremes": lambda w, x: jnp.minimum(
        jnp.maximum(in_five_axes(x), x[:, :1, :, None, :4]), x[..., :3, None]
    ),
    "a clamp": lambda w, x: jnp.clip(in_five_axes(x), -1, 1),
    "a batch of products": lambda w, x: (y := in_five_axes(x)) @ y.swapaxes(3, 4),
    "groups": lambda w, x: nn.relu(conv(x, w["grouped"], feature_group_count=3) + 1),
    "a dense layer": lambda w, x: nn.relu(x @ w["dense"] + 1),
    "a dense layer of five axes": lambda w, x: x.reshape(-1, 2, 2, 6, 12) @ w["dense"],
}


def faults(content):
    """These are the limits in the files of tflite-micro's kernels/cmsis_nn."""
    for name, _, _, (x, *others) in litert.listed(content):
        is_wide = x.type == schema.TensorType.INT16
        if name in FOUR_AXES and max(len(tensor.shape) for tensor in (x, *others)) > 4:
            yield name
        if name == "CONV_2D" and is_wide and x.shape[-1] != others[0].shape[-1]:
            yield name
        if name == "FULLY_CONNECTED" and is_wide and len(others[0].quantization.scale) > 1:
            yield name
        if (
            name == "FULLY_CONNECTED"
            and len(x.shape) > 2
            and others[0].quantization.zeroPoint.any()
        ):
            yield name


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", CASES)
def test_it_is_written_otherwise(name, bits, tmp_path):
    fn = CASES[name]
    scales = calibrate(fn, W, X, recipe=jq.Recipe(activations=bits, min_snr=0), strict=True)
    model = jq.convert(fn, scales, W, X[:1], target="micro")
    found, content = run_file(model, X, tmp_path)
    assert_same(found, model(X).dequantize())
    assert not list(faults(content))
    assert_same(jq.tflite.load(content, target="micro")(X).dequantize(), found)


@pytest.mark.parametrize("name", CASES)
def test_the_other_targets_would_have_the_fault(name, tmp_path):
    fn = CASES[name]
    scales = calibrate(fn, W, X, recipe=jq.Recipe(activations=16, min_snr=0))
    _, content = run_file(jq.convert(fn, scales, W, X[:1]), X, tmp_path)
    assert bool(list(faults(content))) == (name != "a clamp")  # They have an operator for that.


def test_axes_that_cannot_be_merged_are_refused(tmp_path):
    def fn(_, x):
        return jnp.maximum(in_five_axes(x), x[:, :1, :, None, :4])

    model = jq.convert(fn, calibrate(fn, {}, X), {}, X[:2], target="micro")
    with pytest.raises(ValueError, match=r"CMSIS-NN's MAXIMUM takes 4 axes.*broadcast one"):
        jq.tflite.save(model, tmp_path / "model.tflite")


def test_weights_with_a_zero_point(tmp_path):
    fn, w = CASES["a dense layer"], {"dense": W["dense"] + 0.3}
    recipe = jq.Recipe(activations=8, weights=jq.QType(8), per_channel=False)
    scales = calibrate(fn, w, X, recipe=recipe)
    for target in "reference", "micro":
        model = jq.convert(fn, scales, w, X[:1], target=target)
        found, content = run_file(model, X, tmp_path)
        assert_same(found, model(X).dequantize())
        assert bool(list(faults(content))) == (target == "reference")


@pytest.mark.parametrize(
    ("dtype", "came"), [(np.int8, "an int32 bias"), (np.int16, "int16 weights")]
)
def test_computed_weights_that_a_wide_layer_cannot_have(dtype, came, tmp_path):
    c = litert.Builder()
    x, w = c.input((3, 8), np.int16, Affine(0.001)), c.input((5, 8), dtype, Affine(0.01))
    bias = c.constant(np.int32(range(5)), Affine(1e-5)) if dtype == np.int8 else -1
    y = c.operator(
        "FULLY_CONNECTED",
        [x, w, bias],
        c.tensor((3, 5), np.int16, Affine(0.005)),
        "FullyConnected",
        quantizedBiasType=schema.TensorType.INT32,
    )
    with pytest.raises(ValueError, match=f"must have int8 weights and an int64 bias, got {came}"):
        jq.tflite.save(jq.tflite.load(c.finish(y), target="micro"), tmp_path / "model.tflite")


def test_an_lstm_may_stay_one_operator(models, tmp_path):
    model = jq.tflite.load(models / "trained_lstm_int8.tflite", target="micro")
    jq.tflite.save(model, path := tmp_path / "model.tflite", fused_lstm=True)
    x = np.random.default_rng(0).integers(-128, 128, model.inputs[0].shape, np.int8)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in dict(litert.operators(path.read_bytes()))
    assert_same(litert.Runtime(path.read_bytes(), "micro")(x)[0], model(x).values)
