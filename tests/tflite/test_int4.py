"""Weights of 4 bits lie two in a byte wherever the target's runtime takes that."""

import jax.numpy as jnp
import litert
import numpy as np
import pytest
from graphs import Case
from jax import lax, nn
from litert import Affine, schema
from networks import calibrate, conv, decibels, kernel, normal, reals, run_file
from onnx_files import Saved
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
W = {
    "conv": kernel(3, 3, 3, 10),
    "depthwise": kernel(3, 3, 1, 10),
    "up": kernel(3, 3, 10, 7),
    "odd": kernel(7, 8),
    "even": kernel(512, 33),
}
IMAGES = normal(16, 4, 4, 3)
DENSE, CONV, DEPTHWISE = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"


def network(w, x):
    x = conv(nn.relu(conv(x, w["conv"])), w["depthwise"], feature_group_count=10)
    x = lax.conv_transpose(x, w["up"], (2, 2), "SAME") @ w["odd"]
    return x.reshape(len(x), -1) @ w["even"]


def with_int4(content):
    found = litert.listed(content)
    return [
        name for name, *_, tensors in found if schema.TensorType.INT4 in (x.type for x in tensors)
    ]


@pytest.mark.parametrize(
    ("target", "activations", "expected"),
    [
        ("reference", 8, [CONV, DEPTHWISE, DENSE, DENSE]),
        ("reference", 16, [CONV, DENSE, DENSE]),
        ("reference", "dynamic", [CONV, "DEQUANTIZE", DENSE, DENSE]),
        ("xnnpack", 8, [DENSE]),
        ("xnnpack", "dynamic", [DENSE]),
        ("micro", 8, [CONV, DEPTHWISE, CONV, CONV]),
        ("micro", 16, []),
    ],
)
def test_a_converted_model(target, activations, expected, tmp_path):
    recipe = jq.Recipe(weights=4, activations=activations, min_snr=-9)
    model = jq.convert(
        network, calibrate(network, W, IMAGES, recipe=recipe), W, IMAGES[:1], target=target
    )
    found, content = run_file(model, IMAGES, tmp_path)
    assert with_int4(content) == expected
    assert (len(content) < 0.95 * W["even"].size) == bool(expected)
    for own in model, jq.tflite.load(content, target=target):
        if activations == "dynamic":
            assert decibels(found, own(IMAGES)) > 45  # as docs/targets.md says of such files
        else:
            assert_same(found, reals(own(IMAGES)))


@pytest.mark.parametrize("target", litert.TARGETS)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (CONV, (6, 3, 3, 5)),
        (DEPTHWISE, (1, 3, 2, 5)),
        (DEPTHWISE, (1, 3, 3, 30)),
        (DENSE, (9, 5)),
        (DENSE, (9, 6)),
    ],
)
def test_the_file_of_another_converter(name, shape, target, tmp_path):
    c, axis = Case("int8"), 3 * (name == DEPTHWISE)
    codes, depth = c.rng.integers(-8, 8, shape, np.int8).ravel(), 5 if len(shape) == 4 else shape[1]
    scale = c.rng.uniform(
        0.02, 0.04, [n if i == axis and name != DENSE else 1 for i, n in enumerate(shape)]
    )
    w, halves = (
        c.constant(codes.reshape(shape), Affine(scale)),
        np.append(codes, codes[: codes.size % 2]).view(np.uint8) & 15,
    )
    c.model.buffers[-1].data, c.graph.tensors[w].type = (
        halves[::2] | halves[1::2] << 4,
        schema.TensorType.INT4,
    )
    bias = c.constant(
        np.int32(c.rng.integers(-99, 99, shape[axis])), Affine(scale.ravel() * c.shared.scale)
    )
    options = {DENSE: "FullyConnected", CONV: "Conv2D", DEPTHWISE: "DepthwiseConv2D"}[name]
    fields = {"keepNumDims": True} if name == DENSE else {"strideH": 1, "strideW": 1}
    fields |= {"depthMultiplier": shape[3] // depth} if axis else {}
    x, y = c.x(1, 30, 30, depth), c.tensor((1, 30, 30, shape[axis]), np.int8, c.params(0.08))
    content = c.finish(c.operator(name, [x, w, bias], y, options, **fields))
    (expected,), model = (
        litert.Runtime(content, target)(*c.data),
        jq.tflite.load(content, target=target),
    )
    assert_same(model(*c.data).values, expected)
    jq.tflite.save(model, path := tmp_path / "saved.tflite")
    assert with_int4(path.read_bytes()) == [name]
    assert_same(litert.Runtime(path.read_bytes(), target)(*c.data)[0], expected)


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro", "onnxruntime"])
def test_dynamic_layers_in_blocks(target, tmp_path):
    def fn(w, ids):
        return nn.relu(jnp.asarray(w["table"])[ids] @ w["deep"]) @ w["shallow"]

    spread = np.float32([1, 30, 1, 1]).repeat(32)  # One scale for a channel would lose most of it.
    w = {
        "table": normal(20, 128) / spread,
        "deep": kernel(128, 48) * spread[:, None],
        "shallow": kernel(48, 4),
    }
    ids = np.arange(20, dtype=np.int32)
    recipe = jq.Recipe(
        weights=4,
        block_size=32,
        activations="dynamic",
        min_snr=0,
        overrides={"embedding_0": {"weights": 8, "block_size": None}},
    )
    scales = calibrate(fn, w, ids, recipe=recipe, target=target)
    assert (scales["deep/weights"].scale.shape, scales["shallow/weights"].scale.shape) == (
        (4, 48),
        (4,),
    )
    model = jq.convert(fn, scales, w, ids[:1])
    assert decibels(model(ids), fn(w, ids)) > 12  # Without blocks it is 3 dB.
    assert decibels(jq.simulate(fn, scales)(w, ids), model(ids)) > 100  # the last bits of floats
    if target == "onnxruntime":
        saved = Saved(model, tmp_path)
        assert saved.operators()["MatMulNBits"] == 1
        assert decibels(saved(ids)[0], model(ids)) > 20  # It rounds the rows by blocks.
        return
    if target == "reference":  # Only the default interpreter has a kernel for blocks.
        model = jq.convert(fn, scales, w, ids[:1], target=(target := "xnnpack"))
    found, content = run_file(model, ids, tmp_path)
    assert with_int4(content) == ([] if target == "micro" else [DENSE, DENSE])
    for own in model, jq.tflite.load(content, target=target):
        assert decibels(found, own(ids)) > 45  # as docs/targets.md says of such files
