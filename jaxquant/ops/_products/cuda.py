"""Brings the operands of integer layers and of residual sums to the CUDA kernels' layouts."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant._runtime.cuda import call_kernel
from jaxquant._runtime.primitive import CudaKernel
from jaxquant._types.qparams import Shape
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._shared.windows import Windows
from jaxquant.ops.formats.quad_panels import has_panels, to_panels

# The kernels count in 32 bits.
MAX_SIZE = 2**30 - 1
# From this size in every dimension, XLA's matrix product is faster even with its further passes.
_HUGE = 4096


def _places(x: Any, options: dict[str, Any]) -> Shape:
    return Windows(*(options[name] for name in Windows._fields)).places(x.shape, 2)


def _serves_layer(
    x: Any,
    x_scale: Any,
    x_zero_point: Any,
    w: Any,
    *by_column: Any,
    is_forced: bool,
    **options: Any,
) -> bool:
    """Accepts one set of weights, in one group or depthwise, with at most per-column parameters."""
    rows, columns = math.prod(_places(x, options)), options["columns"]
    gives_codes = options["dtype"].kind in "iu" and options["dtype"] != np.int32
    is_depthwise = not options["packed"] and not has_panels(w.shape, options["groups"])
    is_huge = options["window"] == (1, 1) and min(rows, x.shape[-1], columns) >= _HUGE
    return (
        (options["groups"] == 1 or is_depthwise)
        and (is_forced or not is_huge)
        and all(0 < n <= MAX_SIZE for n in (x.size, w.size, rows, rows * columns))
        and math.prod(w.shape[:-4]) == 1
        and all(p.size == p.shape[-1] for p in by_column)
        and all(p.size == 1 or p.shape[:-3] == x.shape[:-3] for p in (x_scale, x_zero_point))
        and (x_scale.size == 1 or not gives_codes)
    )


def _layer(*operands: jax.Array, columns: int, packed: bool, **options: Any) -> jax.Array:
    x, *others = operands
    x_scale, x_zero_point = (p.reshape(-1, 1, 1, 1) for p in others[:2])
    w, w_scale, w_zero_point, *finish = (p.reshape(p.shape[-4:]) for p in others[2:])
    if not packed and options["groups"] == 1:
        w_zero_point = w_zero_point - (128 if w.dtype == np.uint8 else 0)
        w, packed = to_panels(w, 1), True
    images = x.reshape(-1, *x.shape[-3:])
    (result,) = call_kernel(
        "product",
        [((*_places(images, options), columns), options["dtype"])],
        *(images, x_scale, x_zero_point, w, w_scale, w_zero_point, *finish),
        packed=packed,
        **options,
    )
    return result.reshape(*x.shape[:-3], *result.shape[1:])


def _serves_addition(*operands: Any, operation: str, rounding: str, **options: Any) -> bool:
    a, b = operands[0], operands[3]
    return (
        operation == "add"
        and rounding not in FLOAT_MODES
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and a.dtype.itemsize == options["qtype"].dtype.itemsize == 1
        and a.size > 0
        and all(parameter.size == 1 for parameter in (*operands[1:3], *operands[4:]))
    )


def _addition(*operands: jax.Array, are_uniform: bool, **options: Any) -> jax.Array:
    return call_kernel(
        "binary", [(operands[0].shape, options["qtype"].dtype)], *operands, **options
    )[0]


ADDITION = CudaKernel(_serves_addition, _addition)
LAYER = CudaKernel(_serves_layer, _layer)
