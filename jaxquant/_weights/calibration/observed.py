"""Float matrices that record the rows which multiply them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import is_concrete
from jaxquant._types.qparams import Shape
from jaxquant._weights.layout import Layout
from jaxquant._weights.quantizers.by_recipe import Codes
from jaxquant._weights.views.base import STATIC, pytree_dataclass
from jaxquant._weights.views.matrices import MatrixStack
from jaxquant._weights.views.packed import PackedView
from jaxquant.ops.formats.block_panels import order_of
from jaxquant.ops.formats.packed import COLUMN, DEPTH


class ObservedWeight:
    """The matrices of one float weight. A matrix that has codes computes with their values."""

    def __init__(self, w: Any, layout: Layout) -> None:
        self.layout, self.codes = layout, dict[int, Codes]()
        factors = np.asarray(w).reshape([size for _, size in layout.factors])
        self._factors = factors.transpose(order_of(layout.arrangement))
        self._latest: tuple[Any, Any] = None, None
        # The rows that have multiplied each matrix. They are recorded only for the keys here.
        self.rows: dict[int, list[np.ndarray]] = {}
        # The matrices that products may have read since this was last emptied.
        self.reached = set[int]()

    def view(self) -> PackedView:
        layout, count = self.layout, self.layout.shard_count
        shards = np.arange(count).reshape((count,) if layout.shards else ())
        stack = ObservedStack(shards, self, tuple(range(layout.matrices_per_shard)))
        return PackedView.of(stack, layout.arrangement, layout.shape, layout.dtype)

    def original(self, matrix: int) -> jax.Array:
        """Returns a matrix before its rounding, as (depth, columns) in float32."""
        rank = sum(role not in (DEPTH, COLUMN) for role, _ in self.layout.arrangement)
        floats = self._factors[np.unravel_index(matrix, self._factors.shape[:rank])]
        return jnp.asarray(floats).reshape(self.layout.sizes[1:]).astype(np.float32)

    def floats(self, matrices: tuple[int, ...]) -> jax.Array:
        """Returns some matrices, rounded if they have codes.

        The last result is cached, since every batch asks for the same matrices in turn.
        """
        if self._latest[0] == (key := (matrices, len(self.codes))):
            return self._latest[1]
        depth = self.layout.sizes[1]
        each = (
            self.codes[i].dequantize()[:depth] if i in self.codes else self.original(i)
            for i in matrices
        )
        if is_concrete(floats := jnp.stack(list(each))):
            self._latest = key, floats
        return floats

    def forget_floats(self) -> None:
        self._latest = None, None

    def keep(self, rows: Any, matrices: Any) -> None:
        """Records each row, (..., depth), for its matrix. The indices `matrices` broadcast."""
        rows, matrices = np.asarray(rows), np.asarray(matrices)
        shape = np.broadcast_shapes(rows.shape[:-1], matrices.shape)
        rows = np.broadcast_to(rows, (*shape, rows.shape[-1]))
        for matrix in self.rows.keys() & set(matrices.ravel().tolist()):
            self.rows[matrix].append(rows[np.broadcast_to(matrices == matrix, shape)])


@pytree_dataclass
class ObservedStack(MatrixStack):
    """A stack whose products run in float, and record their rows in an ObservedWeight."""

    shards: Any  # the index of each shard
    weight: ObservedWeight = dataclasses.field(metadata=STATIC)
    # The sorted indices, within a shard, of the matrices that may yet be chosen.
    candidates: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @property
    def columns(self) -> int:
        return self.weight.layout.sizes[2]

    @property
    def form(self) -> Hashable:
        return self.weight

    @property
    def _per_shard(self) -> int:
        return self.weight.layout.matrices_per_shard

    @property
    def _matrices(self) -> tuple[int, ...]:
        firsts = range(0, self.weight.layout.sizes[0], self._per_shard)
        return tuple(first + own for first in firsts for own in self.candidates)

    def with_shards(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shards=self.shards.reshape(shape))

    def among(self, choices: Any) -> Self:
        if not is_concrete(choices):
            return self
        return dataclasses.replace(self, candidates=tuple(np.unique(choices).tolist()))

    def _find(self, matrices: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the floats of all candidates, and the places of `matrices` among them."""
        places = jnp.searchsorted(np.array(self._matrices), matrices, method="compare_all")
        return self.weight.floats(self._matrices), places

    def decode(self, choice: Any) -> jax.Array:
        floats, places = self._find(jnp.add.outer(self.shards * self._per_shard, choice))
        return floats[places]

    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        floats, places = self._find(self.shards * self._per_shard + choice)
        return floats[places[..., None], :, columns.reshape(*(1,) * places.ndim, -1)]

    def multiply(
        self, rows: jax.Array, multipliers: Sequence[tuple[Any, Any]], dtype: Any
    ) -> list[jax.Array]:
        return [stack._multiply(rows, choice).astype(dtype) for stack, choice in multipliers]

    def _multiply(self, rows: jax.Array, choice: Any) -> jax.Array:
        weight, rows = self.weight, rows.astype(np.float32)
        matrices = self.shards * self._per_shard + choice
        weight.reached.update(self._matrices)
        if weight.rows.keys() & set(self._matrices):
            if is_concrete(rows) and is_concrete(matrices):
                weight.keep(rows, matrices)
            else:
                jax.debug.callback(weight.keep, rows, matrices)
        return _chosen_product(rows, *self._find(matrices))


@jax.jit
def _chosen_product(rows: jax.Array, floats: jax.Array, places: jax.Array) -> jax.Array:
    """Multiplies each row by the matrix of `floats` that `places` names for it."""
    if len(floats) == 1:
        shape = jnp.broadcast_shapes(rows.shape[:-1], places.shape)
        return jnp.broadcast_to(rows @ floats[0], (*shape, floats.shape[-1]))
    if places.size <= len(floats):
        return jnp.einsum("...k,...kn->...n", rows, floats[places])

    # A copy of a matrix for each of many rows would not fit in memory, so the matrices take turns.
    def add(total: jax.Array, index: Any) -> tuple[jax.Array, None]:
        return jnp.where(places[..., None] == index, rows @ floats[index], total), None

    return jax.lax.scan(add, add(jnp.zeros(()), 0)[0], jnp.arange(1, len(floats)))[0]
