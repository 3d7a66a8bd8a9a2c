"""Dynamic-range, weight-only and partly float files load, and come near the runtime's results."""

import itertools

import litert
import numpy as np
import pytest
from jax import nn
from litert import Affine, Builder
from networks import calibrate, check_everywhere, decibels, normal, operator_names
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
LITERT = "reference", "xnnpack"
WINDOW = {"strideH": 1, "strideW": 1}
PRODUCTS = {
    "dense": ("FULLY_CONNECTED", "FullyConnected", (6, 8), 0, {"keepNumDims": True}),
    "asymmetric dense": (
        "FULLY_CONNECTED",
        "FullyConnected",
        (6, 8),
        0,
        {"keepNumDims": True, "asymmetricQuantizeInputs": True},
    ),
    "conv": ("CONV_2D", "Conv2D", (6, 3, 3, 8), 0, WINDOW | {"fusedActivationFunction": 1}),
    "pointwise": ("CONV_2D", "Conv2D", (6, 1, 1, 8), 0, WINDOW),
    "depthwise": (
        "DEPTHWISE_CONV_2D",
        "DepthwiseConv2D",
        (1, 3, 3, 8),
        3,
        WINDOW | {"depthMultiplier": 1},
    ),
    "transposed": ("TRANSPOSE_CONV", "TransposeConv", (6, 3, 3, 8), 0, WINDOW),
}


def product(name, storage, x):
    operator, table, shape, axis, options = PRODUCTS[name]
    file, w = Builder(), normal(*shape)
    others = tuple(i for i in range(w.ndim) if i != axis)
    step = abs(w).max(None if "per tensor" in storage else others, keepdims=True) / 127
    images = file.input(x.shape, np.float32)
    if "float" in storage:
        weights = file.constant(w.astype(storage))
    else:
        weights = file.constant(np.int8(np.rint(w / step)), Affine(step))
    if storage in ("weight-only", "float16"):
        weights = file.operator("DEQUANTIZE", [weights], file.tensor(shape, np.float32))
    sizes, bias = (*x.shape[:-1], shape[axis]), file.constant(normal(shape[axis]))
    inputs = [images, weights, bias]
    if name == "transposed":
        inputs = [file.constant(np.int32(sizes)), weights, images, bias]
    return file.finish(
        file.operator(operator, inputs, file.tensor(sizes, np.float32), table, **options)
    )


@pytest.mark.parametrize("target", LITERT)
@pytest.mark.parametrize(
    ("name", "storage"),
    [
        (name, storage)
        for name in PRODUCTS
        for storage in ("dynamic", "dynamic per tensor", "weight-only", "float16", "float32")
        if (name, storage) != ("depthwise", "dynamic per tensor")  # LiteRT reads past its scales.
    ],
)
def test_a_product_quantizes_its_input_as_the_runtime_does(name, storage, target, tmp_path):
    x = (normal(2, 5, 5, 8) + 0.5) * np.exp(normal(2, 5, 5, 1))
    model = jq.tflite.load(content := product(name, storage, x), target=target)
    jq.tflite.save(model, saved := tmp_path / "saved.tflite")
    # Names and shapes take a little room, and float16 weights are written as float32.
    assert len(saved.read_bytes()) < len(content) + (2000 if storage == "float16" else 1000)
    for file in content, saved.read_bytes():
        # Any other way to quantize the input is below 45 dB. One code that is a step off gives 65.
        assert decibels(model(x), *litert.Runtime(file, target)(x)) > 60


PUBLIC = "dynamic/mnist_quantized", "dynamic/partly_quantized_mnist", "kws_ref_model_float32"


@pytest.mark.parametrize(
    ("name", "target"),
    # The reference kernels take no blocks.
    [*itertools.product(PUBLIC, LITERT), ("dynamic/qwen_fc_blockwise_quantized", "xnnpack")],
)
def test_public_models(models, name, target, tmp_path):
    model = jq.tflite.load(path := models / f"{name}.tflite", target=target)
    jq.tflite.save(model, saved := tmp_path / "saved.tflite")
    assert saved.stat().st_size < 1.1 * path.stat().st_size
    xs = normal(8, *model.inputs[0].shape[1:])
    for file in path, saved:
        runtime = litert.Runtime(file.read_bytes(), target)
        expected = np.concatenate([runtime(x[None])[0] for x in xs])
        assert decibels(model(xs), expected) > 45  # docs/targets.md gives this bound


def test_a_float_operator_that_has_no_reader_is_named():
    file = Builder()
    x = file.input((1, 4, 4, 4), np.float32)
    content = file.finish(
        file.operator("LOCAL_RESPONSE_NORMALIZATION", [x], file.tensor((1,), np.float32))
    )
    with pytest.raises(ValueError, match="unsupported operators: LOCAL_RESPONSE_NORMALIZATION"):
        jq.tflite.load(content)


def test_unit_length():
    file, x = Builder(), normal(3, 8)
    x[1] = 0
    given, result = file.input(x.shape, np.float32), file.tensor(x.shape, np.float32)
    content = file.finish(file.operator("L2_NORMALIZATION", [given], result, "L2Norm"))
    np.testing.assert_allclose(jq.tflite.load(content)(x), litert.run(content, x), rtol=1e-6)


ACTIVATIONS = {
    "silu": nn.silu,
    "quick gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "elu": nn.elu,
    "softplus": nn.softplus,
    "mish": nn.mish,
    "hard sigmoid": nn.hard_sigmoid,
    "squared relu": lambda x: nn.relu(x) ** 2,
    "softsign": nn.soft_sign,
    "square": lambda x: x * x,
    "abs": abs,
    "exp": lambda x: np.e**x,
}


@pytest.mark.parametrize("target", LITERT)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_xnnpack_runs_the_usual_activations_with_the_tables_codes(name, target, tmp_path):
    x = np.float32(np.linspace(-4.317, 3.139, 1024).reshape(4, 256))  # It has every code.
    check_everywhere(lambda _, x: ACTIVATIONS[name](x), (), x, tmp_path, target)
    content = (tmp_path / "model.tflite").read_bytes()
    assert "GATHER" not in operator_names(content)
    assert [layer.kind for layer in jq.tflite.load(content).layers] == ["input", "table"]
    details = litert.interpreter(content, np.zeros((1, 256), np.int8), threads=1)._get_ops_details()
    (delegated,) = (each for each in details if each["op_name"] == "DELEGATE")
    assert details[0]["inputs"][0] in delegated["inputs"]
    assert details[-2]["outputs"][0] in delegated["outputs"]


@pytest.mark.thorough
def test_a_formula_is_exact_at_any_scale(tmp_path):
    def fn(_, x):
        return nn.silu(x)

    codes, rng, by_formula = np.arange(-128, 128, dtype=np.int8)[None], np.random.default_rng(0), 0
    for low, high in np.exp(rng.uniform(-2, 4, (60, 2))):
        x = np.float32(np.linspace(-low, high, 256))[None]
        model = jq.convert(
            fn, calibrate(fn, (), x, recipe=jq.Recipe(activations=8, min_snr=-99)), (), x
        )
        jq.tflite.save(model, path := tmp_path / "model.tflite")
        by_formula += "GATHER" not in operator_names(path.read_bytes())
        for target in LITERT:
            assert_same(*litert.Runtime(path.read_bytes(), target)(codes), model(codes).values)
    assert by_formula >= 54  # A very lopsided range leaves too little room for a runtime's error.
