"""The ratios of scales beyond which a runtime refuses a layer, aborts, or overflows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxquant._types.qparams import QParams

# At or below this, the reference kernel of a softmax of bytes aborts the process.
LEAST_SOFTMAX_STEP = 2.0**-26


class Limit(NamedTuple):
    step: float  # of what the layer computes, before it is rounded to its result's scale
    ratio: float  # that `step` over the result's scale must stay below


def limit_of(
    kind: str,
    inputs: Sequence[QParams | None],
    weights: QParams | None,
    result: QParams,
    limits_bytes: bool = False,
) -> Limit | None:
    """Returns the limit of a layer. A product of bytes has one only with `limits_bytes`."""
    scales = [float(np.max(params.scale)) for params in (*inputs, weights) if params is not None]
    is_wide = result.qtype.bits > 8
    match kind:
        case "conv" | "conv_transpose" | "dense" | "matmul" if is_wide or limits_bytes:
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
