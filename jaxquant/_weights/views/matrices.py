"""The interface of the matrices behind a view, and its implementation for packed weights."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax

from jaxquant._types.qparams import Shape
from jaxquant._weights.views.base import pytree_dataclass
from jaxquant.ops._products.block_product import Multiplier, block_products
from jaxquant.ops.formats.matrices import Matrices


class MatrixStack(abc.ABC):
    """Matrices of one shape. Each shard has a stack of them, and the shards' axes lead results."""

    @property
    @abc.abstractmethod
    def columns(self) -> int: ...

    @property
    @abc.abstractmethod
    def form(self) -> Hashable:
        """Returns a key that is equal for stacks that can be multiplied in one call."""

    @abc.abstractmethod
    def with_shards(self, shape: Shape) -> Self:
        """Reshapes the axes that count the shards."""

    @abc.abstractmethod
    def decode(self, choice: Any) -> jax.Array:
        """Returns the chosen matrices, as (*choice.shape, depth, columns)."""

    @abc.abstractmethod
    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        """Returns `columns` of one matrix, as (len(columns), depth)."""

    @abc.abstractmethod
    def multiply(
        self, rows: jax.Array, multipliers: Sequence[tuple[Any, Any]], dtype: Any
    ) -> list[jax.Array]:
        """Multiplies rows by stacks of this form, each with a choice that broadcasts."""

    def among(self, choices: Any) -> Self:
        """Returns a stack from which only these matrices will be chosen. They may be traced."""
        return self


@pytree_dataclass
class PackedStack(MatrixStack):
    packed: Matrices

    @property
    def columns(self) -> int:
        return self.packed.columns

    @property
    def form(self) -> Hashable:
        return self.packed.form

    def with_shards(self, shape: Shape) -> Self:
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[-4:]), self)

    def decode(self, choice: Any) -> jax.Array:
        return self._on_each_shard(lambda packed: packed.decode(choice))

    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        return self._on_each_shard(lambda packed: packed.decode_columns(choice, columns))

    def _on_each_shard(self, function: Any) -> jax.Array:
        return (jax.vmap(function) if self.packed.values.ndim > 4 else function)(self.packed)

    def multiply(
        self, rows: jax.Array, multipliers: Sequence[tuple[Any, Any]], dtype: Any
    ) -> list[jax.Array]:
        given = [Multiplier(stack.packed, choice) for stack, choice in multipliers]
        return block_products(rows, given, dtype)
