"""GGUF's block types that packed weights hold without loss, and where each keeps its bits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._checkpoints.bit_fields import join_bits, split_bits
from jaxquant._checkpoints.loading import BlockFormat
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.code_lines import Coding
from jaxquant.ops.formats.coded_panels import GRIDS
from jaxquant.ops.formats.parameter_lines import SUPERBLOCK, Parameters

_NONLINEAR = Coding(
    4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)
# These are twice the numbers of FP4, so the scale is half the power of two that the file gives.
_FLOATS = Coding(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
_POWERS = np.ldexp(1.0, np.arange(256) - 128).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class BlockType:
    """A type of block in the file, which holds `size` weights in several fields.

    Those are named as in ggml: "qs" and "qh" have the codes' low and high bits, "d" and "m" a
    float16 scale and offset, "e" a scale's exponent, and "scales" the multipliers of nested
    parameters.

    Attributes:
        format: How the packed weights hold it.
        fields: The name of each field, in the file's order, with its number of bytes.
        runs: The `run` of `split_bits` for the codes' low four bits, and for their high ones.
    """

    format: BlockFormat
    size: int
    fields: dict[str, int]
    runs: tuple[int, int] = (16, 1)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(name, np.uint8, (size,)) for name, size in self.fields.items()])

    @property
    def scale_dtype(self) -> np.dtype:
        """Returns the dtype of the scales that `read` gives. Nested ones are multipliers."""
        if self.size == SUPERBLOCK:
            return np.dtype(np.int8)
        return _POWERS.dtype if "e" in self.fields else np.dtype(np.float16)

    @property
    def _zero(self) -> int:
        """Returns the number in the file that stands for the code 0."""
        return 1 << self.format.qtype.bits - 1 if self.format.coding.bias else 0

    def read(self, data: np.ndarray) -> tuple[np.ndarray, Parameters]:
        """Returns the codes, (depth, rows), and the parameters in some rows of bytes."""
        blocks, bits = data.view(self.dtype), self.format.qtype.bits
        codes = blocks["qs"] if bits == 8 else split_bits(blocks["qs"], 4, self.runs[0])
        if "qh" in self.fields:
            codes |= split_bits(blocks["qh"], bits - 4, self.runs[1]) << 4
        codes = (codes - self._zero).view(np.int8).reshape(len(data), -1)
        if "e" in self.fields:
            return codes.T, Parameters(_POWERS[blocks["e"][..., 0]].T)
        halves = [blocks[name].view(np.float16)[..., 0].T for name in "dm" if name in self.fields]
        if self.size < SUPERBLOCK:
            return codes.T, Parameters(halves[0], None, *halves[1:])
        scale, *offset = (
            x.view(np.int8).reshape(len(data), -1).T for x in self._multipliers(blocks)
        )
        return codes.T, Parameters(scale, None, offset[0] if offset else None, np.stack(halves, 1))

    def _multipliers(self, blocks: np.ndarray) -> list[np.ndarray]:
        """Returns the integer multipliers of a superblock's scales, and of its offsets if any."""
        if "scales_h" in self.fields:
            return [
                (split_bits(blocks["scales_l"], 4) | split_bits(blocks["scales_h"], 2) << 4) - 32
            ]
        if "m" not in self.fields:
            return [blocks["scales"]]
        # Eight bytes have the first four scales and minima, and the top two bits of the last four.
        first, rest = blocks["scales"][..., :8], blocks["scales"][..., 8:]
        last = split_bits(rest, 4, 4) | first >> 6 << 4
        scale, least = (
            np.concatenate([first[..., i : i + 4] & 63, last[..., i : i + 4]], -1) for i in (0, 4)
        )
        return [scale, -least]

    def write(self, codes: np.ndarray, parameters: Parameters) -> np.ndarray:
        """Returns the rows of bytes for these codes and parameters. It undoes `read`."""
        rows, bits = codes.shape[1], self.format.qtype.bits
        blocks = np.zeros((rows, len(codes) // self.size), self.dtype)
        stored = (codes.T + self._zero).astype(np.uint8).reshape(rows, -1, self.size)
        blocks["qs"] = stored if bits == 8 else join_bits(stored, 4, self.runs[0])
        if "qh" in self.fields:
            blocks["qh"] = join_bits(stored >> 4, bits - 4, self.runs[1])
        halves: Any = jax.tree.leaves((parameters.scale, parameters.offset))
        if self.size == SUPERBLOCK:
            self._write_multipliers(blocks, *(x.T.reshape(*blocks.shape, -1) for x in halves))
            halves = parameters.factors.swapaxes(0, 1)
        if "e" in self.fields:
            blocks["e"][..., 0] = np.frexp(halves[0].T.astype(np.float64))[1] + 127
        else:
            for name, half in zip("dm", halves, strict=False):
                blocks[name] = np.ascontiguousarray(half.T[..., None], np.float16).view(np.uint8)
        return blocks.view(np.uint8)

    def _write_multipliers(
        self, blocks: np.ndarray, scale: np.ndarray, *offset: np.ndarray
    ) -> None:
        if "scales_h" in self.fields:
            blocks["scales_l"] = join_bits(scale + 32, 4)
            blocks["scales_h"] = join_bits(scale + 32 >> 4, 2)
        elif not offset:
            blocks["scales"] = scale.astype(np.uint8)
        else:
            both = scale.astype(np.uint8), (-offset[0]).astype(np.uint8)
            first, last = (np.concatenate([x[..., i : i + 4] for x in both], -1) for i in (0, 4))
            blocks["scales"] = np.concatenate([first | last >> 4 << 6, join_bits(last, 4, 4)], -1)


def _signed(bits: int, block_size: int = 32) -> BlockFormat:
    return BlockFormat(QType(bits, symmetric=True), Coding(6), block_size)


def _unsigned(bits: int, coding: Coding) -> BlockFormat:
    return BlockFormat(QType(bits, signed=False), coding, 32)


_FIVE_BITS = _unsigned(5, Coding(6, has_offsets=True))
_Q4_1 = BlockFormat(*GRIDS["Q4_1"], 32)
BLOCK_TYPES = {
    "Q4_0": BlockType(BlockFormat(*GRIDS["Q4_0"], 32), 32, {"d": 2, "qs": 16}),
    "Q4_1": BlockType(_Q4_1, 32, {"d": 2, "m": 2, "qs": 16}),
    "Q5_0": BlockType(_signed(5), 32, {"d": 2, "qh": 4, "qs": 16}),
    "Q5_1": BlockType(_FIVE_BITS, 32, {"d": 2, "m": 2, "qh": 4, "qs": 16}),
    "Q8_0": BlockType(BlockFormat(*GRIDS["Q8_0"], 32), 32, {"d": 2, "qs": 32}),
    "Q4_K": BlockType(_Q4_1, 256, {"d": 2, "m": 2, "scales": 12, "qs": 128}, (32, 1)),
    "Q5_K": BlockType(
        _FIVE_BITS, 256, {"d": 2, "m": 2, "scales": 12, "qh": 32, "qs": 128}, (32, 32)
    ),
    "Q6_K": BlockType(_signed(6, 16), 256, {"qs": 128, "qh": 64, "scales": 16, "d": 2}, (64, 32)),
    "IQ4_NL": BlockType(_unsigned(4, _NONLINEAR), 32, {"d": 2, "qs": 16}),
    "IQ4_XS": BlockType(
        _unsigned(4, _NONLINEAR), 256, {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128}
    ),
    "MXFP4": BlockType(_unsigned(4, _FLOATS), 32, {"e": 1, "qs": 16}),
}
