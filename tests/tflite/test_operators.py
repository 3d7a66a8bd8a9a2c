"""Each operator, in a file that the test builds: load, save and load again all equal LiteRT."""

import litert
import lstms
import numpy as np
import pytest
import samples
from graphs import Case
from litert import Affine
from samples import assert_same

import jaxquant as jq

WINDOW = {"strideH": 2, "strideW": 1, "fusedActivationFunction": 1}


def flatten_any_batch(c):
    x = c.x(1, 3, 4)
    shape = c.operator("SHAPE", [x], c.tensor((3,), np.int32), "Shape", outType=2)
    bounds = [shape, c.ints(0), c.ints(1), c.ints(1)]
    batch = c.operator(
        "STRIDED_SLICE", bounds, c.tensor((), np.int32), "StridedSlice", shrinkAxisMask=1
    )
    sizes = [batch, c.constant(np.int32(12))]
    return c.op(
        "RESHAPE", [x, c.operator("PACK", sizes, c.tensor((2,), np.int32), "Pack", valuesCount=2)]
    )


def float_ends(c):
    c.data.append(samples.near_ties(c.rng, np.float32(c.shared.scale), (3, 500), reach=150))
    codes = c.op("QUANTIZE", [c.input((3, 500), np.float32)])
    return c.operator("DEQUANTIZE", [c.new("QUANTIZE", [codes])], c.tensor((), np.float32))


def two_in_two_out(c):
    a, b = c.x(2, 9), c.x(2, 9, params=c.params())
    other = "int8" if c.middle else "uint8"
    flipped = c.operator("QUANTIZE", [b], c.tensor((), other, Affine(0.04, 100)))
    return c.new("ADD", [a, b], "Add"), flipped


def padded_conv(c):
    x = c.op("PAD", [c.x(2, 7, 6, 3), c.ints((0, 0), (1, 2), (0, 3), (0, 0))])
    return c.new("CONV_2D", [x, *c.weights(5, 3, 2, 3)], "Conv2D", **WINDOW)


CASES = {
    "conv": lambda c: c.new(
        "CONV_2D",
        [c.x(1, 9, 8, 6), *c.weights(4, 2, 3, 6)],
        "Conv2D",
        padding=1,
        dilationWFactor=2,
        **WINDOW,
    ),
    "padded conv": padded_conv,
    "depthwise": lambda c: c.new(
        "DEPTHWISE_CONV_2D",
        [c.x(1, 7, 8, 3), *c.weights(1, 3, 3, 6, axis=3)],
        "DepthwiseConv2D",
        depthMultiplier=2,
        **WINDOW,
    ),
    "dense": lambda c: c.new(
        "FULLY_CONNECTED", [c.x(2, 4, 10), *c.weights(30, 20)], "FullyConnected"
    ),
    "dense, keeping axes": lambda c: c.new(
        "FULLY_CONNECTED",
        [c.x(2, 4, 10), c.weights(30, 10)[0], -1],
        "FullyConnected",
        keepNumDims=True,
        fusedActivationFunction=2,
    ),
    **{
        name: lambda c, name=name: c.new(
            name.upper(),
            [c.x(1, 9, 30), c.constant(c.codes(30), c.params(0.01))],
            name,
            fusedActivationFunction=3,
        )
        for name in ("Add", "Sub", "Mul")
    },
    "prelu": lambda c: c.new(
        "PRELU", [c.x(1, 3, 4, 9), c.constant(c.codes((1, 1, 9)), c.params(0.004))]
    ),
    **{
        name: lambda c, name=name: c.op(
            name, [c.x(1, 7, 8, 5)], "Pool2D", filterHeight=3, filterWidth=2, **WINDOW
        )
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
    },
    "mean": lambda c: c.op("MEAN", [c.x(2, 5, 6, 70), c.ints(2, 1)], "Reducer", c.params(0.02)),
    "sum": lambda c: c.new("SUM", [c.x(2, 70, 3), c.ints(-1)], "Reducer", keepDims=True),
    "max": lambda c: c.op("REDUCE_MAX", [c.x(3, 4, 5), c.ints(0)], "Reducer"),
    "softmax": lambda c: c.op("SOFTMAX", [c.x(20, 9)], "Softmax", c.span(0), beta=1.5),
    "logistic": lambda c: c.op("LOGISTIC", [c.x(1, 999)], to=c.span(0)),
    "tanh": lambda c: c.op("TANH", [c.x(1, 999)], to=c.span(-1)),
    **{
        name: lambda c, name=name: c.new(name, [c.x(1, 999)])
        for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")
    },
    "leaky relu": lambda c: c.new("LEAKY_RELU", [c.x(1, 999)], "LeakyRelu", alpha=0.3),
    "gelu": lambda c: c.new("GELU", [c.x(1, 999)], "Gelu", approximate=True),
    "concatenation": lambda c: c.op(
        "CONCATENATION",
        [
            c.x(2, 300),
            *(
                c.x(2, 999, params=Affine(c.shared.scale * r, 77) if c.middle else None)
                for r in (0.5, 0.7)
            ),
        ],
        "Concatenation",
        axis=-1,
    ),
    "padv2": lambda c: c.op(
        "PADV2", [c.x(2, 3), c.ints((1, 0), (2, 1)), c.constant(c.codes(1), c.shared)]
    ),
    "reshape": lambda c: c.op("RESHAPE", [c.x(1, 24)], "Reshape", newShape=[4, -1, 2]),
    "reshape by shape": flatten_any_batch,
    "squeeze": lambda c: c.op("SQUEEZE", [c.x(1, 4, 1, 5)], "Squeeze", squeezeDims=[-2]),
    "expand dims": lambda c: c.op("EXPAND_DIMS", [c.x(2, 5), c.ints(-1)]),
    "transpose": lambda c: c.op("TRANSPOSE", [c.x(1, 3, 4), c.ints(2, 0, 1)]),
    "strided slice": lambda c: c.op(
        "STRIDED_SLICE",
        [c.x(1, 7, 8, 9), c.ints(0, -1, 6, 1), c.ints(1, 0, 0, 99), c.ints(1, 1, -2, 3)],
        "StridedSlice",
        endMask=4,
        shrinkAxisMask=2,
    ),
    "strided slice with new axes": lambda c: c.op(
        "STRIDED_SLICE",
        [c.x(2, 3, 9), c.ints(0, 0, 2), c.ints(0, 0, -3), c.ints(1, 1, 1)],
        "StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
    ),
    "slice": lambda c: c.op("SLICE", [c.x(2, 5, 6), c.ints(0, 1, 2), c.ints(-1, 3, -1)]),
    "bilinear": lambda c: c.op(
        "RESIZE_BILINEAR", [c.x(1, 5, 6, 3), c.ints(9, 4)], "ResizeBilinear", halfPixelCenters=True
    ),
    "nearest": lambda c: c.op(
        "RESIZE_NEAREST_NEIGHBOR",
        [c.x(1, 5, 6, 3), c.ints(9, 4)],
        "ResizeNearestNeighbor",
        alignCorners=True,
    ),
    "float ends": float_ends,
    "two inputs and outputs": two_in_two_out,
}


def results(model, data):
    found = model(*data)
    return [getattr(y, "values", y) for y in (found if isinstance(found, tuple) else [found])]


def assert_round_trip(case, outputs, path):
    content = case.finish(*np.atleast_1d(outputs).tolist())
    jq.tflite.save(model := jq.tflite.load(content), path)

    def in_litert(content):
        found = litert.run(content, *case.data)
        return found if isinstance(found, tuple) else [found]

    expected = in_litert(content)
    assert all(len(np.unique(y)) > 5 for y in expected)
    saved = path.read_bytes()
    for found in (
        results(model, case.data),
        in_litert(saved),
        results(jq.tflite.load(saved), case.data),
    ):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    return model


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", CASES)
def test_operator(name, dtype, tmp_path):
    case = Case(dtype)
    assert_round_trip(case, CASES[name](case), tmp_path / "saved.tflite")


def test_batch_matmul(tmp_path):
    c = Case("int8")
    y = c.op(
        "BATCH_MATMUL", [c.x(2, 30, 5), c.x(2, 40, 5)], "BatchMatMul", c.params(0.5), adjY=True
    )
    assert_round_trip(c, y, tmp_path / "saved.tflite")


@pytest.mark.parametrize(
    "name", ["reshape", "transpose", "reshape by shape", "strided slice", "Add"]
)
def test_a_file_for_one_example_takes_a_batch(name):
    case = Case("int8")
    content = case.finish(CASES[name](case))
    batch = case.codes((3, *case.data[0].shape[1:]))
    expected = np.stack([litert.run(content, example[None]) for example in batch])
    found = jq.tflite.load(content)(batch).values
    assert_same(np.reshape(found, expected.shape), expected)
    assert len(found) == 3 * (4 if name == "reshape" else 1)


def test_a_file_that_mixes_its_examples_keeps_its_batch():
    case = Case("int8")
    model = jq.tflite.load(case.finish(CASES["max"](case)))
    with pytest.raises(ValueError, match=r"shape \(3, 4, 5\), got \(6, 4, 5\)"):
        model(case.codes((6, 4, 5)))


@pytest.mark.parametrize("variant", lstms.VARIANTS)
def test_lstm(variant, tmp_path):
    c, (weights, _) = (
        Case("int8"),
        lstms.float_weights(variant, units=16 if variant == "everything" else 32),
    )
    gates, outputs, units = weights["recurrent_weights"].shape
    time_major, c.shared = variant == "peephole", Affine(0.0098, -26)
    output = Affine(0.0079, 0 if "projection_clip" in weights else 3)

    def symmetric(x, dtype=np.int8):
        scale = abs(x).max() / np.iinfo(dtype).max
        return c.constant(np.rint(x.T / scale).astype(dtype), Affine(scale))

    def by_gate(name, count, dtype=np.int8):
        found = [symmetric(row, dtype) for row in weights.get(name, ())]
        return [-1] * (count - len(found)) + found

    operands = [c.x(3, 12, 16), *by_gate("input_weights", 4), *by_gate("recurrent_weights", 4)]
    operands += by_gate("peephole", 3, np.int16) + [-1] * (4 - gates)
    operands += [c.constant(np.int32(row * 9000), Affine(1e-4)) for row in weights["bias"]]
    operands += [symmetric(weights["projection"]) if "projection" in weights else -1]
    operands += [c.ints(*range(0, 1600, 100)) if "projection_bias" in weights else -1]
    batch = 12 if time_major else 3
    operands += [
        c.tensor((batch, outputs), np.int8, output, isVariable=True),
        c.tensor((batch, units), np.int16, Affine(2**-11), isVariable=True),
        *by_gate("norm_weights", 4, np.int16),
    ]
    inner = [c.tensor((0,), np.int16, Affine(scale)) for scale in (3e-4, 4e-4, 5e-4, 6e-4)]
    y = c.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        operands,
        "UnidirectionalSequenceLSTM",
        output,
        intermediates=[*inner, c.tensor((0,), np.int8, Affine(0.0071, 3))],
        fusedActivationFunction=4,
        cellClip=weights.get("cell_clip", 0),
        projClip=weights.get("projection_clip", 0),
        timeMajor=time_major,
    )
    assert_round_trip(c, y, tmp_path / "saved.tflite")


def test_a_cnn(backend):
    c = Case("int8")
    x = c.op("CONV_2D", [c.x(1, 12, 9, 3), *c.weights(20, 3, 3, 3)], "Conv2D", **WINDOW)
    inputs = [x, *c.weights(1, 3, 3, 20, axis=3)]
    y = c.op(
        "DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", depthMultiplier=1, strideH=1, strideW=1
    )
    y = c.op("ADD", [x, y], "Add")
    y = c.op("AVERAGE_POOL_2D", [y], "Pool2D", filterHeight=3, filterWidth=3, **WINDOW)
    y = c.op("FULLY_CONNECTED", [y, *c.weights(30, 540)], "FullyConnected", c.params(0.3))
    content = c.finish(c.op("SOFTMAX", [y], "Softmax", c.span(0), beta=0.3))
    expected = litert.all_tensors(content, *c.data)
    for name, q in jq.tflite.load(content).intermediates(*c.data).items():
        assert len(np.unique(q.values)) > 5
        assert_same(q.values, expected[name])
