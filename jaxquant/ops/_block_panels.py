"""Weights as "block panels", the format that docs/storage.md defines."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.qparams import Shape
from jaxquant._types.qtype import QType

PANEL_COLUMNS, QUAD, OCTET, BLOCK_MULTIPLE = 16, 4, 8, 32
LINE = PANEL_COLUMNS * QUAD
# Joint parameters are a uint16: the exponent of a scale, the first bits of its fraction, and a zero
# point in this range.
JOINT, JOINT_FRACTION_BITS, JOINT_ZERO_POINTS = np.dtype(np.uint16), 5, (-4, 3)

# What a factor of an array's shape counts: matrices, or the depths or the columns of each.
ROLES = STACK, DEPTH, COLUMN = "stack", "depth", "column"
# The roles and sizes of all factors, from the first axis to the last.
Arrangement = tuple[tuple[str, int], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """Packed weights as the kernels read them, with one axis for all of a stack."""

    values: jax.Array  # (matrices, panels, lines, LINE)
    scale: jax.Array  # (matrices, panels, blocks, PANEL_COLUMNS)
    zero_point: jax.Array | None  # the same
    bits: int = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @property
    def form(self) -> tuple[int, ...]:
        """Matrices of one form cut rows into the same blocks."""
        return self.bits, self.depth, self.values.shape[-2], self.scale.shape[-2]

    def decode(self, choice: Any) -> jax.Array:
        """The real numbers of the chosen matrices, as (*choice.shape, depth, columns)."""
        leaves = (self.values, self.scale, self.zero_point)
        chosen = jax.tree.map(lambda leaf: jnp.asarray(leaf)[choice], leaves)
        return to_reals(*chosen, bits=self.bits)[..., : self.depth, : self.columns]

    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        """Those of some columns of one matrix, as (len(columns), depth). It reads no others."""
        panels, places = columns // PANEL_COLUMNS, columns % PANEL_COLUMNS

        def pick(leaf: Any) -> jax.Array:
            by_column = jnp.reshape(leaf, (*leaf.shape[:-1], PANEL_COLUMNS, -1))
            return by_column[choice, panels, :, places][:, None]

        chosen = jax.tree.map(pick, (self.values, self.scale, self.zero_point))
        return to_reals(*chosen, bits=self.bits)[:, : self.depth, 0]


def stored_bits(qtype: QType) -> int:
    return 4 if qtype.bits <= 4 else 8


def code_offset(qtype: QType) -> int:
    """What is taken from codes and zero points to make them signed."""
    return 0 if qtype.signed else 1 << stored_bits(qtype) - 1


def has_zero_points(qtype: QType) -> bool:
    return not (qtype.symmetric and qtype.signed)


def sizes_of(arrangement: Arrangement) -> tuple[int, ...]:
    """The number of matrices, their depth and their columns."""
    return tuple(math.prod(size for own, size in arrangement if own == role) for role in ROLES)


def order_of(arrangement: Arrangement) -> list[int]:
    """The transposition that takes the factors to (matrices, depth, columns)."""
    return sorted(range(len(arrangement)), key=lambda index: ROLES.index(arrangement[index][0]))


def stored_depth(depth: int, block_size: int | None) -> int:
    return depth + -depth % (block_size or OCTET)


def stored_shapes(arrangement: Arrangement, block_size: int | None, bits: int) -> tuple[Shape, ...]:
    """Those of the codes and of the parameters."""
    matrices, depth, columns = sizes_of(arrangement)
    padded, panels = stored_depth(depth, block_size), -(-columns // PANEL_COLUMNS)
    return (
        (matrices, panels, padded // OCTET * bits // 4, LINE),
        (matrices, panels, padded // (block_size or padded), PANEL_COLUMNS),
    )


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
    """From (..., blocks, columns) to (..., panels, blocks, PANEL_COLUMNS)."""
    *lead, columns = parameter.shape
    widths = [(0, 0)] * len(lead) + [(0, -columns % PANEL_COLUMNS)]
    padded = xp.pad(parameter, widths, constant_values=fill)
    return padded.reshape(*lead, padded.shape[-1] // PANEL_COLUMNS, PANEL_COLUMNS).swapaxes(-2, -3)


def from_parameter_panels(panels: Any) -> Any:
    *lead, count, blocks, width = panels.shape
    return panels.swapaxes(-2, -3).reshape(*lead, blocks, count * width)


def from_lines(values: Any, bits: int, xp: Any = jnp) -> Any:
    """Gives the signed codes with their padding, as (..., depth, columns)."""
    *lead, panels, lines, width = values.shape
    if bits == 4:
        quads = xp.stack([values & 15, values >> 4 & 15], -2) - 8
    else:
        quads = values[..., : lines - lines % 2, :]  # The odd last line of quad panels holds sums.
    depth, columns = lines * 4 // bits * OCTET, width // QUAD
    quads = quads.reshape(*lead, panels, depth // QUAD, columns, QUAD)
    return xp.moveaxis(quads, (-4, -2), (-2, -1)).reshape(*lead, depth, panels * columns)


def join_parameters(scale: jax.Array, zero_point: jax.Array) -> jax.Array:
    """Takes a float32 scale that has no further bits."""
    return (scale.view(np.int32) >> 15 | zero_point.astype(np.int32) + 4).astype(JOINT)


def split_parameters(scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """Gives a float32 scale and a zero point, or None, however they were stored."""
    if scale.dtype != JOINT:
        return scale.astype(np.float32), zero_point
    word = scale.astype(np.int32)
    return (word >> 3 << 18).view(np.float32), ((word & 7) - 4).astype(np.int8)


def centred_blocks(values: jax.Array, zero_point: Any, blocks: int, bits: int) -> jax.Array:
    """Gives codes less their zero points, as (..., blocks, depth of a block, columns)."""
    *lead, depth, columns = (codes := from_lines(values, bits)).shape
    codes = codes.reshape(*lead, blocks, depth // blocks, columns).astype(np.int16)
    if zero_point is None:
        return codes
    return codes - from_parameter_panels(zero_point)[..., None, :].astype(np.int16)


def to_reals(values: jax.Array, scale: jax.Array, zero_point: Any, *, bits: int) -> jax.Array:
    """Gives float32 with the padding, as (..., depth, columns)."""
    scale, zero_point = split_parameters(scale, zero_point)
    codes = centred_blocks(values, zero_point, scale.shape[-2], bits).astype(np.float32)
    reals = codes * from_parameter_panels(scale)[..., None, :]
    *lead, blocks, size, columns = reals.shape
    return reals.reshape(*lead, blocks * size, columns)
