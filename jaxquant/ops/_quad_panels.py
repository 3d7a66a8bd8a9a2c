"""Weights as "quad panels", the format that native/kernels/product/api.h describes."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant._types.arguments import namespace_of
from jaxquant._types.qparams import Shape
from jaxquant.ops._block_panels import LINE, OCTET, PANEL_COLUMNS, QUAD


def has_panels(shape: Shape, groups: int) -> bool:
    """Whether weights are packed into panels. The depthwise kernel reads them as they are."""
    return groups == 1 or shape[-2] != 1


def to_signed(codes: Any) -> Any:
    """Gives bytes as int8, with 128 taken from unsigned ones."""
    return codes if codes.dtype == np.int8 else (codes ^ np.uint8(128)).view(np.int8)


def stored_shape(shape: Shape, groups: int) -> Shape:
    if not has_panels(shape, groups):
        return (1,) * (4 - len(shape)) + shape
    lines = -(-math.prod(shape[:-1]) // OCTET) * OCTET // QUAD
    return groups, -(-shape[-1] // groups // PANEL_COLUMNS), lines + 1, LINE


def to_panels(codes: Any, groups: int) -> Any:
    """Packs bytes whose last axis is the columns, and whose others are the depth."""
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
    """Gives the stored sum of each column, as (..., groups, columns of a group)."""
    *lead, groups, panels = values.shape[:-2]
    sums = values[..., -1, :].view(np.int32).reshape(*lead, groups, panels * PANEL_COLUMNS)
    return sums[..., : columns // groups]
