"""Operators on two quantized arrays, which broadcast as in NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check_params, check_qarray, staged
from jaxquant._types.arguments import as_choice, as_dtype, as_real
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import SCALE_RULE, QParams, Shape
from jaxquant._types.rounding import FLOAT_MODES, MODES
from jaxquant.ops._elementwise.binary_primitive import binary, comparison
from jaxquant.ops._products.layer import ResultType
from jaxquant.ops._shared.clamp import UNBOUNDED, Activation, Bounds, as_bounds
from jaxquant.ops._shared.operands import operands_of, target_operands, to_rank


def add(
    a: QArray, b: QArray, *, to: QParams, activation: Activation = None, rounding: str = "half_even"
) -> QArray:
    """Returns `a + b`, quantized to `to`. The other arithmetic operators take the same arguments.

    Args:
        a: A quantized array of any type and granularity.
        b: Another, with a shape that broadcasts against that of `a`.
        to: The parameters of the result.
        activation: "relu", "relu6", or real bounds (low, high) of which either may be None.
        rounding: A float mode quantizes the float32 result. "double" gives LiteRT's integers.

    Example:
        >>> ops.add(QArray([1, 9], QParams(0.5)), QArray(1, QParams(2)), to=QParams(0.25)).values
        Array([10, 26], dtype=int8)
    """
    return combine("add", a, b, to, rounding, MODES, as_bounds(activation))


def subtract(
    a: QArray, b: QArray, *, to: QParams, activation: Activation = None, rounding: str = "half_even"
) -> QArray:
    """Returns `a - b`; see `add`."""
    return combine("subtract", a, b, to, rounding, MODES, as_bounds(activation))


def multiply(
    a: QArray,
    b: QArray,
    *,
    to: ResultType,
    scale: float = 1.0,
    activation: Activation = None,
    rounding: str = "half_even",
) -> Any:
    """Returns `a * b * scale`; see `add`. `to=jnp.int32` gives the centred codes' exact product."""
    factor, bounds = as_real("scale", scale), as_bounds(activation)
    SCALE_RULE.enforce(np.float64(factor))  # type: ignore[arg-type]
    if as_dtype(to) != np.int32:
        return combine("multiply", a, b, to, rounding, MODES, bounds, factor)
    _broadcast_shape(a, b)
    if factor != 1 or bounds != UNBOUNDED or not (_fits_int16(a) and _fits_int16(b)):
        raise ValueError(
            "to=int32 needs scale=1, no activation, and types that are 8-bit or QSYMM16, "
            f"got {scale}, {activation!r}, {a.qtype} and {b.qtype}"
        )
    (x, _, x_zero_point), (y, _, y_zero_point) = _aligned_operands(a, b)
    return (x.astype(np.int32) - x_zero_point) * (y.astype(np.int32) - y_zero_point)


def divide(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns `a / b`, in a float mode. A division by zero saturates, but 0 / 0 is zero."""
    return combine("divide", a, b, to, rounding)


def minimum(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns the lesser of each pair of real numbers, in a float mode."""
    return combine("minimum", a, b, to, rounding)


def maximum(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns the greater of each pair of real numbers, in a float mode."""
    return combine("maximum", a, b, to, rounding)


def squared_difference(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns `(a - b) ** 2`, in a float mode."""
    return combine("squared_difference", a, b, to, rounding)


def power(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns `a ** b`, in a float mode. Where that is not a real number, the result is zero."""
    return combine("power", a, b, to, rounding)


def prelu(a: QArray, b: QArray, *, to: QParams, rounding: str = "half_even") -> QArray:
    """Returns `a` where it is positive, and elsewhere `a` times the slope `b`, in any mode."""
    return combine("prelu", a, b, to, rounding, MODES)


def equal(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a == b`, as real numbers."""
    return _compare("equal", a, b)


def not_equal(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a != b`, as real numbers."""
    return _compare("not_equal", a, b)


def greater(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a > b`, as real numbers."""
    return _compare("greater", a, b)


def greater_equal(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a >= b`, as real numbers."""
    return _compare("greater_equal", a, b)


def less(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a < b`, as real numbers."""
    return _compare("less", a, b)


def less_equal(a: QArray, b: QArray) -> jax.Array:
    """Returns whether `a <= b`, as real numbers."""
    return _compare("less_equal", a, b)


def _broadcast_shape(a: QArray, b: QArray) -> Shape:
    check_qarray("a", a)
    check_qarray("b", b)
    try:
        return jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a and b must broadcast, got shapes {a.shape} and {b.shape}") from None


def _aligned_operands(a: QArray, b: QArray) -> list[list[jax.Array]]:
    return [[to_rank(operand, max(a.ndim, b.ndim)) for operand in operands_of(q)] for q in (a, b)]


def _fits_int16(q: QArray) -> bool:
    """Returns whether the centred codes of `q` fit in an int16."""
    return q.qtype.bits < 16 or (q.qtype.symmetric and q.qtype.signed)


def _compare(operation: str, a: QArray, b: QArray) -> jax.Array:
    _broadcast_shape(a, b)
    first, second = _aligned_operands(a, b)
    return comparison(*first, *second, operation=operation)


def combine(
    operation: str,
    a: QArray,
    b: QArray,
    to: Any,
    rounding: str,
    modes: Sequence[str] = FLOAT_MODES,
    bounds: Bounds = UNBOUNDED,
    factor: float = 1.0,
) -> QArray:
    """Checks the arguments, and returns `operation(a, b) * factor`, clamped and quantized."""
    _broadcast_shape(a, b)
    check_params("to", to)
    rounding = as_choice("rounding", rounding, modes)
    return _combined(a, b, to, operation=operation, rounding=rounding, constants=(factor, *bounds))


@staged("operation", "rounding", "constants")
def _combined(
    a: QArray, b: QArray, to: QParams, *, operation: str, rounding: str, constants: Sequence[float]
) -> QArray:
    shape, (first, second) = jnp.broadcast_shapes(a.shape, b.shape), _aligned_operands(a, b)
    dtypes = {q.qtype.dtype for q in (a, b, to)}
    are_bytes = all(dtype.itemsize == 1 for dtype in dtypes)
    if are_bytes and a.qtype.signed != b.qtype.signed:  # The kernel needs inputs of one dtype.
        second[0] = second[0].view(a.qtype.dtype) ^ np.uint8(128).view(a.qtype.dtype)
        second[2] += 128 if b.qtype.signed else -128
    are_int16 = dtypes == {np.dtype(np.int16)} and _fits_int16(a) and _fits_int16(b)
    codes = binary(
        *first,
        *second,
        *target_operands(to, shape),
        *(jnp.full((1,) * len(shape), constant, np.float32) for constant in constants),
        operation=operation,
        qtype=to.qtype,
        rounding=rounding,
        are_uniform=are_bytes or are_int16,
    )
    return QArray(codes, to)
