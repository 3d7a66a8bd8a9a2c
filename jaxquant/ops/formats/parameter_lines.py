"""Lays out the scales and offsets of blocks in lines of panels, as docs/storage.md defines them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant.ops.formats.code_lines import PANEL_COLUMNS, Coding, depth_of

SUPERBLOCK = 256  # So many depths share the factors of nested parameters.


class ScaleType(NamedTuple):
    """How the scales of blocks are stored. A quantizer chooses only scales that this type holds."""

    dtype: np.dtype
    fraction_bits: int
    zero_points: tuple[int, int] | None = None  # Their range, if they share the scale's bits.


FLOAT32_SCALES = ScaleType(np.dtype(np.float32), 23)
BFLOAT16_SCALES = ScaleType(np.dtype(jnp.bfloat16), 7)
FLOAT16_SCALES = ScaleType(np.dtype(np.float16), 10)
# From the highest bit down, these have a scale's exponent, its fraction, and the zero point plus 4.
JOINT_SCALES = ScaleType(np.dtype(np.uint16), 5, (-4, 3))
NESTED_DTYPE = np.dtype(np.int16)


class Parameters(NamedTuple):
    """The parameters of blocks. Each has the blocks and the columns as its last two axes."""

    scale: Any
    zero_point: Any = None
    offset: Any = None
    # Nested parameters have these, as float16 (..., superblocks, 1 or 2, columns). The scale and
    # the offset are then int8, and multiply the first and the second factor of their superblock.
    factors: Any = None

    def in_float32(self) -> "Parameters":
        """Returns float32 scales and offsets, which are exact."""

        def widened(part: Any, index: int) -> Any:
            if part is None or self.factors is None:
                return None if part is None else part.astype(np.float32)
            factor = self.factors[..., index : index + 1, :].astype(np.float32)
            count = part.shape[-2] // factor.shape[-3]
            nested = part.reshape(*factor.shape[:-2], count, part.shape[-1]).astype(np.float32)
            return (nested * factor).reshape(part.shape)

        return Parameters(widened(self.scale, 0), self.zero_point, widened(self.offset, 1))


def to_parameter_panels(parameter: Any, fill: int, xp: Any) -> Any:
    """Pads and reshapes (..., lines, columns) to (..., panels, lines, PANEL_COLUMNS)."""
    *lead, columns = parameter.shape
    widths = [(0, 0)] * len(lead) + [(0, -columns % PANEL_COLUMNS)]
    padded = xp.pad(parameter, widths, constant_values=fill)
    return padded.reshape(*lead, padded.shape[-1] // PANEL_COLUMNS, PANEL_COLUMNS).swapaxes(-2, -3)


def from_parameter_panels(panels: Any) -> Any:
    *lead, count, lines, width = panels.shape
    return panels.swapaxes(-2, -3).reshape(*lead, lines, count * width)


def count_lines(blocks: int, depth: int, is_nested: bool, coding: Coding) -> int:
    """Returns the lines of scales and offsets in a panel of so many blocks and depths."""
    kinds = 1 + coding.has_offsets
    return blocks + depth // SUPERBLOCK * kinds if is_nested else blocks * kinds


def block_shape(values: Any, scale: Any, coding: Coding) -> tuple[int, int]:
    """Returns the number of blocks in some panels, and the depth of each with its padding."""
    depth, lines, kinds = depth_of(values, coding.bits), scale.shape[-2], 1 + coding.has_offsets
    blocks = lines - depth // SUPERBLOCK * kinds if scale.dtype == NESTED_DTYPE else lines // kinds
    return blocks, depth // blocks


def write_parameters(parameters: Parameters, xp: Any) -> tuple[Any, Any]:
    """Returns the leaves `scale` and `zero_point` of one matrix."""
    (scale, zero_point, offset, factors), columns = parameters, parameters.scale.shape[-1]
    if factors is not None:
        high = 0 if offset is None else offset.astype(NESTED_DTYPE) << 8
        words = (scale.astype(NESTED_DTYPE) & 255 | high).reshape(len(factors), -1, columns)
        scale = xp.concatenate([factors.view(NESTED_DTYPE), words], 1).reshape(-1, columns)
    elif offset is not None:
        scale = xp.stack([scale, offset], 1).reshape(-1, columns)
    zero_point = None if zero_point is None else to_parameter_panels(zero_point, 0, xp)
    return to_parameter_panels(scale, 0, xp), zero_point


def read_parameters(values: Any, scale: Any, zero_point: Any, coding: Coding) -> Parameters:
    """Returns the parameters in some leaves, with the columns that pad them."""
    lines = from_parameter_panels(scale)
    if lines.dtype == JOINT_SCALES.dtype:
        word = lines.astype(np.int32)
        return Parameters((word >> 3 << 18).view(np.float32), ((word & 7) - 4).astype(np.int8))
    if lines.dtype == NESTED_DTYPE:
        *lead, count, columns = lines.shape
        kinds, superblocks = 1 + coding.has_offsets, depth_of(values, coding.bits) // SUPERBLOCK
        nested = lines.reshape(*lead, superblocks, count // superblocks, columns)
        words = nested[..., kinds:, :].reshape(*lead, count - superblocks * kinds, columns)
        offset = (words >> 8).astype(np.int8) if coding.has_offsets else None
        factors = nested[..., :kinds, :].view(np.float16)
        return Parameters(words.astype(np.int8), None, offset, factors)
    if coding.has_offsets:
        return Parameters(lines[..., 0::2, :], None, lines[..., 1::2, :])
    return Parameters(lines, None if zero_point is None else from_parameter_panels(zero_point))
