"""Small .tflite graphs: at least one for each operator. Each takes a `graphs.Case`."""

import numpy as np
import samples
from litert import Affine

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


def transposed(padding, sizes, activation=0):
    def make(c):
        w, bias = c.weights(5, 3, 4, 6)
        options = {
            "strideH": 2,
            "strideW": 3,
            "padding": padding,
            "fusedActivationFunction": activation,
        }
        return c.new(
            "TRANSPOSE_CONV",
            [c.ints(1, *sizes, 5), w, c.x(1, 4, 3, 6), bias],
            "TransposeConv",
            **options,
        )

    return make


def transposed_by_shape(c):
    (w, bias), x = c.weights(6, 3, 3, 6), c.x(1, 40, 30, 6)
    shape = c.operator("SHAPE", [x], c.tensor((4,), np.int32), "Shape", outType=2)
    return c.new("TRANSPOSE_CONV", [shape, w, x, bias], "TransposeConv", strideH=1, strideW=1)


def by_a_tensor(c, name, x_shape, w_shape, options, **fields):
    """The second operand has 8 bits, also beside 16."""
    x, dtype, params = c.x(*x_shape), np.uint8 if c.middle else np.int8, Affine(0.01, c.middle)
    c.data.append(c.codes(w_shape, dtype))
    inputs = [x, c.input(w_shape, dtype, params)]
    if name == "FULLY_CONNECTED":
        bias = c.rng.integers(-999, 999, w_shape[0], np.int64 if c.dtype == "int16" else np.int32)
        inputs.append(c.constant(bias, Affine(c.shared.scale * params.scale)))
    return c.new(name, inputs, options, **fields)


def parts(c, name, inputs, count, options, **fields):
    outputs = [c.tensor((), c.dtype, c.shared) for _ in range(count)]
    return c.operator(name, inputs, outputs, options, **fields)


def positive(c, *shape):
    x = c.x(*shape, params=Affine(c.shared.scale, c.middle - 128 * (c.dtype != "int16")))
    c.data[-1] = (
        np.maximum(c.data[-1], c.data[-1].min() + c.codes(1).dtype.type(40))
        if c.dtype != "int16"
        else abs(c.data[-1]) | 4096
    )
    return x


def to_indices(c):
    """As at the end of a pose model: the place of a maximum, in integers and in floats."""

    def plain(name, inputs, dtype, options=None, **fields):
        return c.operator(name, inputs, c.tensor((), dtype), options, **fields)

    x = c.x(30, 4, 5)
    flat = c.op("RESHAPE", [x, c.ints(30, 20)])
    place = plain("ARG_MAX", [flat, c.ints(1)], np.int32, "ArgMax", outputType=2)
    row = plain("FLOOR_DIV", [place, c.ints(5)], np.int32)
    column = plain("SUB", [place, plain("MUL", [row, c.ints(5)], np.int32, "Mul")], np.int32, "Sub")
    where = plain(
        "PACK", [c.ints(*range(30)), row, column], np.int32, "Pack", valuesCount=3, axis=1
    )
    reals = plain(
        "DIV", [plain("CAST", [place], np.float32), c.constant(np.float32(4))], np.float32, "Div"
    )
    return c.op("GATHER_ND", [x, where]), reals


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
    "transposed, SAME": transposed(0, (7, 9)),
    "transposed, VALID": transposed(1, (10, 10), activation=3),
    "transposed, by shape": transposed_by_shape,
    "split": lambda c: parts(c, "SPLIT", [c.ints(-1), c.x(2, 5, 9)], 3, "Split", numSplits=3),
    "split by sizes": lambda c: parts(
        c, "SPLIT_V", [c.x(2, 9, 5), c.ints(2, -1), c.ints(1)], 2, "SplitV", numSplits=2
    ),
    "unpack": lambda c: parts(c, "UNPACK", [c.x(2, 3, 9)], 3, "Unpack", num=3, axis=1),
    "pack": lambda c: c.op("PACK", [c.x(2, 9), c.x(2, 9)], "Pack", valuesCount=2, axis=-1),
    **{
        name: lambda c, name=name: c.operator(
            name,
            [c.x(2, 30, 9), c.ints(2)],
            c.tensor((), np.int32),
            name.title().replace("_", ""),
            outputType=2,
        )
        for name in ("ARG_MAX", "ARG_MIN")
    },
    **{
        name: lambda c, name=name: c.op(name, [c.x(2, 9, 30), c.x(2, 1, 30)])
        for name in ("MAXIMUM", "MINIMUM")
    },
    "min": lambda c: c.op("REDUCE_MIN", [c.x(3, 4, 5), c.ints(1)], "Reducer"),
    "log softmax": lambda c: c.op("LOG_SOFTMAX", [c.x(40, 9)], to=Affine(1 / 16, c.middle + 127)),
    "div": lambda c: c.op("DIV", [positive(c, 2, 99), positive(c, 2, 99)], "Div", c.params(0.02)),
    "squared difference": lambda c: c.op(
        "SQUARED_DIFFERENCE", [c.x(2, 999), c.x(2, 999, params=c.params())], to=c.params(0.6)
    ),
    "square": lambda c: c.op("MUL", [c.x(2, 999)] * 2, "Mul", c.params(0.3)),
    "rsqrt": lambda c: c.op("RSQRT", [positive(c, 1, 999)], to=c.params(0.007)),
    "gather": lambda c: c.op("GATHER", [c.x(2, 9, 4), c.ints((8, 0), (3, 3))], "Gather", axis=1),
    "broadcast": lambda c: c.op("BROADCAST_TO", [c.x(2, 1, 9), c.ints(2, 3, 9)]),
    **{
        f"mirror {mode}": lambda c, mode=mode: c.op(
            "MIRROR_PAD", [c.x(2, 4, 5), c.ints((0, 0), (3, 1), (0, 2))], "MirrorPad", mode=mode
        )
        for mode in (0, 1)
    },
    "select": lambda c: c.op(
        "SELECT_V2", [c.constant(c.rng.random((1, 9, 1)) < 0.5), c.x(2, 9, 30), c.x(2, 1, 30)]
    ),
    "dense by a tensor": lambda c: by_a_tensor(
        c,
        "FULLY_CONNECTED",
        (2, 40, 7),
        (80, 7),
        "FullyConnected",
        keepNumDims=True,
        fusedActivationFunction=1,
    ),
    "batch matmul by bytes": lambda c: by_a_tensor(
        c, "BATCH_MATMUL", (2, 90, 7), (2, 7, 80), "BatchMatMul"
    ),
    "cast": lambda c: c.operator("CAST", [c.x(2, 9)], c.tensor((), np.float32)),
    "indices": to_indices,
    "batch matmul": lambda c: c.op(
        "BATCH_MATMUL", [c.x(2, 30, 5), c.x(2, 40, 5)], "BatchMatMul", c.params(0.5), adjY=True
    ),
    "symmetric batch matmul": lambda c: c.op(
        "BATCH_MATMUL",
        [c.x(2, 90, 5), c.x(2, 5, 90, params=Affine(c.shared.scale))],
        "BatchMatMul",
        c.params(0.5),
    ),
}

# The cases that a runtime does not take, for each type.
NOT_IN_LITERT = {
    "int8": set(),
    "uint8": {
        "batch matmul by bytes",
        "batch matmul",
        "symmetric batch matmul",
        "squared difference",
        "rsqrt",
    },
    "int16": {
        "prelu",
        "RELU_N1_TO_1",
        "RELU_0_TO_1",
        "HARD_SWISH",
        "gelu",
        "ARG_MAX",
        "ARG_MIN",
        "log softmax",
        "div",
        "squared difference",
        "indices",
        "two inputs and outputs",
    },
}
NOT_IN_MICRO = {
    "int8": {
        "RELU_N1_TO_1",
        "RELU_0_TO_1",
        "gelu",
        "indices",
        "transposed, by shape",
        "strided slice with new axes",
    },
    "int16": {
        "batch matmul by bytes",
        "max",
        "min",
        "bilinear",
        "gather",
        "mirror 0",
        "mirror 1",
        "transposed, by shape",
        "strided slice with new axes",
    },
}
