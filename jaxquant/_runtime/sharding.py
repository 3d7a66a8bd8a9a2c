"""Runs a primitive on operands whose types say how they are sharded."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

WHOLE = "#"


def explicit_mesh(avals: Iterable[Any]) -> Any:
    """Returns the first mesh of these abstract values that has an explicit axis, or None."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


class Partition:
    """How a primitive's results follow its operands over an explicit mesh.

    Args:
        operands: Their abstract values, of one rank.
        results: Their abstract values, whose shardings are ignored.
        roles: As `Operation` takes them.
    """

    def __init__(self, operands: Sequence[Any], results: Sequence[Any], roles: str) -> None:
        self._mesh, rank = explicit_mesh(operands), operands[0].ndim
        *marks, of_result = (text.rjust(rank, ".") for text in roles.replace("->", ",").split(","))
        marks += marks[-1:] * (len(operands) - len(marks))

        self._entries: list[Any] = [None] * rank  # the mesh axes of each axis of the results
        self._sizes: list[Any] = [1] * rank  # each axis's size in the operand that shards it
        self._shards_are_independent = AxisType.Auto not in self._mesh.axis_types
        for operand, own in zip(operands, marks, strict=True):
            for axis, entry in enumerate(operand.sharding.spec):
                if entry is None:
                    continue
                is_reduced = any(result.shape[axis] != operand.shape[axis] for result in results)
                if is_reduced or WHOLE in (own[axis], of_result[axis]):
                    self._shards_are_independent = False
                is_free = self._entries[axis] is None and not _names(entry) & _names(self._entries)
                if is_free and (own[axis] != WHOLE or of_result[axis] == WHOLE):
                    self._entries[axis], self._sizes[axis] = entry, operand.shape[axis]
        self._operands = list(map(self._sharding, operands, marks))
        self.results = [self._sharding(result, "." * rank) for result in results]

    def _sharding(self, aval: Any, marks: str) -> NamedSharding:
        def fits(axis: int, size: Any) -> bool:
            shards = math.prod(self._mesh.shape[name] for name in _names(self._entries[axis]))
            is_shared = size == 1 != self._sizes[axis]
            return marks[axis] != WHOLE and size % shards == 0 and not is_shared

        entries = (self._entries[i] if fits(i, n) else None for i, n in enumerate(aval.shape))
        return NamedSharding(self._mesh, PartitionSpec(*entries))

    def run(self, bind: Callable[..., list[jax.Array]], *operands: jax.Array) -> list[jax.Array]:
        """Runs `bind` on each shard if those are independent, or else lets XLA partition it."""
        out_specs = [sharding.spec for sharding in self.results]
        with jax.sharding.use_abstract_mesh(self._mesh):
            if not self._shards_are_independent:
                return jax.sharding.auto_axes(bind, out_sharding=out_specs)(*operands)
            return jax.shard_map(
                bind,
                in_specs=tuple(sharding.spec for sharding in self._operands),
                out_specs=out_specs,
                axis_names=set(self._mesh.explicit_axes),
            )(*map(jax.reshard, operands, self._operands))


def unsharded(aval: Any) -> Any:
    return aval.update(sharding=aval.sharding.update(spec=PartitionSpec(*[None] * aval.ndim)))


def with_rows_like(array: jax.Array, other: jax.Array) -> jax.Array:
    """On an explicit mesh, shards axis 0 as `other` has it."""
    if (mesh := explicit_mesh([aval := jax.typeof(other)])) is None:
        return array
    return jax.reshard(array, NamedSharding(mesh, PartitionSpec(aval.sharding.spec[0])))


def left_to_xla(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`. On an explicit mesh, XLA partitions it and the results are replicated.

    This is for sorts and scatters with small results, which have no rule for explicit meshes.
    """
    return on_automatic_mesh(function, PartitionSpec(), *arguments)


def on_automatic_mesh(function: Callable[..., Any], specs: Any, *arguments: Any) -> Any:
    """On an explicit mesh, lets XLA partition `function`, and gives its results these specs."""
    if (mesh := explicit_mesh(map(jax.typeof, jax.tree.leaves(arguments)))) is None:
        return function(*arguments)

    @jax.jit
    def partitioned(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=specs)(*arguments)

    return partitioned(*arguments)


def mesh_of(avals: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Enters the mesh of an equation's results, which `auto_axes` may have changed around it."""
    current = jax.sharding.get_abstract_mesh()
    mesh = avals[0].sharding.mesh if avals and hasattr(avals[0], "sharding") else current
    is_same = current.empty or mesh.empty or mesh == current
    return contextlib.nullcontext() if is_same else jax.sharding.use_abstract_mesh(mesh)


def with_type(array: jax.Array, aval: Any) -> jax.Array:
    """Shards an array as `aval` says, and in a `shard_map` lets it vary over the same axes."""
    # Outside `jit` and `set_mesh`, the mesh of a type has no devices to put an array on.
    has_devices = isinstance(array, jax.core.Tracer) or not jax.sharding.get_abstract_mesh().empty
    if has_devices and explicit_mesh([aval]) is not None:
        array = jax.reshard(array, aval.sharding)
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def axis_names(entry: Any) -> tuple[Any, ...]:
    """Returns the mesh axes of one entry of a PartitionSpec, from the outermost on."""
    return tuple(jax.tree.leaves(entry))


def _names(entries: Any) -> set[Any]:
    return set(axis_names(entries))


def vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks every operand as varying over the axes that any of them does."""
    axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*axes)
    return [
        operand if own == union else jax.lax.pcast(operand, tuple(union - own), to="varying")
        for operand, own in zip(operands, axes, strict=True)
    ]
