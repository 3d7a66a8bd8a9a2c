"""Weights as "block panels", the format that docs/storage.md defines."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant._types.arguments import cast, namespace_of
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.code_lines import (
    BLOCK_MULTIPLE,
    LINE,
    OCTET,
    PANEL_COLUMNS,
    Coding,
    from_lines,
    to_lines,
)
from jaxquant.ops.formats.matrices import as_matrices
from jaxquant.ops.formats.packed import (
    COLUMN,
    DEPTH,
    FORMATS,
    ROLES,
    Arrangement,
    Format,
    Leaf,
    PackedWeights,
    sizes_of,
    stack_of,
)
from jaxquant.ops.formats.parameter_lines import (
    BFLOAT16_SCALES,
    FLOAT32_SCALES,
    JOINT_SCALES,
    ScaleType,
    read_parameters,
    to_parameter_panels,
)

BLOCK_PANELS = "block panels"


def stored_bits(qtype: QType) -> int:
    return 4 if qtype.bits <= 4 else 8


def code_offset(qtype: QType) -> int:
    """Returns what is subtracted from codes and zero points to make them signed."""
    return 0 if qtype.signed else 1 << stored_bits(qtype) - 1


def has_zero_points(qtype: QType) -> bool:
    return not (qtype.symmetric and qtype.signed)


def order_of(arrangement: Arrangement) -> list[int]:
    """Returns the transposition that orders the factors as (matrices, depth, columns)."""
    return sorted(range(len(arrangement)), key=lambda index: ROLES.index(arrangement[index][0]))


def stored_depth(depth: int, block_size: int | None) -> int:
    return depth + -depth % (block_size or OCTET)


def count_blocks(w: QArray) -> int:
    return math.lcm(len(w.scale), len(w.zero_point))


def block_leaves(w: QArray, scale_type: ScaleType = FLOAT32_SCALES) -> tuple[Any, ...]:
    """Packs the codes, scales and zero points of one matrix. `scale_type` must hold its scales."""
    xp = namespace_of(w)

    def in_panels(parameter: Any, fill: int) -> Any:
        for axis, size in enumerate((count_blocks(w), w.shape[1])):
            parameter = xp.repeat(parameter, size // parameter.shape[axis], axis)
        return to_parameter_panels(parameter, fill, xp)

    signed = (xp.asarray(w.values).astype(np.int16) - code_offset(w.qtype)).astype(np.int8)
    values = to_lines(signed, Coding(stored_bits(w.qtype)), xp)
    scale = in_panels(xp.asarray(w.scale), 1)
    zero_point = in_panels(xp.asarray(w.zero_point) - code_offset(w.qtype), 0)
    if scale_type is JOINT_SCALES:
        return values, (scale.view(np.int32) >> 15 | zero_point + 4).astype(np.uint16), None
    kept = zero_point.astype(np.int8) if has_zero_points(w.qtype) else None
    return values, scale.astype(scale_type.dtype), kept


def _pack(w: QArray, groups: int) -> PackedWeights:
    if w.ndim != 2 or groups != 1 or 0 in w.shape:
        raise ValueError(
            f"for block panels, w must be a matrix that is not empty, with groups=1, got shape "
            f"{w.shape} and groups={groups}"
        )
    block_size = len(w.values) // count_blocks(w) if count_blocks(w) > 1 else None
    if block_size and block_size % BLOCK_MULTIPLE:
        raise ValueError(
            f"w must be quantized per tensor or per output channel, or in blocks of a multiple of "
            f"{BLOCK_MULTIPLE} along axis 0, got blocks of {block_size}"
        )
    leaves = jax.tree.map(lambda leaf: cast(leaf[None], leaf.dtype), block_leaves(w))
    arrangement = (DEPTH, w.shape[0]), (COLUMN, w.shape[1])
    return PackedWeights._of(
        BLOCK_PANELS, leaves, w.qtype, w.shape, arrangement=arrangement, block_size=block_size
    )


def as_in_qarray(w: PackedWeights, codes: Any, scale: Any, zero_point: Any) -> tuple[Any, ...]:
    """Arranges codes, (..., depth, columns), and their blocks' parameters in the shape of `w`."""
    xp, stack = namespace_of(w), stack_of(w)
    _, depth, columns = sizes_of(w.arrangement)
    order, sizes = order_of(w.arrangement), [size for _, size in w.arrangement]

    def arranged(matrices: Any, sizes: list[int]) -> Any:
        factors = matrices[..., :columns].reshape(*stack, *(sizes[i] for i in order))
        return xp.moveaxis(factors, range(-len(order), 0), [len(stack) + i for i in order])

    # A QArray's blocks divide one axis. Where ours do not, it gets smaller ones.
    depth_axes = [i for i, (role, _) in enumerate(w.arrangement) if role == DEPTH]
    is_by_axis, counts, step = sizes == list(w.shape), sizes.copy(), 1
    if is_by_axis and w.block_size:
        step = math.gcd(w.block_size, sizes[depth_axes[-1]])
        counts[depth_axes[-1]] //= step
    elif is_by_axis:
        counts, step = [1 if i in depth_axes else size for i, size in enumerate(sizes)], depth
    blocks = np.arange(0, depth, step) // (w.block_size or depth)

    def parameter(by_block: Any) -> Any:
        return arranged(by_block[..., blocks, :], counts).reshape(
            *stack, *(counts if is_by_axis else w.shape)
        )

    shared = np.zeros((1,) * (len(stack) + len(w.shape)))
    zero_point = shared if zero_point is None else parameter(zero_point)
    return arranged(codes[..., :depth, :], sizes), parameter(scale), zero_point


def _unpack(w: PackedWeights) -> tuple[Any, ...]:
    xp, coding, offset = namespace_of(w), Coding(stored_bits(w.qtype)), code_offset(w.qtype)
    values, scale, zero_point = jax.tree.map(xp.asarray, (w.values, w.scale, w.zero_point))
    scale, zero_point, *_ = read_parameters(values, scale, zero_point, coding)
    zero_point = None if zero_point is None else zero_point.astype(np.int32) + offset
    codes = from_lines(values, coding, xp).astype(np.int16) + offset
    return as_in_qarray(w, codes, scale, zero_point)


def _leaves(w: PackedWeights) -> list[Leaf]:
    matrices, depth, columns = sizes_of(w.arrangement)
    padded, panels = stored_depth(depth, w.block_size), -(-columns // PANEL_COLUMNS)
    values = Leaf(["int8"], [(matrices, panels, padded // OCTET * stored_bits(w.qtype) // 4, LINE)])
    shapes = [(matrices, panels, padded // (w.block_size or padded), PANEL_COLUMNS)]
    scale = Leaf([FLOAT32_SCALES.dtype.name, BFLOAT16_SCALES.dtype.name], shapes)
    if not has_zero_points(w.qtype):
        return [values, scale]
    if w.zero_point is None:
        return [values, Leaf([JOINT_SCALES.dtype.name], shapes)]
    return [values, scale, Leaf(["int8"], shapes)]


FORMATS[BLOCK_PANELS] = Format(
    name=BLOCK_PANELS,
    pack=_pack,
    unpack=_unpack,
    leaves=_leaves,
    as_matrices=lambda w: as_matrices(w, Coding(stored_bits(w.qtype)), w.scale, w.zero_point, None),
)
