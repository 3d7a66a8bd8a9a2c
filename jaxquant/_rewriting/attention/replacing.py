"""Replaces attention with its primitive, whose axes it orders as the keys have them in memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.attention.matching import DEPTH, WIDTH, Match, match_attention
from jaxquant._rewriting.attention.sources import Source, sources_of
from jaxquant._rewriting.attention.steps import folded
from jaxquant._rewriting.operands import (
    Labelled,
    before_all_moving,
    evaluated,
    factors_of,
    leaves_of,
    refiner,
)
from jaxquant._rewriting.program import Program, calling
from jaxquant._tracing.factors import Factor, aligned, joined, sizes
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops._attention.primitive import FEW_ROWS, FILL, attend
from jaxquant.ops.formats.quantized_cache import decoded

ATTENTION = "attention"
_POSITIONS, _STACK = "positions", "stack"  # These two axes of the primitive have several factors.
Axis = Factor | str


def replace_attention(program: Program) -> None:
    edits = {}
    for match in filter(None, map(match_attention, program.eqns)):
        if (call := _arranged(match)) and (last := match.result.var.source):
            edits[last] = [calling(ATTENTION, call.compute, call.inputs, match.result.var)]
    program.replace(edits)


def keys_and_values(eqn: Equation) -> list[Var]:
    """Returns the tensors from which an equation of attention reads its keys and its values."""
    return eqn.inputs[1:3] if eqn.name == ATTENTION else []


@dataclasses.dataclass(frozen=True)
class _Call:
    match: Match
    query: Labelled
    sources: tuple[Source, Source]  # of the keys and of the values
    split: Callable[[Sequence[Factor]], list[Factor]]  # into the factors that all tensors share
    order: list[Axis]  # the primitive's axes, but for its last one
    positions: list[Factor]

    @property
    def inputs(self) -> list[Var]:
        operands = (x for step in self.match.steps if step.operand for x in leaves_of(step.operand))
        indices = (i for x in self.sources for i in x.indices.values() if isinstance(i, Var))
        tensors = self.query, *(source.tensor for source in self.sources), *operands
        return [*(tensor.var for tensor in tensors), *indices]

    def _factors(self, tensor: Labelled) -> list[Factor]:
        return self.split(joined(tensor.axes))

    def groups(self, last: list[Factor], source: Source | None = None) -> list[list[Factor]]:
        """Returns the factors of each axis of an operand. Only keys and values have a `source`."""
        stack = [x for x in self._factors(source.tensor) if x in source.indices] if source else []
        special = {_POSITIONS: self.positions if source else [], _STACK: stack}
        return [*(special[x] if isinstance(x, str) else [x] for x in self.order), last]

    def of_role(self, role: str, tensor: Labelled) -> list[Factor]:
        return sorted((x for x in self._factors(tensor) if x.role == role), key=lambda x: -x.stride)

    def groups_of(self, index: int) -> list[list[Factor]]:
        """Returns the `groups` of the keys or of the values."""
        role, given = (DEPTH, self.match.key) if index == 0 else (WIDTH, self.match.value)
        return self.groups(self.of_role(role, given), self.sources[index])

    def is_in_place(self, index: int) -> bool:
        """Returns whether the keys, or the values, need no copy."""
        own, (*groups, last) = self._factors(self.sources[index].tensor), self.groups_of(index)
        return own == [x for x in joined(groups) if x in own or x in self.positions] + last

    def _laid_out(self, array: Any, tensor: Labelled, groups: list[list[Factor]]) -> Any:
        own, wanted = self._factors(tensor), joined(groups)
        is_held = [any(x in own for x in group) for group in groups]
        whole = [
            x.size if held else 1 for xs, held in zip(groups, is_held, strict=True) for x in xs
        ]
        shape = [
            math.prod(sizes(xs)) if held else 1 for xs, held in zip(groups, is_held, strict=True)
        ]
        if own == [x for x in wanted if x in own] and math.prod(shape) == math.prod(sizes(own)):
            return array.reshape(tuple(shape))
        array = aligned(decoded(array).reshape(sizes(own)), own, wanted)
        return jnp.broadcast_to(array, whole).reshape(shape)

    def compute(self, *arrays: Any) -> Any:
        match, values = self.match, dict(zip(self.inputs, arrays, strict=True))

        def of_scores(tensor: Labelled) -> Any:
            array = jnp.asarray(decoded(values[tensor.var]))
            return self._laid_out(array, tensor, self.groups(self.positions))

        def choice(source: Source) -> Any:
            found: Any = 0
            for factor in (x for x in joined(source.tensor.axes) if x in source.indices):
                index: Any = source.indices[factor]
                if isinstance(index, Var):
                    index = jnp.clip(values[index].astype(np.int32), 0, factor.size - 1)
                found = found * factor.size + index
            return found

        def read(index: int) -> Any:
            tensor = self.sources[index].tensor
            groups, array = (
                self.groups_of(index),
                self._laid_out(values[tensor.var], tensor, self.groups_of(index)),
            )
            needed = {self.order.index(_POSITIONS): self.positions, len(self.order): groups[-1]}
            shape = tuple(
                math.prod(sizes(needed[i])) if i in needed else n for i, n in enumerate(array.shape)
            )
            return array if array.shape == shape else jnp.broadcast_to(decoded(array), shape)

        depth, width = self.of_role(DEPTH, match.key), self.of_role(WIDTH, match.value)
        query = self._laid_out(decoded(values[self.query.var]), self.query, self.groups(depth))
        query = jnp.broadcast_to(query, (*query.shape[:-1], math.prod(sizes(depth))))
        evaluate = functools.partial(evaluated, lay_out=of_scores)
        scoring = folded(match.steps, evaluate)
        (result,) = attend(
            query,
            read(0),
            read(1),
            scoring._replace(fill=max(scoring.fill, FILL)) if match.zeroes_hidden else scoring,
            key_axes=(self.order.index(_POSITIONS), self.order.index(_STACK)),
            choices=(choice(self.sources[0]), choice(self.sources[1])),
            dtype=match.result.var.dtype,
            precision="highest" if match.is_precise else None,
        )
        if match.zeroes_hidden:
            visible = folded(match.steps[-1:], evaluate).mask
            result = jnp.where(visible.any(-1, keepdims=True), result, 0)
        labels = joined(self.groups(width))
        whole = [math.prod(sizes(group)) for group in self.groups(width)]
        result = jnp.broadcast_to(result, whole).reshape(sizes(labels))
        return aligned(result, labels, self._factors(match.result)).reshape(match.result.var.shape)


def _arranged(match: Match) -> _Call | None:
    """Returns the call that reads the keys and the values from their earliest sources in place."""
    query = before_all_moving(match.query)
    keys, values = list(sources_of(match.key, "keys")), list(sources_of(match.value, "values"))
    fallback = None
    for pair in itertools.product(reversed(keys), reversed(values)):
        if (call := _with_sources(match, query, pair)) is None:
            continue
        in_place = [call.is_in_place(index) for index in (0, 1)]
        if all(in_place):
            return call
        if not any(x.indices and not fits for x, fits in zip(pair, in_place, strict=True)):
            fallback = fallback or call
    # For few rows, a copy of the cache would take longer than the function as it was written.
    shared = fallback._factors(match.key) + fallback._factors(match.value) if fallback else []
    rows = [x for x in fallback._factors(match.query) if x not in shared] if fallback else []
    return fallback if math.prod(sizes(rows)) > FEW_ROWS else None


def _with_sources(match: Match, query: Labelled, sources: tuple[Source, Source]) -> _Call | None:
    tensors = [
        query,
        *(x.tensor for x in sources),
        match.query,
        match.key,
        match.value,
        match.result,
    ]
    operands = [x for step in match.steps if step.operand for x in factors_of(step.operand)]
    split = refiner([*joined(joined(x.axes) for x in tensors), *operands])
    if split is None:
        return None
    own, key, value, _, whole_key, _, result = (split(joined(x.axes)) for x in tensors)
    stacks = {**sources[0].indices, **sources[1].indices}
    if any(split([factor]) != [factor] for factor in stacks):
        return None
    positions = [x for x in key if x.role in match.positions]
    positions += [x for x in whole_key if x.role in match.positions and x not in positions]

    def axes_of(factors: list[Factor]) -> list[Axis]:
        kept = (x for x in factors if x.role not in (DEPTH, WIDTH))
        return list(
            dict.fromkeys(
                _STACK if x in stacks else _POSITIONS if x in positions else x for x in kept
            )
        )

    order = functools.reduce(_merged, map(axes_of, (key, value, own, result, positions)))
    return _Call(
        match,
        query,
        sources,
        split,
        _merged([_STACK], order) if _STACK not in order else order,
        positions,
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
