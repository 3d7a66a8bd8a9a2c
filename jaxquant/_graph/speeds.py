"""Rough speeds of a runtime, from which the search of `calibrate` estimates a layer's time."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Precision(enum.IntEnum):
    """The forms that the search can give a layer, from the coarsest to the finest."""

    INT8 = 0
    INT16 = 1
    DYNAMIC = 2  # It has float tensors, and quantizes its input for a product of integers.
    FLOAT = 3  # It computes in float, from quantized weights if it has any.
    FLOAT_WEIGHTS = 4


class Speeds(NamedTuple):
    """Nanoseconds for each form that the runtime runs fast. Only their ratios matter much.

    Attributes:
        per_product: The time of one multiplication and addition in a product.
        per_element: The time for one element of a result. A cast takes that of 8 bits.
        slow_in_integers: The kinds that are faster on floats, with their time for one element of
            8 bits, or for one product in a `matmul`.
        per_dynamic_row: The time to quantize or pad a row or pixel of a dynamic product's input.
        has_16_bits: Whether the runtime has a 16-bit operator for this kind and these options.
    """

    per_product: Mapping[Precision, float]
    per_element: Mapping[Precision, float]
    slow_in_integers: Mapping[str, float]
    per_dynamic_row: float = 0
    has_16_bits: Callable[[str, Mapping[str, Any]], bool] = lambda *_: True


# These are of LiteRT 2.4's default interpreter on one x86-64 core with VNNI. XNNPACK runs no 16-bit
# operator, and leaves the slow kinds to LiteRT's own kernels or computes them by way of floats.
XNNPACK_SPEEDS = Speeds(
    per_product={Precision.INT8: 0.003, Precision.DYNAMIC: 0.003, Precision.FLOAT: 0.016},
    per_element={Precision.INT8: 0.08, Precision.DYNAMIC: 0.16, Precision.FLOAT: 0.14},
    slow_in_integers={
        **dict.fromkeys(("clip", "hard_swish"), 4.3),
        **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "log_softmax", "multiply"), 0.3),
        **{"gelu": 0.5, "table": 0.4, "softmax": 3.2, "matmul": 0.25},
    },
    per_dynamic_row=15,
)
