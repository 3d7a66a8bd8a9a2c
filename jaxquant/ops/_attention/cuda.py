"""Chooses between the two CUDA kernels of attention.

One multiplies tiles of 16-bit floats on the tensor cores. The other takes few rows to a head, in
any type, and can cut a long cache into parts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._runtime.cuda import call_kernel, count_multiprocessors
from jaxquant._types.qparams import Shape

_MAX_AXES, _MAX_WIDTH, _MAX_TILE_WIDTH, _TILE_ROWS = 8, 256, 128, 64
_MAX_FEW_ROWS, _LEAST_PART = 32, 128
# With fewer tiles, XLA is faster for floats, since it also spreads the keys over the GPU.
_LEAST_TILES = 64


class Work(NamedTuple):
    """The operands of the primitive, and what its options say about them."""

    operands: Sequence[Any]
    batch: Shape
    heads: Shape  # the part of the batch along which the keys or the values vary
    length: int
    value_width: int
    is_quantized: tuple[bool, ...]  # for the keys and for the values

    @property
    def head_rows(self) -> int:
        return math.prod(self.batch) // math.prod(self.heads)

    @property
    def tiles(self) -> int:
        return math.prod(self.heads) * -(-self.head_rows // _TILE_ROWS)

    @property
    def widths(self) -> tuple[int, int]:
        return self.operands[0].shape[-1], self.value_width


def _takes_tiles(work: Work) -> bool:
    query, key = work.operands[:2]
    return (
        query.dtype == key.dtype != np.float32
        and max(work.widths) <= _MAX_TILE_WIDTH
        and (work.tiles >= _LEAST_TILES or work.head_rows > _MAX_FEW_ROWS)
    )


def serves(work: Work, is_forced: bool) -> bool:
    """Returns whether a kernel takes this work and, unless it is forced, is faster than XLA."""
    widths = zip(work.widths, work.is_quantized, strict=True)
    if not (
        all(operand.size > 0 for operand in work.operands)
        and work.operands[1].dtype == work.operands[2].dtype
        and all(n <= _MAX_WIDTH and (n % 8 == 0 or is_quantized) for n, is_quantized in widths)
        and sum(size > 1 for size in work.batch) <= _MAX_AXES
        and max(math.prod(work.batch), work.length) <= 2**29
        and (work.head_rows <= _MAX_FEW_ROWS or _takes_tiles(work))
    ):
        return False
    return is_forced or work.is_quantized[0] or work.tiles >= _LEAST_TILES


def attend(work: Work, results: list[Any], attributes: dict[str, Any]) -> list[jax.Array]:
    if _takes_tiles(work):
        return call_kernel("tiled_attention", results, *work.operands, **attributes)
    rows, width = math.prod(work.batch), work.value_width
    parts = max(1, min(work.length // _LEAST_PART, 4 * count_multiprocessors() // rows))
    states = (rows, parts, 2 + width + -width % 16), np.float32
    return call_kernel("few_rows_attention", [*results, states], *work.operands, **attributes)[:-1]
