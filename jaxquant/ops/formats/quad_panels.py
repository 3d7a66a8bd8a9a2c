"""Weights as "quad panels", the format that native/kernels/product/api.h describes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check
from jaxquant._types.arguments import cast, namespace_of, on_host
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import SCALE_RULE, Shape
from jaxquant._types.qtype import zero_point_rule
from jaxquant.ops._shared.operands import operands_of, require_shared
from jaxquant.ops.formats.block_panels import has_zero_points
from jaxquant.ops.formats.code_lines import LINE, OCTET, PANEL_COLUMNS, QUAD, Coding
from jaxquant.ops.formats.matrices import Matrices, as_matrices
from jaxquant.ops.formats.packed import FORMATS, Format, Leaf, PackedWeights, stack_of
from jaxquant.ops.formats.parameter_lines import to_parameter_panels

QUAD_PANELS = "quad panels"


def has_panels(shape: Shape, groups: int) -> bool:
    """Returns whether weights are packed into panels. The depthwise kernel reads them unpacked."""
    return groups == 1 or shape[-2] != 1


def to_signed(codes: Any) -> Any:
    """Returns 8-bit codes as int8, with 128 subtracted from unsigned ones."""
    return codes if codes.dtype == np.int8 else (codes ^ np.uint8(128)).view(np.int8)


def stored_shape(shape: Shape, groups: int) -> Shape:
    if not has_panels(shape, groups):
        return (1,) * (4 - len(shape)) + shape
    lines = -(-math.prod(shape[:-1]) // OCTET) * OCTET // QUAD
    return groups, -(-shape[-1] // groups // PANEL_COLUMNS), lines + 1, LINE


def to_panels(codes: Any, groups: int) -> Any:
    """Packs 8-bit codes whose last axis is the columns, and whose other axes are the depth."""
    xp, depth, columns = namespace_of(codes), math.prod(codes.shape[:-1]), codes.shape[-1] // groups
    matrix = to_signed(codes).reshape(depth, groups, columns)
    padded = xp.pad(matrix, [(0, -depth % OCTET), (0, 0), (0, -columns % PANEL_COLUMNS)])
    lines, panels = padded.shape[0] // QUAD, padded.shape[2] // PANEL_COLUMNS
    quads = padded.reshape(lines, QUAD, groups, panels, PANEL_COLUMNS).transpose(2, 3, 0, 4, 1)
    sums = padded.sum(0, dtype=np.int32).view(np.int8).reshape(groups, panels, 1, LINE)
    return xp.concatenate([quads.reshape(groups, panels, lines, LINE), sums], 2)


def from_panels(values: Any, depth: int, columns: int) -> Any:
    """Unpacks panels to the shape (..., groups, columns of a group, depth)."""
    *lead, groups, panels, lines, _ = values.shape
    quads = values[..., :-1, :].reshape(*lead, groups, panels, lines - 1, PANEL_COLUMNS, QUAD)
    padded = (*lead, groups, panels * PANEL_COLUMNS, (lines - 1) * QUAD)
    return quads.swapaxes(-2, -3).reshape(padded)[..., : columns // groups, :depth]


def panel_sums(values: jax.Array, columns: int) -> jax.Array:
    """Returns the stored sum of each column, as (..., groups, columns of a group)."""
    *lead, groups, panels = values.shape[:-2]
    sums = values[..., -1, :].view(np.int32).reshape(*lead, groups, panels * PANEL_COLUMNS)
    return sums[..., : columns // groups]


def _pack(w: QArray, groups: int) -> PackedWeights:
    require_shared("w", w, range(w.ndim - 1), "per tensor or per output channel")
    codes, scale, zero_point = map(on_host, operands_of(w))
    if has_panels(w.shape, groups):
        codes = to_panels(codes, groups)
    else:
        codes = codes.reshape(stored_shape(w.shape, groups))
    parameters = cast(scale.ravel(), np.float32), cast(zero_point.ravel(), np.int32)
    leaves = cast(codes, codes.dtype), *parameters
    return PackedWeights._of(QUAD_PANELS, leaves, w.qtype, w.shape, groups=groups)


def _unpack(w: PackedWeights) -> tuple[Any, ...]:
    values, stack = on_host(w.values), stack_of(w)
    if has_panels(w.shape, w.groups):
        depth = math.prod(w.shape[:-1])
        columns = from_panels(values, depth, w.shape[-1])
        values = columns.reshape(*stack, w.shape[-1], depth).swapaxes(-1, -2)
        if not w.qtype.signed:
            values = values.view(np.uint8) ^ np.uint8(128)
    ones = (1,) * (len(w.shape) - 1)
    return values, *(p.reshape(*stack, *ones, p.shape[-1]) for p in (w.scale, w.zero_point))


def _leaves(w: PackedWeights) -> list[Leaf]:
    dtype = "int8" if has_panels(w.shape, w.groups) else w.qtype.dtype.name
    shapes = [(1,), w.shape[-1:]]
    values = Leaf([dtype], [stored_shape(w.shape, w.groups)])
    return [values, Leaf(["float32"], shapes), Leaf(["int32"], shapes)]


def _check(w: PackedWeights) -> None:
    check(SCALE_RULE, w.scale)
    check(zero_point_rule(w.qtype), w.zero_point)


def _as_matrices(w: PackedWeights) -> Matrices:
    def in_panels(vector: Any) -> jax.Array:
        spread = jnp.broadcast_to(vector, (*stack_of(w), w.shape[-1]))
        return to_parameter_panels(spread[..., None, :], 1, jnp)

    signed = (w.zero_point - (0 if w.qtype.signed else 128)).astype(np.int8)
    zero_point = in_panels(signed) if has_zero_points(w.qtype) else None
    return as_matrices(w, Coding(8), in_panels(w.scale), zero_point, None)


FORMATS[QUAD_PANELS] = Format(
    name=QUAD_PANELS,
    pack=_pack,
    unpack=_unpack,
    leaves=_leaves,
    check=_check,
    as_matrices=_as_matrices,
)
