"""Weights as "quad panels", the format that native/kernels/product/api.h describes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check
from jaxquant._types.arguments import as_int, cast, is_concrete, on_host
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import SCALE_RULE, Shape
from jaxquant._types.qtype import QType, zero_point_rule
from jaxquant.ops._operands import check_bytes, operands_of, require_shared

_PANEL_COLUMNS, _QUAD, _DEPTH_MULTIPLE = 16, 4, 8
_LINE = _PANEL_COLUMNS * _QUAD


class PackedWeights(Pytree):
    """What `pack` gives, and `matmul` and `conv` take in place of weights. A pytree.

    The layout is the same on every processor, so a checkpoint of it can be used anywhere.
    `scale` and `zero_point` are vectors, of one entry or of one per output channel.
    """

    _leaves = ("values", "scale", "zero_point")
    _static = ("qtype", "shape", "groups")

    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array
    qtype: QType
    shape: tuple[int, ...]
    groups: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("PackedWeights come from jaxquant.ops.pack")

    def unpack(self) -> QArray:
        """Gives back the weights that were packed."""
        check_weights("these weights", self)
        values = on_host(self.values)
        stack = values.shape[:-4]
        if has_panels(self.shape, self.groups):
            depth = math.prod(self.shape[:-1])
            columns = from_panels(values, depth, self.shape[-1])
            values = columns.reshape(*stack, self.shape[-1], depth).swapaxes(-1, -2)
            if not self.qtype.signed:
                values = values.view(np.uint8) ^ np.uint8(128)
        scale, zero_point = (
            p.reshape(*stack, *(1,) * (len(self.shape) - 1), p.shape[-1])
            for p in (self.scale, self.zero_point)
        )
        values = cast(values.reshape(*stack, *self.shape), self.qtype.dtype)
        return QArray._unchecked(
            values=values, scale=scale, zero_point=zero_point, qtype=self.qtype
        )

    def __repr__(self) -> str:
        return f"PackedWeights(shape={self.shape}, groups={self.groups}, qtype={self.qtype})"


Weights = QArray | PackedWeights


def pack(w: QArray, groups: int = 1) -> PackedWeights:
    """Rearranges one layer's weights, which `matmul` and `conv` would otherwise do in each call.

    Args:
        w: A matrix (K, N), or the WIO or HWIO weights of a convolution. For a stack of layers,
            use `jax.vmap(pack)`.
        groups: The number of groups in the convolution.

    Example:
        >>> ops.pack(QArray([[1, 2], [3, 4], [5, 6]], QParams(0.5)))
        PackedWeights(shape=(3, 2), groups=1, qtype=QASYMM8_SIGNED)
    """
    check_bytes("w", w)
    if not 2 <= w.ndim <= 4:
        raise ValueError(f"w must have 2, 3 or 4 dimensions, got shape {w.shape}")
    require_shared("w", w, range(w.ndim - 1), "per tensor or per output channel")
    groups = as_groups(groups, w.shape[-1])
    codes, scale, zero_point = map(on_host, operands_of(w))
    if has_panels(w.shape, groups):
        matrix = to_signed(codes).reshape(math.prod(w.shape[:-1]), groups, w.shape[-1] // groups)
        codes = _to_panels(matrix, np if is_concrete(codes) else jnp)
    else:
        codes = codes.reshape(_stored_shape(w.shape, groups))
    return PackedWeights._unchecked(
        values=cast(codes, codes.dtype),
        scale=cast(scale.ravel(), np.float32),
        zero_point=cast(zero_point.ravel(), np.int32),
        qtype=w.qtype,
        shape=w.shape,
        groups=groups,
    )


def as_groups(groups: Any, columns: int) -> int:
    if (groups := as_int("groups", groups)) < 1 or columns % groups:
        raise ValueError(f"groups must divide the {columns} output channels, got {groups}")
    return groups


def has_panels(shape: Shape, groups: int) -> bool:
    """Whether weights are packed into panels. The depthwise kernel reads them as they are."""
    return groups == 1 or shape[-2] != 1


def to_signed(codes: Any) -> Any:
    """Gives bytes as int8, with 128 taken from unsigned ones."""
    return codes if codes.dtype == np.int8 else (codes ^ np.uint8(128)).view(np.int8)


def _stored_shape(shape: Shape, groups: int) -> Shape:
    if not has_panels(shape, groups):
        return (1,) * (4 - len(shape)) + shape
    lines = -(-math.prod(shape[:-1]) // _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE // _QUAD
    return groups, -(-shape[-1] // groups // _PANEL_COLUMNS), lines + 1, _LINE


def _to_panels(matrix: Any, xp: Any) -> Any:
    """Packs a matrix of shape (depth, groups, columns of a group)."""
    depth, groups, columns = matrix.shape
    padded = xp.pad(matrix, [(0, -depth % _DEPTH_MULTIPLE), (0, 0), (0, -columns % _PANEL_COLUMNS)])
    lines, panels = padded.shape[0] // _QUAD, padded.shape[2] // _PANEL_COLUMNS
    quads = padded.reshape(lines, _QUAD, groups, panels, _PANEL_COLUMNS).transpose(2, 3, 0, 4, 1)
    sums = padded.sum(0, dtype=np.int32).view(np.int8).reshape(groups, panels, 1, _LINE)
    return xp.concatenate([quads.reshape(groups, panels, lines, _LINE), sums], 2)


def from_panels(values: Any, depth: int, columns: int) -> Any:
    """Unpacks panels to the shape (..., groups, columns of a group, depth)."""
    *lead, groups, panels, lines, _ = values.shape
    quads = values[..., :-1, :].reshape(*lead, groups, panels, lines - 1, _PANEL_COLUMNS, _QUAD)
    padded = (*lead, groups, panels * _PANEL_COLUMNS, (lines - 1) * _QUAD)
    return quads.swapaxes(-2, -3).reshape(padded)[..., : columns // groups, :depth]


def panel_sums(values: jax.Array, columns: int) -> jax.Array:
    """Gives the stored sum of each column, as (..., groups, columns of a group)."""
    *lead, groups, panels = values.shape[:-2]
    sums = values[..., -1, :].view(np.int32).reshape(*lead, groups, panels * _PANEL_COLUMNS)
    return sums[..., : columns // groups]


def check_weights(name: str, w: Weights) -> None:
    """Checks the invariants, which `jax.tree.map` and its kin can break."""
    if not isinstance(w, PackedWeights):
        return check_bytes(name, w)
    dtype = np.int8 if has_panels(w.shape, w.groups) else w.qtype.dtype
    stack, stored = np.shape(w.values)[:-4], _stored_shape(w.shape, w.groups)
    vectors = [(*stack, 1), (*stack, w.shape[-1])]
    wanted = zip(
        w._leaves, (dtype, np.float32, np.int32), ([stack + stored], vectors, vectors), strict=True
    )
    for field, kind, shapes in wanted:
        leaf = getattr(w, field)
        if (came := getattr(leaf, "dtype", type(leaf))) != kind or leaf.shape not in shapes:
            raise ValueError(
                f"the {field} of {name} must be {np.dtype(kind)} of shape {shapes[-1]}, as `pack` "
                f"gave it, got {came} of shape {np.shape(leaf)}"
            )
    check(SCALE_RULE, w.scale)
    check(zero_point_rule(w.qtype), w.zero_point)
