"""What `matmul` and `conv` share: their weights, their bias and the kinds of result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._primitives.checks import check, check_params, check_qarray
from jaxquant._types.arguments import (
    FLOAT_DTYPES,
    Rule,
    as_choice,
    as_dtype,
    as_integers,
    as_numbers,
    is_concrete,
    is_integer,
)
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant._types.qtype import QASYMM8_SIGNED, QType, reach_of
from jaxquant._types.rounding import PRODUCT_MODES
from jaxquant.ops._products.primitive import product
from jaxquant.ops._products.wide_primitive import MAX_WIDE_DEPTH, WIDE_MODES, WideBias, wide_product
from jaxquant.ops._shared.clamp import NAMED_BOUNDS, UNBOUNDED, as_bounds
from jaxquant.ops._shared.operands import operands_of, target_operands, to_rank
from jaxquant.ops._shared.windows import Windows
from jaxquant.ops.formats.packed import PackedWeights, Weights, unpacked
from jaxquant.ops.formats.quad_panels import has_panels

ResultType = QParams | DTypeLike

# The kernels' limit, which bounds their scratch memory.
_MAX_DEPTH = 2**17
_NO_OVERFLOW_RULE = Rule(
    "bias plus the greatest sum that the weights can give",
    "within int32 (give the weights a greater scale)",
    lambda total: total < 2.0**31,
)


class Finish(NamedTuple):
    """The static options of the step that takes a layer's int32 sums to its result."""

    dtype: np.dtype
    rounding: str
    low: float  # These are the activation's real bounds.
    high: float


def check_rows(name: str, q: QArray) -> None:
    """Checks that `q` has a type that products take: at most 8 bits, or QSYMM16."""
    check_qarray(name, q)
    if q.qtype.bits > 8 and not (q.qtype.signed and q.qtype.symmetric):
        raise TypeError(f"{name} must have codes of at most 8 bits, or be QSYMM16, got {q.qtype}")


def as_finish(to: Any, activation: Any, rounding: Any) -> tuple[QParams | None, Finish]:
    """Checks a product's result options, and returns its QParams, if any, and its Finish."""
    bounds, rounding = as_bounds(activation), as_choice("rounding", rounding, PRODUCT_MODES)
    if isinstance(to, QParams):
        check_params("to", to)
        return to, Finish(to.qtype.dtype, rounding, *bounds)
    dtype = as_dtype(to)
    if dtype is None or dtype not in (*FLOAT_DTYPES, np.int32):
        got = type(to).__name__ if dtype is None else dtype
        raise TypeError(f"to must be a QParams, float32, float16, bfloat16 or int32, got {got}")
    if dtype == np.int32 and bounds not in (UNBOUNDED, NAMED_BOUNDS["relu"]):
        raise ValueError(f"activation must be None or 'relu' for int32 sums, got {activation!r}")
    return None, Finish(dtype, rounding, *bounds)


def max_depth(a: QType, b: QType) -> int:
    """Returns how many products of codes of the types `a` and `b` one sum may have."""
    if a.bits > 8:
        return MAX_WIDE_DEPTH
    return min((2**31 - 1) // (reach_of(a) * reach_of(b)), _MAX_DEPTH)


def check_depth(depth: Any, a: QType, b: QType) -> None:
    if isinstance(depth, int) and depth > (limit := max_depth(a, b)):
        raise ValueError(
            f"the depth of a product of {a} and {b} must be at most {limit}, or its sum could "
            f"overflow int32, got {depth}; split the contraction, or use narrower types"
        )


def check_room(bias: Any, x: QArray | QParams, w: Weights, axes: int) -> None:
    """Checks that an int32 bias cannot overflow when it is added to a sum of the product.

    Each sum runs over `axes` axes before the last of `w`. In a shallow product the bias saturates
    instead, which changes the total by less than 1%.
    """
    summed = w.shape[-1 - axes : -1] or w.shape
    bound = math.prod(summed) * reach_of(x.qtype) * reach_of(w.qtype)
    if bias is None or x.qtype.bits > 8 or not isinstance(bound, int):
        return
    # A traced bias is taken to be as small as `convert` makes it, which saves tracing the rest.
    greatest = abs(np.asarray(bias, np.int64)).max(initial=0) if is_concrete(bias) else 2**30
    if bound < 2**24 or greatest + bound < 2**31:
        return
    codes, _, zero_point = operands_of(unpacked(w))
    magnitudes = abs(codes.astype(np.float32) - zero_point.astype(np.float32))
    columns = w.shape[-1] if len(w.shape) > 1 else 1
    sums = magnitudes.reshape(-1, math.prod(summed), columns).sum(1).max(0) * reach_of(x.qtype)
    bias_magnitudes = abs(bias.astype(np.float32)).reshape(-1, *bias.shape[-1:] or [1])
    check(_NO_OVERFLOW_RULE, bias_magnitudes + sums[None])


def as_bias(bias: Any, shape: Shape, x: QArray) -> Any:
    """Checks the bias for a result of `shape`. Returns int32, or a WideBias for a 16-bit `x`."""
    if bias is None or isinstance(bias, WideBias):
        return bias
    if not is_integer(array := as_numbers("bias", bias)) and array.size != 0:
        raise TypeError(
            f"bias must be int32, got {array.dtype}; jaxquant.ops.quantize_bias converts floats"
        )
    check_bias_shape(array.shape, shape)
    if x.qtype.bits > 8:
        return WideBias.of(array if shape else array.reshape(()))
    codes = as_integers("bias", bias, np.int32)
    return codes if shape else codes.reshape(())


def check_bias_shape(given: Shape, shape: Shape) -> None:
    sizes = list(zip(given[::-1], shape[::-1], strict=False))
    fits = len(given) <= max(len(shape), 1) and all(own in (1, size) for own, size in sizes)
    if not fits or given[-1:] not in ((), shape[-1:] or (1,)):
        raise ValueError(
            f"bias must have shape {shape[-1:]}, or end in it and broadcast to the result's shape "
            f"{shape}, got shape {given}"
        )


def run_layer(
    inputs: list[jax.Array],
    w: Weights,
    bias: Any,
    to: QParams | None,
    *,
    shape: Shape,
    missing_axes: tuple[int, ...],
    as_hwio: Callable[[jax.Array], jax.Array],
    windows: Windows,
    groups: int,
    finish: Finish,
) -> Any:
    """Runs the product of NHWC `inputs`, and drops `missing_axes` to give a result of `shape`."""
    packed = isinstance(w, PackedWeights) and has_panels(w.shape, groups)
    if isinstance(w, PackedWeights):
        zero_point = w.zero_point - 128 if packed and not w.qtype.signed else w.zero_point
        weights = [w.values, *(jnp.expand_dims(p, (-4, -3, -2)) for p in (w.scale, zero_point))]
    else:
        weights = list(map(as_hwio, operands_of(w)))
    if w.qtype.symmetric and w.qtype.signed:
        weights[2] = jnp.zeros((1,) * 4, np.int32)  # so that XLA can drop its term
    unused = (np.ones((), np.float32),) * 2
    is_wide, zero = inputs[0].dtype.itemsize > 1, np.zeros((), np.int32)
    if bias is None:
        bias = (zero, zero) if is_wide else zero
    low, *high = bias if is_wide else [bias]
    if is_wide:
        finish = finish._replace(rounding=WIDE_MODES.get(finish.rounding, finish.rounding))
    of_result = [
        jnp.expand_dims(to_rank(operand, len(shape)), missing_axes)
        for operand in (low, *(unused if to is None else target_operands(to, shape)), *high)
    ]
    operands = [*inputs, *weights, *of_result]
    result = (wide_product if is_wide else product)(
        *(to_rank(operand, len(shape) + len(missing_axes)) for operand in operands),
        **windows._asdict(),
        groups=groups,
        packed=packed,
        columns=w.shape[-1] if isinstance(w, PackedWeights) else weights[0].shape[-1],
        qtype=QASYMM8_SIGNED if to is None else to.qtype,
        **finish._asdict(),
    ).squeeze(missing_axes)
    return result if to is None else QArray(result, to)
