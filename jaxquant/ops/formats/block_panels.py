"""Weights as "block panels", the format that docs/storage.md defines."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import cast, namespace_of
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.packed import (
    COLUMN,
    DEPTH,
    FORMATS,
    ROLES,
    Arrangement,
    Format,
    Leaf,
    PackedWeights,
    arrangement_of,
    sizes_of,
    stack_of,
)

PANEL_COLUMNS, QUAD, OCTET, BLOCK_MULTIPLE = 16, 4, 8, 32
LINE = PANEL_COLUMNS * QUAD
BLOCK_PANELS = "block panels"


class ScaleType(NamedTuple):
    """How the scales of blocks are stored. A quantizer chooses only scales that this type holds."""

    dtype: np.dtype
    fraction_bits: int
    zero_points: tuple[int, int] | None = None  # Their range, if they share the scale's bits.


FLOAT32_SCALES = ScaleType(np.dtype(np.float32), 23)
BFLOAT16_SCALES = ScaleType(np.dtype(jnp.bfloat16), 7)
# From the highest bit down, these have a scale's exponent, its fraction, and the zero point plus 4.
JOINT_SCALES = ScaleType(np.dtype(np.uint16), 5, (-4, 3))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """Packed weights as the kernels read them, with the axes of a stack joined into one."""

    values: jax.Array  # (matrices, panels, lines, LINE)
    scale: jax.Array  # (matrices, panels, blocks, PANEL_COLUMNS)
    zero_point: jax.Array | None  # the shape of `scale`
    bits: int = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @property
    def form(self) -> tuple[int, ...]:
        """Returns a key that is equal for matrices that cut rows into the same blocks."""
        return self.bits, self.depth, self.values.shape[-2], self.scale.shape[-2]

    def decode(self, choice: Any) -> jax.Array:
        """Dequantizes the chosen matrices, to the shape (*choice.shape, depth, columns)."""
        leaves = (self.values, self.scale, self.zero_point)
        chosen = jax.tree.map(lambda leaf: jnp.asarray(leaf)[choice], leaves)
        return to_reals(*chosen, bits=self.bits)[..., : self.depth, : self.columns]

    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        """Dequantizes `columns` of one matrix to (len(columns), depth), and reads no others."""
        panels, places = columns // PANEL_COLUMNS, columns % PANEL_COLUMNS

        def pick(leaf: Any) -> jax.Array:
            by_column = jnp.reshape(leaf, (*leaf.shape[:-1], PANEL_COLUMNS, -1))
            return by_column[choice, panels, :, places][:, None]

        chosen = jax.tree.map(pick, (self.values, self.scale, self.zero_point))
        return to_reals(*chosen, bits=self.bits)[:, : self.depth, 0]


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


def block_shape(values: Any, scale: Any, bits: int) -> tuple[int, int]:
    """Returns the number of blocks in some panels, and the depth of each with its padding."""
    return scale.shape[-2], values.shape[-2] * 4 // bits * OCTET // scale.shape[-2]


def to_lines(codes: Any, qtype: QType, xp: Any) -> Any:
    """Packs a matrix of codes, whose depth is whole blocks or a single one."""
    signed = (codes.astype(np.int16) - code_offset(qtype)).astype(np.int8)
    padded = xp.pad(signed, [(0, -len(codes) % OCTET), (0, -codes.shape[1] % PANEL_COLUMNS)])
    quads = padded.reshape(len(padded) // QUAD, QUAD, -1, PANEL_COLUMNS)
    if stored_bits(qtype) == 4:
        nibbles = (quads + 8).view(np.uint8)
        quads = (nibbles[0::2] | nibbles[1::2] << 4).view(np.int8)
    return quads.transpose(2, 0, 3, 1).reshape(-1, len(quads), LINE)


def to_parameter_panels(parameter: Any, fill: int, xp: Any) -> Any:
    """Pads and reshapes (..., blocks, columns) to (..., panels, blocks, PANEL_COLUMNS)."""
    *lead, columns = parameter.shape
    widths = [(0, 0)] * len(lead) + [(0, -columns % PANEL_COLUMNS)]
    padded = xp.pad(parameter, widths, constant_values=fill)
    return padded.reshape(*lead, padded.shape[-1] // PANEL_COLUMNS, PANEL_COLUMNS).swapaxes(-2, -3)


def from_parameter_panels(panels: Any) -> Any:
    *lead, count, blocks, width = panels.shape
    return panels.swapaxes(-2, -3).reshape(*lead, blocks, count * width)


def from_lines(values: Any, bits: int, xp: Any = jnp) -> Any:
    """Unpacks lines to signed codes with their padding, as (..., depth, columns)."""
    *lead, panels, lines, width = values.shape
    if bits == 4:
        quads = xp.stack([values & 15, values >> 4 & 15], -2) - 8
    else:
        quads = values[..., : lines - lines % 2, :]  # The odd last line of quad panels holds sums.
    depth, columns = lines * 4 // bits * OCTET, width // QUAD
    quads = quads.reshape(*lead, panels, depth // QUAD, columns, QUAD)
    return xp.moveaxis(quads, (-4, -2), (-2, -1)).reshape(*lead, depth, panels * columns)


def split_parameters(scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """Returns a float32 scale, and a zero point or None, however the two were stored."""
    if scale.dtype != JOINT_SCALES.dtype:
        return scale.astype(np.float32), zero_point
    word = scale.astype(np.int32)
    return (word >> 3 << 18).view(np.float32), ((word & 7) - 4).astype(np.int8)


def centred_blocks(values: jax.Array, zero_point: Any, blocks: int, bits: int) -> jax.Array:
    """Returns the codes minus their zero points, as (..., blocks, depth of a block, columns)."""
    *lead, depth, columns = (codes := from_lines(values, bits)).shape
    codes = codes.reshape(*lead, blocks, depth // blocks, columns).astype(np.int16)
    if zero_point is None:
        return codes
    return codes - from_parameter_panels(zero_point)[..., None, :].astype(np.int16)


def to_reals(values: jax.Array, scale: jax.Array, zero_point: Any, *, bits: int) -> jax.Array:
    """Dequantizes panels to float32 with their padding, as (..., depth, columns)."""
    scale, zero_point = split_parameters(scale, zero_point)
    codes = centred_blocks(values, zero_point, scale.shape[-2], bits).astype(np.float32)
    reals = codes * from_parameter_panels(scale)[..., None, :]
    *lead, blocks, size, columns = reals.shape
    return reals.reshape(*lead, blocks * size, columns)


def count_blocks(w: QArray) -> int:
    return math.lcm(len(w.scale), len(w.zero_point))


def block_leaves(w: QArray, scale_type: ScaleType = FLOAT32_SCALES) -> tuple[Any, ...]:
    """Packs the codes, scales and zero points of one matrix. `scale_type` must hold its scales."""
    xp = namespace_of(w)

    def in_panels(parameter: Any, fill: int) -> Any:
        for axis, size in enumerate((count_blocks(w), w.shape[1])):
            parameter = xp.repeat(parameter, size // parameter.shape[axis], axis)
        return to_parameter_panels(parameter, fill, xp)

    values, scale = to_lines(xp.asarray(w.values), w.qtype, xp), in_panels(xp.asarray(w.scale), 1)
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


def _unpack(w: PackedWeights) -> tuple[Any, ...]:
    xp = namespace_of(w)
    stack, offset = stack_of(w), code_offset(w.qtype)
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

    def parameter(panels: Any) -> Any:
        matrices = from_parameter_panels(xp.asarray(panels))[..., blocks, :]
        return arranged(matrices, counts).reshape(*stack, *(counts if is_by_axis else w.shape))

    codes = from_lines(xp.asarray(w.values), stored_bits(w.qtype), xp)
    scale, zero_point = split_parameters(xp.asarray(w.scale), w.zero_point)
    return (
        arranged(codes[..., :depth, :], sizes).astype(np.int16) + offset,
        parameter(scale),
        np.zeros((1,) * (len(stack) + len(w.shape)))
        if zero_point is None
        else parameter(zero_point).astype(np.int32) + offset,
    )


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


def as_matrices(w: PackedWeights, scale: Any, zero_point: Any, bits: int) -> Matrices:
    """Returns `w` as Matrices, given its scale and zero point in panels."""
    values, scale, zero_point = jax.tree.map(
        lambda x: jnp.reshape(x, (-1, *x.shape[-3:])), (w.values, scale, zero_point)
    )
    _, depth, columns = sizes_of(arrangement_of(w) or ())
    return Matrices(values, scale, zero_point, bits, depth, columns)


FORMATS[BLOCK_PANELS] = Format(
    name=BLOCK_PANELS,
    pack=_pack,
    unpack=_unpack,
    leaves=_leaves,
    as_matrices=lambda w: as_matrices(w, w.scale, w.zero_point, stored_bits(w.qtype)),
)
