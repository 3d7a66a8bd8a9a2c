"""PackedWeights, and the record that describes each format of them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxquant._runtime.sharding import left_to_xla
from jaxquant._types.arguments import as_int, cast
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import Shape
from jaxquant._types.qtype import WEIGHT_TYPE, QType, name_of
from jaxquant._types.stored import Stored
from jaxquant.ops.formats.no_array import NoArray

# What a factor of an array's shape counts: matrices, or the depths or the columns of each.
# A shard is one device's part of an axis, and has matrices of its own.
ROLES = SHARD, STACK, DEPTH, COLUMN = "shard", "stack", "depth", "column"
# The roles and sizes of all factors, from the first axis to the last.
Arrangement = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Label(Stored):
    """A static copy of a fact about the leaves, for code that sees only the tree's structure.

    Comparisons ignore it, since the leaves already determine it.
    """

    text: str = dataclasses.field(compare=False)


class PackedWeights(Pytree, NoArray):
    """The pytree that `pack` and `quantize_weights` return in place of weights.

    The layout is the same on every processor, so a checkpoint of it can be used anywhere.
    `shape` is that of the weights, less the axes of a stack, which lead every leaf.

    In the `format` "quad panels", `scale` and `zero_point` are vectors, of one entry or of one per
    output channel. In "block panels" they lie in panels too, and `zero_point` may be None.
    """

    _leaves = ("values", "scale", "zero_point")
    _static = (
        *("qtype", "shape", "groups", "format", "block_size", "arrangement", "float_dtype"),
        "_scale_dtype",
    )
    _is_long_lived = True

    values: jax.Array
    scale: jax.Array
    zero_point: Any
    qtype: QType
    shape: tuple[int, ...]
    groups: int
    format: str
    block_size: int | None
    arrangement: Any  # in block panels, which factors of `shape` are depths and which columns
    float_dtype: str  # of the array that these weights stand for
    _scale_dtype: Label

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("PackedWeights come from jaxquant.ops.pack")

    @classmethod
    def _of(
        cls, format: str, leaves: Sequence[Any], qtype: QType, shape: Shape, **static: Any
    ) -> Self:
        defaults = {"groups": 1, "block_size": None, "arrangement": None, "float_dtype": "float32"}
        arrays = dict(
            zip(cls._leaves, leaves, strict=True), _scale_dtype=Label(leaves[1].dtype.name)
        )
        return cls._unchecked(
            **arrays, qtype=qtype, shape=shape, format=format, **defaults | static
        )

    def _type_name(self) -> str | None:
        is_default = self.qtype.signed and self.qtype.symmetric and self.qtype.bits == 8
        if self.arrangement is None:
            return None if is_default else name_of(self.qtype)
        if self.qtype == WEIGHT_TYPE and self.block_size is None:
            return None
        scales = f"{self._scale_dtype.text}_scales_per_{self.block_size or 'channel'}"
        return f"{name_of(self.qtype)}_{scales}"

    def _unpacked_type(self) -> QType:
        return self.qtype

    def unpack(self) -> QArray:
        """Returns the QArray that was packed."""
        check_packed("these weights", self)
        values, scale, zero_point = left_to_xla(FORMATS[self.format].unpack, self)
        qtype = self._unpacked_type()
        return QArray._unchecked(
            values=cast(values.reshape(*stack_of(self), *self.shape), qtype.dtype),
            scale=cast(scale, np.float32),
            zero_point=cast(zero_point, np.int32),
            qtype=qtype,
        )

    def __repr__(self) -> str:
        blocks = f", format={self.format!r}, block_size={self.block_size}"
        others = blocks if self.arrangement else ""
        name = type(self).__name__
        return f"{name}(shape={self.shape}, groups={self.groups}, qtype={self.qtype}{others})"


Weights = QArray | PackedWeights


class Leaf(NamedTuple):
    """The dtypes that one leaf of packed weights may have, and its shapes without the stack."""

    dtypes: Sequence[str]
    shapes: Sequence[Shape]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A way to lay out codes and their parameters. It never chooses or changes a code.

    Attributes:
        name: What `pack` takes as `format`, and what stored weights record.
        pack: Packs a QArray, given its number of groups. The packed `values` have four axes. It is
            None for a format that holds what a QArray cannot.
        unpack: Returns the codes, and a scale and a zero point as a QArray holds them.
        leaves: Describes the leaves in their order, with None for one that is absent.
        check: Raises ValueError if the contents of the leaves are not valid.
        as_matrices: Returns the weights as the kernel of float rows reads them. Without it, they
            are unpacked in each call.
    """

    name: str
    pack: Callable[[QArray, int], PackedWeights] | None
    unpack: Callable[[PackedWeights], tuple[Any, Any, Any]]
    leaves: Callable[[PackedWeights], Sequence[Leaf | None]]
    check: Callable[[PackedWeights], None] = lambda _: None
    as_matrices: Callable[[PackedWeights], Any] | None = None


FORMATS: dict[str, Format] = {}


def stack_of(w: PackedWeights) -> Shape:
    """Returns the leading axes of a stack of weights, which are () for one layer."""
    return np.shape(w.values)[:-4]


def as_groups(groups: Any, columns: int) -> int:
    if (groups := as_int("groups", groups)) < 1 or columns % groups:
        raise ValueError(f"groups must divide the {columns} output channels, got {groups}")
    return groups


def sizes_of(arrangement: Arrangement) -> tuple[int, ...]:
    """Returns the number of matrices, their depth and their columns."""
    shards, stack, *matrix = (math.prod(n for own, n in arrangement if own == x) for x in ROLES)
    return shards * stack, *matrix


def arrangement_of(w: PackedWeights) -> Arrangement | None:
    """Returns the role and size of each factor of `w.shape`, or None if `w` is grouped or empty."""
    # The weights of a grouped convolution are not matrices.
    if w.arrangement or w.groups > 1 or 0 in w.shape:
        return w.arrangement
    return *((DEPTH, size) for size in w.shape[:-1]), (COLUMN, w.shape[-1])


def check_packed(name: str, w: PackedWeights) -> None:
    """Checks that the leaves of `w` suit its format, since `jax.tree.map` can change them."""
    if w.format not in FORMATS:
        raise ValueError(f"the format {w.format!r} of {name} needs a newer jaxquant")
    for field, described in zip(w._leaves, FORMATS[w.format].leaves(w), strict=False):
        if described is None:
            continue
        dtypes, own_shapes = described
        leaf, shapes = getattr(w, field), [stack_of(w) + shape for shape in own_shapes]
        found = getattr(leaf, "dtype", type(leaf))
        if str(found) not in dtypes or leaf.shape not in shapes:
            raise ValueError(
                f"the {field} of {name} must be {' or '.join(dtypes)} of shape {shapes[-1]}, as "
                f"`pack` gave it, got {found} of shape {np.shape(leaf)}"
            )
    FORMATS[w.format].check(w)


def unpacked(w: Any) -> Any:
    """Returns packed weights as a QArray, and any other weights as they are."""
    return w.unpack() if isinstance(w, PackedWeights) else w
