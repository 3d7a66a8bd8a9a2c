"""The view that finds out along which axes a function multiplies a weight, or looks rows up."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._tracing.factors import Axes, Factor, as_axes, joined, row_major, with_role
from jaxquant._tracing.program import Equation
from jaxquant._types.qparams import Shape
from jaxquant._weights.layout import Layout
from jaxquant._weights.views.base import STATIC, Product, Shards, WeightView, pytree_dataclass
from jaxquant._weights.views.stored_order import split_by_spec
from jaxquant.ops.formats.packed import COLUMN, DEPTH, STACK

# In a survey, a factor belongs either to the weight itself or to indices that selected from it.
_WEIGHT, _INDEX = "weight", "index"
# A shorter table stays in float: it is more likely the biases of a stack of layers. A scalar index
# may well be a layer's number, so a table that it reads must be longer still.
_MIN_ROWS, _MIN_ROWS_FOR_ONE_INDEX = 16, 256


class Use(NamedTuple):
    """One product or look-up: the factors of the weight that it contracts, and those it keeps."""

    depth: list[Factor]
    columns: list[Factor]
    shards: tuple[Factor, ...]  # the factors that a `shard_map` split among devices
    has_one_matrix: bool = True  # False for a batch of matrices, as in a mixture of experts


@dataclasses.dataclass(eq=False)
class Uses:
    """The products and look-ups in which a function uses one weight."""

    shape: Shape
    dtype: Any
    sharding: Any  # A NamedSharding, if the weight has one.
    products: list[Use] = dataclasses.field(default_factory=list)
    look_ups: list[Use] = dataclasses.field(default_factory=list)
    multiplied_by: list[Equation] = dataclasses.field(default_factory=list)
    decoded_for: list[Equation] = dataclasses.field(default_factory=list)

    @property
    def _axes(self) -> Axes:
        axes = as_axes(row_major([(_WEIGHT, math.prod(self.shape))]), self.shape)
        assert axes is not None
        return axes

    @property
    def shards(self) -> dict[Factor, Any]:
        """Returns the factors that the weight's own sharding splits, each with its mesh axis."""
        if self.sharding is None:
            return {}
        return split_by_spec(self._axes, self.sharding.spec, self.sharding.mesh)[0]

    def view(self) -> "SurveyView":
        return SurveyView(self._axes, self)

    def layout(self) -> Layout | None:
        """Returns the layout for the first product that has one, or else for the first look-up.

        Where products cut the weight into parts of different sizes, that with the fewest wins.
        """
        for uses in self.products, self.look_ups:
            if layouts := list(filter(None, map(self._layout_for, uses))):
                alike = (x for x in layouts if x.contracts_like(layouts[0]))
                return min(alike, key=lambda layout: layout.sizes[0])
        return None

    def _layout_for(self, use: Use) -> Layout | None:
        """Returns the layout that serves a use, or None if no matrix fits the weight's axes."""
        roles = [(DEPTH, x) for x in use.depth] + [(COLUMN, x) for x in use.columns]
        shards = self.shards or use.shards
        edges = {math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1)}
        spans = ((x.stride, x.stride * x.size) for x in (*use.depth, *use.columns, *shards))
        cuts = sorted(edges.union(*spans), reverse=True)
        if not (use.depth and use.columns) or any(a % b for a, b in itertools.pairwise(cuts)):
            return None
        # A factor that a `shard_map` split off has the role of the rest of its axis.
        for shard in sorted(use.shards, key=lambda x: x.stride):
            if shard.stride not in edges:
                roles += [(role, shard) for role, x in roles if x.stride * x.size == shard.stride]
        factors = tuple(
            (next((role for role, x in roles if _covers([x], inner)), STACK), outer // inner)
            for outer, inner in itertools.pairwise(cuts)
        )
        split = tuple(i for i, inner in enumerate(cuts[1:]) if _covers(shards, inner))
        return Layout(self.shape, factors, split, self.dtype.name)


def _covers(factors: Iterable[Factor], stride: int) -> bool:
    """Returns whether a stride lies within the range of any of these factors."""
    return any(x.stride <= stride < x.stride * x.size for x in factors)


def named_sharding(array: Any) -> NamedSharding | None:
    """Returns how an array is sharded. Under `jit`, only an explicit mesh tells."""
    sharding = getattr(
        jax.typeof(array) if isinstance(array, jax.core.Tracer) else array, "sharding", None
    )
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


@pytree_dataclass
class SurveyView(WeightView):
    """A view that only records how its weight is used, in a trace that is thrown away."""

    uses: Uses = dataclasses.field(metadata=STATIC)
    shards: tuple[Factor, ...] = dataclasses.field(default=(), metadata=STATIC)

    def decode(self) -> jax.Array:
        return jnp.zeros(self.shape, self.casts[-1].output.dtype if self.casts else self.uses.dtype)

    def is_stacked(self, axis: int) -> bool:
        return sum(bool(with_role(_WEIGHT, xs)) for i, xs in enumerate(self.axes) if i != axis) >= 2

    def stack_size(self, axis: int, start: int, size: int) -> int:
        """Counts equal parts as a stack, as in a fused query, key and value."""
        is_sharded = any(_covers(self.axes[axis], x.stride) for x in self.uses.shards)
        return (
            1 if self.shape[axis] % size or start % size or is_sharded else self.shape[axis] // size
        )

    def take(self, axis: int, indices: Any) -> Self:
        chosen = row_major([(_INDEX, size) for size in indices.shape])
        axes = tuple(() if factor.size == 1 else (factor,) for factor in chosen)
        return dataclasses.replace(self, axes=self.axes[:axis] + axes + self.axes[axis + 1 :])

    def look_up(self, axis: int, indices: jax.Array) -> None:
        depth = with_role(_WEIGHT, joined(self.axes[:axis] + self.axes[axis + 1 :]))
        if self.shape[axis] >= (_MIN_ROWS if indices.ndim else _MIN_ROWS_FOR_ONE_INDEX):
            self.uses.look_ups.append(Use(depth, with_role(_WEIGHT, self.axes[axis]), self.shards))

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        names, axes = split_by_spec(self.axes, spec, mesh)
        if axes is None or any(factor.role != _WEIGHT for factor in names):
            return None
        local = dataclasses.replace(self, axes=axes, shards=(*self.shards, *names))
        return Shards((), (), lambda _: local)

    def kernel_form(self, product: Product) -> Hashable | None:
        _, contracted, free = (with_role(_WEIGHT, factors) for factors in product.factors)
        self.uses.products.append(Use(contracted, free, self.shards, not product.factors[0]))
        return None

    def multiply(self, products: Sequence[Product]) -> list[jax.Array]:
        raise AssertionError("no product of a survey has a kernel form")

    def note(self, eqn: Equation, is_decoded: bool) -> None:
        (self.uses.decoded_for if is_decoded else self.uses.multiplied_by).append(eqn)
