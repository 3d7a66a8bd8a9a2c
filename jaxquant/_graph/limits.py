"""The ratios of scales beyond which a runtime refuses a layer, aborts, or overflows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxquant._types.qparams import QParams

# The reference kernel of an 8-bit softmax aborts the process unless scale * beta exceeds this.
LEAST_SOFTMAX_STEP = 2.0**-26


class Limit(NamedTuple):
    step: float  # the quantization step of what the layer computes, before its result is rounded
    ratio: float  # `step` divided by the result's scale must stay below this


def limit_of(
    kind: str,
    inputs: Sequence[QParams | None],
    weights: QParams | None,
    result: QParams,
    limits_bytes: bool = False,
) -> Limit | None:
    """Returns the limit on a layer's scales. An 8-bit product has one only with `limits_bytes`."""
    scales = [float(np.max(params.scale)) for params in (*inputs, weights) if params is not None]
    is_wide = result.qtype.bits > 8
    match kind:
        case "conv" | "conv_transpose" | "dense" | "computed_dense" | "matmul" if (
            is_wide or limits_bytes
        ):
            return Limit(scales[0] * scales[1], 255)
        case "add" | "subtract":
            return Limit(max(scales), 2**14 if is_wide else 2**19)
        case "multiply":
            return Limit(scales[0] * scales[1], 1 if is_wide else 2**15)
        case "hard_swish" if not is_wide:
            return Limit(scales[0], 127.99)
        case "requantize" | "clip" | "leaky_relu" | "mean" | "sum":
            return Limit(scales[0], 2**15)
    return None
