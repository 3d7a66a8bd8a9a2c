"""The format's schema, and the names that reading and writing share."""

import functools
import importlib
from types import ModuleType

from jaxquant._graph.kinds.activations import RELU, RELU6, UNIT_CLAMP

IDENTIFIER = b"TFL3"
MAX_BYTES = 2**31 - 1  # Offsets in a FlatBuffer are signed 32-bit integers.
PADDINGS = ("SAME", "VALID")
FUSED_ACTIVATIONS = (None, RELU, UNIT_CLAMP, RELU6)  # in the order of the schema's numbers
CLIP_BOUNDS = {
    "RELU": RELU,
    "RELU6": RELU6,
    "RELU_N1_TO_1": UNIT_CLAMP,
    "RELU_0_TO_1": (0.0, 1.0),
}

# The operator of each kind of layer that has just one, and the name of its table of options.
OPERATORS = {
    "add": ("ADD", "Add"),
    "subtract": ("SUB", "Sub"),
    "multiply": ("MUL", "Mul"),
    "prelu": ("PRELU", None),
    "dense": ("FULLY_CONNECTED", "FullyConnected"),
    "computed_dense": ("FULLY_CONNECTED", "FullyConnected"),
    "select": ("SELECT_V2", None),
    "matmul": ("BATCH_MATMUL", "BatchMatMul"),
    "max_pool": ("MAX_POOL_2D", "Pool2D"),
    "avg_pool": ("AVERAGE_POOL_2D", "Pool2D"),
    "mean": ("MEAN", "Reducer"),
    "sum": ("SUM", "Reducer"),
    "max": ("REDUCE_MAX", "Reducer"),
    "min": ("REDUCE_MIN", "Reducer"),
    "argmax": ("ARG_MAX", "ArgMax"),
    "argmin": ("ARG_MIN", "ArgMin"),
    "maximum": ("MAXIMUM", None),
    "minimum": ("MINIMUM", None),
    "divide": ("DIV", "Div"),
    "squared_difference": ("SQUARED_DIFFERENCE", None),
    "rsqrt": ("RSQRT", None),
    "softmax": ("SOFTMAX", "Softmax"),
    "log_softmax": ("LOG_SOFTMAX", None),
    "gather": ("GATHER", "Gather"),
    "gather_nd": ("GATHER_ND", None),
    "broadcast": ("BROADCAST_TO", None),
    "conv_transpose": ("TRANSPOSE_CONV", "TransposeConv"),
    "sigmoid": ("LOGISTIC", None),
    "tanh": ("TANH", None),
    "hard_swish": ("HARD_SWISH", None),
    "leaky_relu": ("LEAKY_RELU", "LeakyRelu"),
    "gelu": ("GELU", "Gelu"),
    "concatenate": ("CONCATENATION", "Concatenation"),
    "transpose": ("TRANSPOSE", None),
    "dequantize": ("DEQUANTIZE", None),
    "lstm": ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"),
}
# The same for each operation of the kind "plain".
PLAIN_OPERATORS = {
    **{name: OPERATORS[name] for name in ("add", "subtract", "multiply", "divide", "rsqrt")},
    **{name: OPERATORS[name] for name in ("maximum", "minimum", "sum", "max", "min")},
    **{
        name: (name.upper(), None)
        for name in (
            *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "cast"),
            *("logical_and", "logical_or", "logical_not", "abs", "floor", "round", "sqrt", "log"),
            *("ceil", "cos", "elu", "exp", "sign", "sin", "square"),
        )
    },
    "floor_divide": ("FLOOR_DIV", None),
    "mod": ("FLOOR_MOD", None),
    "power": ("POW", None),
    "arctan2": ("ATAN2", None),
    "prod": ("REDUCE_PROD", "Reducer"),
    "negative": ("NEG", None),
    "where": ("SELECT_V2", None),
    "any": ("REDUCE_ANY", "Reducer"),
    "all": ("REDUCE_ALL", "Reducer"),
    "cumsum": ("CUMSUM", "Cumsum"),
}
MIRROR_MODES = ("reflect", "symmetric")
RESIZES = {
    "bilinear": ("RESIZE_BILINEAR", "ResizeBilinear"),
    "nearest": ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
}


def transposed_padding(
    size: int, results: int, window: int, stride: int, is_same: bool
) -> tuple[int, int]:
    """Returns how TRANSPOSE_CONV pads one axis, as the padding of `ops.conv_transpose`."""
    forward = -(-results // stride) if is_same else (results - window + stride) // stride
    before = window - 1 - max((forward - 1) * stride + window - results, 0) // 2
    return before, results - (size - 1) * stride - before - 2 + window


def schema() -> ModuleType:
    try:
        return importlib.import_module("ai_edge_litert.schema_py_generated")
    except ImportError as error:
        raise ImportError(
            "jaxquant.tflite needs the package ai-edge-litert: pip install 'jaxquant[tflite]'"
        ) from error


@functools.cache
def names_of(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration)).items()
    return {value: name for name, value in members if not name.startswith("_")}
