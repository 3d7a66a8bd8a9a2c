"""Orders the primitive's axes as the keys have them in memory, so that a cache needs no copy."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxquant._rewriting.attention.matching import DEPTH, WIDTH, Match
from jaxquant._rewriting.attention.sources import Source, sources_of
from jaxquant._rewriting.operands import Labelled, before_all_rearranging, factors_of, refiner
from jaxquant._tracing.factors import Factor, aligned, joined, sizes
from jaxquant.ops._attention.primitive import FEW_ROWS
from jaxquant.ops.formats.quantized_cache import decoded

_POSITIONS, _STACK = "positions", "stack"  # These two axes of the primitive have several factors.
Axis = Factor | str
Groups = list[list[Factor]]  # the factors of each axis of an operand


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says from which tensors the primitive's operands come, and which factors their axes have."""

    match: Match
    query: Labelled
    keys: Source
    values: Source
    split: Callable[[Sequence[Factor]], list[Factor]]  # refines factors into those that all share
    order: list[Axis]  # the primitive's axes, but for its last one
    positions: list[Factor]

    @property
    def key_axes(self) -> tuple[int, int]:
        return self.order.index(_POSITIONS), self.order.index(_STACK)

    @property
    def depth(self) -> list[Factor]:
        return self._with_role(DEPTH, self.match.key)

    @property
    def width(self) -> list[Factor]:
        return self._with_role(WIDTH, self.match.value)

    @property
    def rows(self) -> int:
        """Returns how many queries share the keys and the values of a head."""
        shared = self.factors(self.match.key) + self.factors(self.match.value)
        return math.prod(x.size for x in self.factors(self.match.query) if x not in shared)

    def factors(self, tensor: Labelled) -> list[Factor]:
        return self.split(joined(tensor.axes))

    def _with_role(self, role: str, tensor: Labelled) -> list[Factor]:
        return sorted((x for x in self.factors(tensor) if x.role == role), key=lambda x: -x.stride)

    def groups(self, last: list[Factor]) -> Groups:
        """Returns the axes of an operand other than the keys and the values."""
        return [*([] if isinstance(axis, str) else [axis] for axis in self.order), last]

    def groups_of(self, source: Source) -> Groups:
        """Returns the axes of the keys or of the values."""
        groups = self.groups(self.depth if source is self.keys else self.width)
        positions, stack = self.key_axes
        groups[positions] = self.positions
        groups[stack] = [x for x in self.factors(source.tensor) if x in source.indices]
        return groups

    def is_in_place(self, source: Source) -> bool:
        """Returns whether a reshape alone gives the keys or the values the primitive's axes."""
        own, (*groups, last) = self.factors(source.tensor), self.groups_of(source)
        return own == [x for x in joined(groups) if x in own or x in self.positions] + last

    def arranged(
        self, array: Any, tensor: Labelled, groups: Groups, whole: Sequence[int] = ()
    ) -> Any:
        """Gives an array one axis for each group of factors.

        An axis whose factors the array lacks has size 1, unless `whole` names it.
        """
        own, wanted = self.factors(tensor), joined(groups)
        needed = joined(groups[axis] for axis in whole) + own
        kept = [group if set(group) & set(needed) else [] for group in groups]
        shape = tuple(math.prod(sizes(group)) for group in kept)
        if own == joined(kept):
            return array.reshape(shape)
        array = aligned(decoded(array).reshape(sizes(own)), own, wanted)
        repeated = [x.size if x in joined(kept) else 1 for x in wanted]
        return jnp.broadcast_to(array, repeated).reshape(shape)


def choose_layout(match: Match) -> Layout | None:
    """Returns the layout that reads the earliest sources of the keys and the values in place."""
    keys, values = list(sources_of(match.key, "keys")), list(sources_of(match.value, "values"))
    with_copy = None
    for pair in itertools.product(reversed(keys), reversed(values)):
        if (layout := _layout_for(match, *pair)) is None:
            continue
        copied = [source for source in pair if not layout.is_in_place(source)]
        if not copied:
            return layout
        if not any(source.indices for source in copied):
            with_copy = with_copy or layout
    # For few rows, a copy of the cache would take longer than the function as it was written.
    return with_copy if with_copy and with_copy.rows > FEW_ROWS else None


def _layout_for(match: Match, keys: Source, values: Source) -> Layout | None:
    query = before_all_rearranging(match.query)
    leading = [keys.tensor, values.tensor, query, match.result, match.key]  # in order of priority
    of_steps = [x for step in match.steps if step.operand for x in factors_of(step.operand)]
    split = refiner(joined(map(factors_of, [*leading, match.query, match.value])) + of_steps)
    if split is None:
        return None
    each = [split(factors_of(tensor)) for tensor in leading]
    positions = list(dict.fromkeys(x for x in joined(each) if x.role in match.positions))
    names: dict[Factor, Axis] = dict.fromkeys(positions, _POSITIONS)
    names |= dict.fromkeys([*keys.indices, *values.indices], _STACK)
    orders = ([names.get(x, x) for x in own if x.role not in (DEPTH, WIDTH)] for own in each)
    order: list[Axis] = functools.reduce(_merged, orders, [])
    return Layout(
        match, query, keys, values, split, order if _STACK in order else [_STACK, *order], positions
    )


def _merged(order: list[Axis], others: list[Axis]) -> list[Axis]:
    """Adds the axes that `order` lacks, each before the next of `others` that it has."""
    order, place = list(order), len(order)
    for axis in reversed(others):
        if axis in order:
            place = order.index(axis)
        else:
            order.insert(place, axis)
    return order
