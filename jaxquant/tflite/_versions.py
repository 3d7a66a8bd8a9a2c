"""Finds the version that a file must state for each operator, which runtimes check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# The versions that int8 and int16 need, for the operators where they are not both 1.
_BY_TYPE = {
    **dict.fromkeys(("ADD", "BATCH_MATMUL", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "GELU"), (2, 3)),
    **dict.fromkeys(("LOGISTIC", "RELU", "RELU6", "SOFTMAX", "TANH", "CONCATENATION"), (2, 3)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "AVERAGE_POOL_2D", "MAX_POOL_2D"), (2, 3)),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER", "UNPACK", "PACK", "SPLIT"), (2, 4)),
    **dict.fromkeys(("SUM", "ARG_MAX", "ARG_MIN", "LOG_SOFTMAX", "SQUARED_DIFFERENCE"), (2, 2)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), (2, 5)),
    **dict.fromkeys(("LEAKY_RELU", "QUANTIZE"), (1, 2)),
    **{"CONV_2D": (3, 4), "DEPTHWISE_CONV_2D": (3, 5), "FULLY_CONNECTED": (5, 7)},
    **{"TRANSPOSE_CONV": (3, 3), "DEQUANTIZE": (2, 3), "STRIDED_SLICE": (2, 2), "RSQRT": (2, 3)},
    **{"BROADCAST_TO": (3, 3), "CAST": (3, 1), "GATHER_ND": (1, 3), "DIV": (2, 2)},
}
_WITH_BOOLEANS = {
    "STRIDED_SLICE": 3,
    "TRANSPOSE": 3,
    "GATHER": 3,
    "UNPACK": 3,
    "PAD": 5,
    "PADV2": 5,
}
# The version that a product of floats with quantized weights needs.
_DYNAMIC_RANGE = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "TRANSPOSE_CONV": 5}
_WITH_INT4 = {
    "CONV_2D": 7,
    "DEPTHWISE_CONV_2D": 7,
    "FULLY_CONNECTED": 10,
    "DEQUANTIZE": 6,
    "EMBEDDING_LOOKUP": 4,
}
# The version that 16-bit codes with a bias of int32 need.
_WITH_BIAS_TYPE = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}
# The version that more than four axes need.
_BY_RANK = {"PAD": 4, "PADV2": 4, "TRANSPOSE": 4, "STRIDED_SLICE": 4, "SUB": 3, "DIV": 2}
_BY_RANK |= {"MAXIMUM": 3, "MINIMUM": 3}


def version_of(name: str, inputs: Sequence[Any], output: Any, options: Mapping[str, Any]) -> int:
    """Returns the least version of the operator that supports these Tensors and options."""
    x = inputs[{"TRANSPOSE_CONV": 2, "SPLIT": 1}.get(name, 0)] if inputs else output
    of_int8, of_int16 = _BY_TYPE.get(name, (1, 1))
    least = [{"int8": of_int8, "int16": of_int16}.get(x.dtype, 1)]
    if x.dtype == "bool":
        least.append(_WITH_BOOLEANS.get(name, 1))
    if len(x.shape) > 4:
        least.append(_BY_RANK.get(name, 1))
    if x.dtype == "float32" and any(each.dtype in ("int8", "int4") for each in inputs):
        least.append(_DYNAMIC_RANGE.get(name, 1))
    if any(each.dtype == "int4" for each in inputs):
        least.append(13 if (name, x.dtype) == ("FULLY_CONNECTED", "int16") else _WITH_INT4[name])
    if options.get("quantizedBiasType"):
        least.append(_WITH_BIAS_TYPE[name])
    match name:
        case "DEQUANTIZE" if x.has_many_scales:
            least.append(5)
        case "EMBEDDING_LOOKUP":
            least.append(3)
        case "GATHER" if options.get("batchDims"):
            least.append(5)
        case "CONV_2D" if x.shape[-1] != inputs[1].shape[-1]:
            least.append(6)
        case "DEPTHWISE_CONV_2D":
            least.append(1 + (options["dilationHFactor"] * options["dilationWFactor"] > 1))
        case "FULLY_CONNECTED":
            least.append(6 if len(inputs) < 3 else 5 if options["keepNumDims"] else 1)
        case "TRANSPOSE_CONV":
            least.append(4 if options["fusedActivationFunction"] else 3)
        case "TRANSPOSE" if len(x.shape) > 5:
            least.append(6)
        case "MUL" if x.scale and np.prod([t.scale for t in inputs]) >= output.scale:
            least.append(3)
        case "QUANTIZE" if output.dtype == "int16":
            least.append(2)
        case "CAST" if output.dtype == "int8":
            least.append(3)
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if options["halfPixelCenters"]:
            least.append(3)
        case "BROADCAST_TO":
            least.append(2)
        case "ABS" if x.dtype == "int32":
            least.append(5)
    return max(least)
