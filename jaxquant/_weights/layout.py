"""Layout, which says where the matrices lie within a weight."""

import dataclasses
import math
from typing import Self

from jaxquant._types.qparams import Shape
from jaxquant.ops.formats.packed import (
    DEPTH,
    SHARD,
    STACK,
    Arrangement,
    PackedWeights,
    arrangement_of,
    sizes_of,
    stack_of,
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axes of a weight, split into factors that each count matrices, depths or columns."""

    shape: Shape
    factors: Arrangement  # the role and size of each factor, in the weight before it is sharded
    shards: tuple[int, ...]  # the indices of the factors that count shards
    dtype: str

    @classmethod
    def of(cls, w: PackedWeights) -> Self:
        """Returns the layout of packed weights, in which each shard counts as a matrix."""
        stack = [(STACK, size) for size in stack_of(w) if size > 1]
        stored = (*stack, *(arrangement_of(w) or ()))
        factors = tuple((STACK if role == SHARD else role, size) for role, size in stored)
        shards = tuple(i for i, (role, _) in enumerate(stored) if role == SHARD)
        return cls((*stack_of(w), *w.shape), factors, shards, w.float_dtype)

    @property
    def arrangement(self) -> Arrangement:
        """Returns the factors as they are stored, where each shard has matrices of its own."""
        pairs = enumerate(self.factors)
        return tuple((SHARD if i in self.shards else role, size) for i, (role, size) in pairs)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Returns the number of stored matrices, their depth and their columns."""
        return sizes_of(self.arrangement)

    @property
    def shard_count(self) -> int:
        return math.prod(self.factors[i][1] for i in self.shards)

    @property
    def layers(self) -> int:
        """Returns the size of the first axis if that counts whole matrices, or else 1."""
        return self.shape[0] if self.arrangement[0] == (STACK, self.shape[0]) else 1

    @property
    def matrices_per_shard(self) -> int:
        return self.sizes[0] // self.shard_count

    @property
    def matrices_per_layer(self) -> int:
        """Returns how many stored matrices a layer has in each shard."""
        return self.matrices_per_shard // self.layers

    def with_layers(self, count: int) -> Self:
        """Returns the layout of a stack that has only `count` of these layers."""
        if count == self.layers:
            return self
        shape = (count, *self.shape[1:])
        factors = ((STACK, count),) if count > 1 else ()
        return self._with_rest(shape, factors + self.factors[1:])

    def as_stack_of(self, count: int) -> Self:
        """Returns the layout of a stack of `count` layers, of which this one holds some."""
        rest = self.factors[1:] if self.shape[0] > 1 else self.factors
        return self._with_rest((count, *self.shape[1:]), ((STACK, count), *rest))

    def _with_rest(self, shape: Shape, factors: Arrangement) -> Self:
        shards = tuple(i + len(factors) - len(self.factors) for i in self.shards)
        return dataclasses.replace(self, shape=shape, factors=factors, shards=shards)

    def layer_of(self, matrix: int) -> int:
        """Returns the layer of a stored matrix. They are stored by shard, and then by layer."""
        return matrix % self.matrices_per_shard // self.matrices_per_layer

    def contracts_like(self, other: "Layout") -> bool:
        """Returns whether both layouts contract the same innermost elements."""

        def depth_stride(layout: Layout) -> int:
            last = max(i for i, (role, _) in enumerate(layout.factors) if role == DEPTH)
            return math.prod(size for _, size in layout.factors[last + 1 :])

        return depth_stride(self) == depth_stride(other)
