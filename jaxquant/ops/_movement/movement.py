"""Operators that rearrange codes. Per-axis parameters follow their axis, or the call is refused."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import Extent, span
from jaxquant._primitives.arithmetic import divide, multiply, round_float, to_codes
from jaxquant._primitives.checks import check_qarray
from jaxquant._primitives.requantize import requantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import as_axis, as_choice, as_int, is_concrete, on_host
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape, nearest_zero_point
from jaxquant._types.qtype import QASYMM8, QType
from jaxquant._types.rounding import MODES
from jaxquant.ops._shared.operands import as_axes, check_optional, operands_of, target_operands


def concatenate(
    qs: Sequence[QArray], *, to: QParams | None = None, axis: int = 0, rounding: str = "half_even"
) -> QArray:
    """Joins arrays along `axis`, and requantizes those whose parameters differ from the result's.

    Args:
        qs: Quantized arrays, whose shapes differ only along `axis`.
        to: The parameters of the result. By default nothing is clipped: they are the first
            array's if its range holds the others', and otherwise span all the ranges. Parameters
            that vary along `axis` are joined as the codes are.
        axis: Any axis.
        rounding: The mode of the requantization. "double" gives LiteRT's integers.

    Example:
        >>> ops.concatenate([QArray([1], QParams(1)), QArray([6], QParams(0.5))]).values
        Array([1, 3], dtype=int8)
    """
    if not isinstance(qs, tuple | list) or not qs:
        raise TypeError(f"qs must be a list or tuple of at least one QArray, got {qs!r}")
    for index, q in enumerate(qs):
        check_qarray(f"qs[{index}]", q)
    check_optional(to)
    axis, rounding = as_axis("axis", axis, qs[0].ndim), as_choice("rounding", rounding, MODES)
    if len({(q.ndim, q.shape[:axis], q.shape[axis + 1 :]) for q in qs}) > 1:
        shapes = [q.shape for q in qs]
        raise ValueError(f"qs must have one shape but for axis {axis}, got shapes {shapes}")
    if to is None:
        varies = any(p.shape[axis] != 1 for q in qs for p in (q.scale, q.zero_point))
        if varies and all(q.qtype == qs[0].qtype for q in qs):
            return _join_with_parameters(qs, axis)
        if varies:
            raise ValueError(f"to must be given for types that differ, got {[q.qtype for q in qs]}")
        to = qs[0].params if all(_are_same(q, qs[0]) for q in qs) else _covering(qs)

    sizes = [q.shape[axis] for q in qs]
    target = target_operands(to, (*qs[0].shape[:axis], sum(sizes), *qs[0].shape[axis + 1 :]))
    pieces = []
    for index, q in enumerate(qs):
        scale, zero_point = (
            p if p.shape[axis] == 1 else jax.lax.split(p, sizes, axis)[index] for p in target
        )
        piece_params = to._replace(scale=scale, zero_point=zero_point, axis=None, block_size=None)
        if _are_same(q, to):
            pieces.append(q.values)
        elif rounding == "double" and q.qtype == to.qtype == QASYMM8:
            pieces.append(_requantize_in_float(*operands_of(q), scale, zero_point))
        else:
            pieces.append(requantize(q, piece_params, rounding=rounding).values)
    return QArray(jnp.concatenate(pieces, axis), to)


def _define_requantize_in_float(
    codes: jax.Array,
    input_scale: jax.Array,
    input_zero_point: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
) -> jax.Array:
    """Requantizes in float32, as LiteRT does when it concatenates uint8 tensors."""
    ratio = multiply(input_scale, divide(jnp.float32(1), scale))
    whole, offset = (multiply(n.astype(np.float32), ratio) for n in (codes, input_zero_point))
    steps = round_float(whole - offset, "half_away")
    return to_codes(steps, nearest_zero_point(zero_point, QASYMM8), QASYMM8)


_requantize_in_float = Operation(
    "requantize_in_float", _define_requantize_in_float, has_kernel=no_kernel
)
_requantize_in_float.refuse_gradients("ops")


def _are_same(q: QArray, other: QArray | QParams) -> bool:
    """Returns whether `q` and `other` are known, while tracing, to have the same parameters."""

    def match(a: Any, b: Any) -> bool:
        is_known = a.size == np.size(b) == 1 and is_concrete(a) and is_concrete(b)
        return a is b or (is_known and on_host(a).item() == on_host(b).item())

    return (
        q.qtype == other.qtype
        and match(q.scale, other.scale)
        and match(q.zero_point, other.zero_point)
    )


def _covering(qs: Sequence[QArray]) -> QParams:
    """Returns parameters whose range holds those of all `qs`: the first array's, if they do."""

    def extent(q: QArray) -> Extent:
        _, scale, zero_point = operands_of(q)
        steps = (q.qtype.qmax - zero_point, zero_point - q.qtype.qmin)
        return Extent(*(scale * count.astype(np.float32) for count in steps))

    def has_negatives(qtype: QType) -> bool:
        return qtype.signed or not qtype.symmetric

    qtype, extents = qs[0].qtype, [extent(q) for q in qs]
    if not has_negatives(qtype) and any(has_negatives(q.qtype) for q in qs):
        raise ValueError(
            f"to must be given, since the first array's type cannot hold the others' negative "
            f"numbers; got {[q.qtype for q in qs]}"
        )
    whole = Extent(*(functools.reduce(jnp.maximum, ends) for ends in zip(*extents, strict=True)))
    is_held = (whole.above == extents[0].above) & (whole.below == extents[0].below)
    scale, zero_point = (
        jnp.where(is_held, first.astype(np.float32), wider)
        for first, wider in zip(operands_of(qs[0])[1:], span(whole, qtype), strict=True)
    )
    return QParams(scale, zero_point, qtype)


def _join_with_parameters(qs: Sequence[QArray], axis: int) -> QArray:
    """Concatenates the scales and zero points along with the codes, so that no code changes."""

    def join(*leaves: jax.Array) -> jax.Array:
        before = jnp.broadcast_shapes(*(leaf.shape[:axis] for leaf in leaves))
        after = jnp.broadcast_shapes(*(leaf.shape[axis + 1 :] for leaf in leaves))
        shapes = [(*before, q.shape[axis], *after) for q in qs]
        return jnp.concatenate(list(map(jnp.broadcast_to, leaves, shapes)), axis)

    values, scale, zero_point = map(join, *map(operands_of, qs))
    return qs[0]._replace(values=values, scale=scale, zero_point=zero_point)


def pad(q: QArray, pad_width: Any) -> QArray:
    """Pads with real zero. `pad_width` is an integer, a (before, after) pair, or one per axis."""
    check_qarray("q", q)
    rule = f"pad_width must be integers from 0 that broadcast to {(q.ndim, 2)}, got {pad_width!r}"
    try:
        widths = np.broadcast_to(pad_width, (q.ndim, 2))
    except (TypeError, ValueError):
        raise ValueError(rule) from None
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(rule)
    codes, *parameters = operands_of(q)
    if q.zero_point.size == 1:
        codes = jnp.pad(codes, widths, constant_values=q.zero_point.reshape(()).astype(codes.dtype))
    else:
        codes = jnp.pad(codes - parameters[1].astype(codes.dtype), widths)  # both steps may wrap
    scale, zero_point = (
        jnp.pad(p, widths * np.not_equal(p.shape, 1)[:, None], "edge") for p in parameters
    )
    if q.zero_point.size != 1:
        codes += zero_point.astype(codes.dtype)
    return q._replace(values=codes, scale=scale, zero_point=zero_point)


def flip(q: QArray, axis: int | Sequence[int] | None = None) -> QArray:
    """Reverses one axis, several, or all."""
    check_qarray("q", q)
    axes = as_axes(axis, q.ndim)
    return jax.tree.map(lambda leaf: jnp.flip(leaf, axes), q)


def transpose(q: QArray, axes: Sequence[int] | None = None) -> QArray:
    """Permutes the axes; by default, reverses their order."""
    check_qarray("q", q)
    order = range(q.ndim)[::-1] if axes is None else [as_axis("axes", i, q.ndim) for i in axes]
    if sorted(order) != list(range(q.ndim)):
        raise ValueError(f"axes must name each of the {q.ndim} axes once, got {axes}")
    return jax.tree.map(lambda leaf: jnp.transpose(leaf, order), q)


def reshape(q: QArray, shape: Any) -> QArray:
    """Reshapes `q`; one size may be -1. An axis along which parameters vary must stay whole."""
    check_qarray("q", q)
    sizes = [
        size if jax.export.is_symbolic_dim(size) else as_int("shape", size)
        for size in (shape if isinstance(shape, tuple | list | np.ndarray) else [shape])
    ]
    try:
        values = jnp.reshape(q.values, sizes)
    except (TypeError, ZeroDivisionError):
        raise ValueError(f"shape must hold the elements of shape {q.shape}, got {shape}") from None
    scale, zero_point = (
        p.reshape(_parameter_shape(p.shape, q.shape, values.shape)) for p in (q.scale, q.zero_point)
    )
    return q._replace(values=values, scale=scale, zero_point=zero_point)


def _parameter_shape(counts: Shape, old: Shape, new: Shape) -> list[Any]:
    """Returns the shape for a parameter of shape `counts`, once codes go from `old` to `new`."""
    places = {(math.prod(new[:axis]), size): axis for axis, size in enumerate(new)}
    shape = [1] * len(new)
    for axis, count in enumerate(counts):
        if count != 1:
            if (place := places.get((math.prod(old[:axis]), old[axis]))) is None:
                raise ValueError(
                    f"shape must keep axis {axis} of {old}, along which the parameters vary, got "
                    f"{new}; requantize to one set of parameters first"
                )
            shape[place] = count
    return shape
