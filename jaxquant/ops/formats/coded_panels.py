"""Weights as "coded panels", which hold the blocks of other tools' checkpoints without loss."""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import namespace_of
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.block_panels import as_in_qarray, stored_depth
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
from jaxquant.ops.formats.packed import FORMATS, Format, Leaf, PackedWeights, sizes_of
from jaxquant.ops.formats.parameter_lines import (
    NESTED_DTYPE,
    Parameters,
    count_lines,
    read_parameters,
    write_parameters,
)

CODED_PANELS = "coded panels"


class Grid(NamedTuple):
    """One of GGUF's types that a recipe may name. It has float16 parameters for each 32 codes."""

    qtype: QType
    coding: Coding


GRIDS = {
    "Q4_0": Grid(QType(4, symmetric=True), Coding(4)),
    "Q4_1": Grid(QType(4, signed=False), Coding(4, has_offsets=True)),
    "Q8_0": Grid(QType(8, symmetric=True), Coding(8)),
}


class CodedWeights(PackedWeights):
    """PackedWeights whose scales may also be float16, negative or nested.

    `coding` may give them float offsets or a table. `order` is None, or says which depth is stored
    in each place.
    """

    _leaves = (*PackedWeights._leaves, "order")  # type: ignore[assignment]
    _static = (*PackedWeights._static, "coding")  # type: ignore[assignment]

    order: Any
    coding: Coding

    @property
    def dtype(self) -> np.dtype:
        """Returns the dtype of the floats that these weights stand for."""
        return jnp.dtype(self.float_dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse()

    def _type_name(self) -> str:
        table = "".join(f"{entry & 255:02x}" for entry in self.coding.table)
        kind = "offsets" if self.coding.has_offsets else f"table_{table}" if table else "codes"
        return f"{super()._type_name()}_{self.coding.bits}_bit_{kind}"

    def _unpacked_type(self) -> QType:
        return QType(8 if self.coding.table else self.qtype.bits)


def coded_leaves(codes: Any, parameters: Parameters, coding: Coding) -> tuple[Any, ...]:
    """Packs one matrix of codes, (depth, columns), whose depth is padded as `coded_depth` says."""
    xp = namespace_of((codes, parameters))
    return to_lines(xp.asarray(codes), coding, xp), *write_parameters(
        jax.tree.map(xp.asarray, parameters), xp
    )


def coded_depth(depth: int, block_size: int | None) -> int:
    """Returns the depth with its padding. Blocks of 16 come in pairs."""
    return stored_depth(depth, block_size and max(block_size, BLOCK_MULTIPLE))


def _unpack(w: Any) -> tuple[Any, ...]:
    """Returns the leaves of a QArray. Blocks with a negative scale get mirrored codes instead."""
    if w.coding.has_offsets or w.order is not None:
        raise ValueError(
            f"a QArray holds no float offsets and no reordered blocks, got {w}; decode these "
            "weights with jaxquant.dequantize_weights"
        )
    xp = namespace_of(w)
    values, scale, zero_point = jax.tree.map(xp.asarray, (w.values, w.scale, w.zero_point))
    scale, zero_point, *_ = read_parameters(values, scale, zero_point, w.coding).in_float32()
    zero_point = xp.zeros(scale.shape, np.int8) if zero_point is None else zero_point
    codes = from_lines(values, w.coding, xp)
    codes = xp.asarray(w.coding.table, np.int8)[codes] if w.coding.table else codes
    blocks = codes.reshape(*scale.shape[:-1], -1, scale.shape[-1])
    is_zero = abs(scale) < np.finfo(np.float32).smallest_normal
    mirror = -(scale < 0).astype(np.int8)
    blocks = (
        xp.where(is_zero[..., None, :], zero_point[..., None, :], blocks) ^ mirror[..., None, :]
    )
    return as_in_qarray(
        w, blocks.reshape(codes.shape), xp.where(is_zero, 1, abs(scale)), zero_point ^ mirror
    )


def _leaves(w: Any) -> list[Leaf | None]:
    matrices, depth, columns = sizes_of(w.arrangement)
    padded, panels = coded_depth(depth, w.block_size), -(-columns // PANEL_COLUMNS)
    is_nested = getattr(w.scale, "dtype", None) == NESTED_DTYPE
    lines = count_lines(padded // (w.block_size or padded), padded, is_nested, w.coding)
    shapes = [(matrices, panels, lines, PANEL_COLUMNS)]
    return [
        Leaf(["int8"], [(matrices, panels, padded // OCTET * w.coding.bits // 4, LINE)]),
        Leaf([w._scale_dtype.text], shapes),
        None if w.zero_point is None else Leaf(["int8"], shapes),
        None if w.order is None else Leaf(["int32"], [(matrices, 1, 1, depth)]),
    ]


def _as_matrices(w: Any) -> Any:
    return as_matrices(w, w.coding, w.scale, w.zero_point, w.order)


FORMATS[CODED_PANELS] = Format(
    name=CODED_PANELS, pack=None, unpack=_unpack, leaves=_leaves, as_matrices=_as_matrices
)
