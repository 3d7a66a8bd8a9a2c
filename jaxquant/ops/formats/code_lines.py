"""Lays out the codes of a matrix in lines of panels, as docs/storage.md defines them."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._types.stored import Stored

PANEL_COLUMNS, QUAD, OCTET, BLOCK_MULTIPLE = 16, 4, 8, 32
LINE = PANEL_COLUMNS * QUAD


@dataclasses.dataclass(frozen=True)
class Coding(Stored):
    """Says what the stored bits of a weight stand for. By default they are a signed code."""

    bits: int  # 4, 6 or 8
    # With offsets, a weight is its unsigned code times its block's scale, plus the block's offset.
    has_offsets: bool = False
    table: tuple[int, ...] = ()  # If there are 16 integers here, an unsigned code chooses one.

    @property
    def bias(self) -> int:
        """Returns what is added to a code when it is stored."""
        return 0 if self.has_offsets or self.table or self.bits == 8 else 1 << self.bits - 1

    def as_numbers(self) -> tuple[int, ...]:
        """Returns the fields other than `bits`, as the kernels' attribute `numbers`."""
        return int(self.has_offsets), *self.table


def depth_of(values: Any, bits: int) -> int:
    """Returns the depth that some lines hold, with its padding."""
    return values.shape[-2] * 4 // bits * OCTET


def to_lines(codes: Any, coding: Coding, xp: Any) -> Any:
    """Packs codes, (depth, columns), to (panels, lines, LINE)."""
    step = 2 * OCTET if coding.bits == 6 else OCTET
    widths = [(0, -codes.shape[1] % PANEL_COLUMNS), (0, -len(codes) % step)]
    stored = (xp.pad(codes.T, widths) + coding.bias).astype(np.uint8)
    steps = stored.reshape(len(stored), -1, step)
    quads: Any
    if xp is np:  # It is several times as fast with the four bytes of a quad in one word.
        quads, ones = np.ascontiguousarray(steps).view(np.uint32), 0x01010101
    else:
        quads, ones = steps.reshape(*steps.shape[:2], -1, QUAD), 1
    if coding.bits == 4:
        quads = quads[:, :, :1] | quads[:, :, 1:] << 4
    elif coding.bits == 6:
        tops = (quads[:, :, 3] >> 2 * i & 3 * ones for i in range(3))
        quads = xp.stack([quads[:, :, i] | top << 6 for i, top in enumerate(tops)], 2)
    lines = quads.shape[1] * quads.shape[2]
    panels = quads.reshape(len(quads) // PANEL_COLUMNS, PANEL_COLUMNS, lines, -1).swapaxes(1, 2)
    return panels.reshape(-1).view(np.int8).reshape(len(panels), lines, LINE)


def from_lines(values: Any, coding: Coding, xp: Any) -> Any:
    """Unpacks lines to int8 codes with their padding, as (..., depth, columns)."""
    *lead, panels, lines, width = values.shape
    if coding.bits == 4:
        quads = xp.stack([values & 15, values >> 4 & 15], -2)
    elif coding.bits == 6:
        steps = values.reshape(*lead, panels, lines // 3, 3, width)
        last = sum((steps[..., i : i + 1, :] >> 6 & 3) << 2 * i for i in range(3))
        quads = xp.concatenate([steps & 63, last], -2)
    else:
        quads = values[..., : lines - lines % 2, :]  # The odd last line of quad panels holds sums.
    depth, columns = depth_of(values, coding.bits), width // QUAD
    quads = (quads - coding.bias).reshape(*lead, panels, depth // QUAD, columns, QUAD)
    return xp.moveaxis(quads, (-4, -2), (-2, -1)).reshape(*lead, depth, panels * columns)
