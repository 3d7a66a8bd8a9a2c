"""Writes straight into a stack of caches, where a function takes a layer out and puts it back.

Each tensor that is a part of the stack, or the whole of it, is followed as an alias of one array
that all writes change in turn. That is right only if no alias is read after a write that it has not
seen. Otherwise the function stays as it was.

A layer index that is out of range needs care. JAX clamps it to take the layer out, but
`.at[index].set` then puts nothing back. So the layer has a write that the stack lacks, and one
array cannot stand for both.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import (
    Program,
    calling,
    expression_key,
    keeps_elements,
    like,
    picked,
)
from jaxquant._rewriting.writes.loop_indices import is_in_range
from jaxquant._rewriting.writes.spellings import Write, as_starts, replaced_part, write_of
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops.formats.quantized_cache import QuantizedCache, decoded

_CLAMPED = {"allow_negative_indices": False}
Place = tuple[int | Var, ...]  # the indices on the first of the stack's axes that are longer than 1


class _Alias(NamedTuple):
    place: Place
    seen: frozenset[Equation]  # the writes that its value includes


class _Stale(Exception):
    """An alias is read after a write that its value does not include."""


def merge_writes_into(stack: Var, program: Program) -> None:
    """Makes the writes into the parts of `stack` go to the stack itself, if that is safe."""
    merger = _Merger(stack, program.counters)
    try:
        edits = {eqn: merger.visit(eqn) for eqn in program.eqns}
        tail: list[Equation] = []
        results = [merger.read(var, tail) for var in program.results]
    except _Stale:
        return
    if merger.has_put_back and merger.is_read_whole and not merger.dropped & merger.clamped:
        for eqn, inputs in merger.new_inputs.items():
            eqn.inputs = inputs
        program.eqns, program.results = program.eqns + tail, results
        program.replace(edits)


def _lengths(var: Var) -> list[int]:
    return [size for size in var.shape if size != 1]


def _key(place: Place) -> Any:
    return tuple(expression_key(i) if isinstance(i, Var) else i for i in place)


def _may_overlap(a: Place, b: Place) -> bool:
    return all(
        i == j or isinstance(i, Var) or isinstance(j, Var) for i, j in zip(a, b, strict=False)
    )


def _within(alias: _Alias, var: Var, indices: dict[int, int | Var] | None) -> Place | None:
    """Returns the place of a part of `var`, if the indices are those of its first long axes."""
    if indices is None or sorted(indices) != long_axes(var)[: len(indices)]:
        return None
    return (*alias.place, *(indices[axis] for axis in sorted(indices)))


class _Merger:
    """Visits equations in order, and redirects the reads and writes of aliases to the stack."""

    def __init__(self, stack: Var, counters: Mapping[Var, np.ndarray]) -> None:
        self._stack = self._current = stack
        self._counters = counters
        self._aliases = {stack: _Alias((), frozenset())}
        self._writes: dict[Equation, Place] = {}
        # If a layer index is out of range, these writes must be dropped, and these must happen
        # at the clamped index.
        self.dropped, self.clamped = set[Equation](), set[Equation]()
        self.new_inputs: dict[Equation, list[Var]] = {}
        self.has_put_back = self.is_read_whole = False

    def visit(self, eqn: Equation) -> list[Equation]:
        """Returns the equations that are to stand in the place of `eqn`."""
        if not any(var in self._aliases for var in eqn.inputs):
            return [eqn]
        if eqn.inputs[0] in self._aliases:
            found = [self._derived(eqn, var) for var in eqn.outputs]
            if found and all(found):
                self._aliases.update(zip(eqn.outputs, filter(None, found), strict=True))
                return []
        before: list[Equation] = []
        if eqn.inputs[0] in self._aliases and (write := write_of(eqn)):
            operands = [self.read(var, before) for var in write.operands]
            return [*before, self._write(eqn, write._replace(operands=operands))]
        self.new_inputs[eqn] = [self.read(var, before) for var in eqn.inputs]
        return [*before, eqn]

    def _fresh(self, var: Var) -> _Alias:
        """Returns a tensor's alias, or raises _Stale if a write since then may have changed it."""
        alias = self._aliases[var]
        unseen = (place for eqn, place in self._writes.items() if eqn not in alias.seen)
        if any(_may_overlap(place, alias.place) for place in unseen):
            raise _Stale
        return alias

    def _seen_inside(self, part: Var) -> set[Equation]:
        """Returns the writes that changed nothing but this part, which must be up to date."""
        key = _key(self._fresh(part).place)
        return {eqn for eqn, place in self._writes.items() if _key(place[: len(key)]) == key}

    def _are_in_range(self, indices: dict[int, int | Var], var: Var) -> bool:
        return all(is_in_range(i, var.shape[axis], self._counters) for axis, i in indices.items())

    def _derived(self, eqn: Equation, var: Var) -> _Alias | None:
        """Returns the alias that an equation makes of others without changing the stack."""
        source = eqn.inputs[0]
        alias = self._aliases[source]
        if keeps_elements(eqn):
            return alias if _lengths(var) == _lengths(source) else None
        if (place := _within(alias, source, picked(var))) is not None:
            return _Alias(place, alias.seen)
        if (replaced := replaced_part(eqn)) and replaced[0] in self._aliases:
            part, place = replaced[0], _within(alias, source, replaced[1])
            if place is not None and _key(place) == _key(self._aliases[part].place):
                self.has_put_back, inside = True, self._seen_inside(part)
                if not self._are_in_range(replaced[1], source):
                    drops = (write := write_of(eqn)) and not write.clips
                    (self.dropped if drops else self.clamped).update(inside)
                return _Alias(alias.place, alias.seen | inside)
        if eqn.name in ("concatenate", "stack") and alias.place:
            lead, axis = alias.place[:-1], eqn.params.get("dimension", eqn.params.get("axis"))
            places = [self._aliases.get(x) and _key(self._aliases[x].place) for x in eqn.inputs]
            is_whole = _lengths(var) == _lengths(self._stack)[len(lead) :]
            are_in_order = places == [(*_key(lead), i) for i in range(len(places))]
            if is_whole and are_in_order and long_axes(var)[0] == axis:
                self.has_put_back = True
                return _Alias(lead, frozenset().union(*(self._fresh(x).seen for x in eqn.inputs)))
        return None

    def _write(self, eqn: Equation, write: Write) -> Equation:
        """Returns an equation that applies a part's write to the whole stack."""
        part = eqn.inputs[0]
        place, seen = self._fresh(part)
        self._writes[eqn], self._aliases[eqn.output] = place, _Alias(place, seen | {eqn})
        traced, count = [i for i in place if isinstance(i, Var)], len(write.operands)
        shape, axes = self._stack.shape, long_axes(self._stack)
        of_part = dict(zip(axes[len(place) :], long_axes(part), strict=True))

        def windows(*operands: Any) -> tuple[Any, jax.Array]:
            updates, starts = write.windows(*operands[:count])
            moved = starts.clip(0, np.subtract([part.shape], updates.shape[1:], dtype=np.int32))
            is_kept = (moved == starts).all(1) | write.clips
            columns = {axis: moved[:, own] for axis, own in of_part.items()}
            given = dict(zip(traced, operands[count:], strict=True))
            for axis, entry in zip(axes, place, strict=False):
                index = as_starts(given[entry] if isinstance(entry, Var) else entry).reshape(())
                columns[axis] = index if eqn in self.dropped else index.clip(0, shape[axis] - 1)
            sizes = (
                updates.shape[1 + of_part[i]] if i in of_part else 1 for i in range(len(shape))
            )
            each = [jnp.where(is_kept, columns.get(i, np.int32(0)), -1) for i in range(len(shape))]
            return updates.reshape((len(starts), *sizes)), jnp.stack(each, -1)

        before, self._current = self._current, like(self._stack)
        return Write([*write.operands, *traced], windows, False).equation(before, self._current)

    def read(self, var: Var, eqns: list[Equation]) -> Var:
        """Returns a tensor with the value of `var`, and adds the equations that compute it."""
        if var not in self._aliases:
            return var
        (place, seen), found = self._fresh(var), self._current
        self.is_read_whole = bool(self._writes) and not place
        if place:
            self.clamped |= seen
            starts = dict(zip(long_axes(found), place, strict=False))
            shape = [1 if axis in starts else size for axis, size in enumerate(found.shape)]
            indices = [_as_var(starts.get(axis, 0)) for axis in range(len(shape))]
            eqns.append(
                calling("dynamic_slice", _slicer(shape), [found, *indices], like(found, shape))
            )
            found = eqns[-1].output
        eqns.append(
            calling("reshape", lambda x: x.reshape(var.shape), [found], like(var), dimensions=None)
        )
        return eqns[-1].output


def _as_var(index: int | Var) -> Var:
    return (
        index if isinstance(index, Var) else Var((), np.dtype(np.int32), np.array(index, np.int32))
    )


def _slicer(shape: list[int]) -> Any:
    def take(array: Any, *indices: Any) -> Any:
        starts = [as_starts(index).reshape(()) for index in indices]
        if isinstance(array, QuantizedCache) and shape[-1] == array.width:
            sizes = (*shape[:-1], array.blocks.shape[-1])
            return array._replace(
                blocks=jax.lax.dynamic_slice(array.blocks, starts, sizes, **_CLAMPED)
            )
        return jax.lax.dynamic_slice(decoded(array), starts, shape, **_CLAMPED)

    return take
