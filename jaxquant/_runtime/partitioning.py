"""Runs a kernel on each shard of an automatic mesh, where XLA would gather its operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxquant._runtime.sharding import axis_names


def is_on_automatic_mesh(operands: Sequence[jax.Array]) -> bool:
    meshes = (jax.typeof(operand).sharding.mesh for operand in operands)
    return any(mesh.size > 1 and set(mesh.axis_types) == {AxisType.Auto} for mesh in meshes)


@functools.cache
def request_for_devices() -> Any:
    """Returns a jaxpr that a primitive must hold as a parameter if it lowers to `on_each_shard`.

    JAX names the devices to a lowering only if the program's jaxprs hold a custom partitioning.
    """
    return jax.make_jaxpr(lambda x: on_each_shard(lambda x: [x], 0, x))(np.float32(0)).jaxpr


def on_each_shard(
    function: Callable[..., list[jax.Array]], whole_axes: int, *operands: jax.Array
) -> list[jax.Array]:
    """Applies `function` to the shards of operands whose leading axes broadcast.

    The last `whole_axes` of each array are not split. Where the operands disagree about the
    others, the later operand wins, so that weights stay where they are.
    """
    rank = operands[0].ndim - whole_axes

    def partition(mesh: Any, given: Any, results: Any) -> Any:
        """Chooses the mesh axes of each leading axis, and shards every array accordingly."""
        entries: list[Any] = [None] * rank
        for operand in reversed(given):
            for axis, entry in enumerate(operand.sharding.spec[:rank]):
                names = axis_names(entry)
                is_free = entries[axis] is None and set(names).isdisjoint(axis_names(entries))
                count = np.prod([mesh.shape[name] for name in names])
                if is_free and operand.shape[axis] % count == 0:
                    entries[axis] = entry

        def sharding_of(array: Any) -> NamedSharding:
            own = (x if size != 1 else None for x, size in zip(entries, array.shape, strict=False))
            return NamedSharding(mesh, PartitionSpec(*own))

        return mesh, function, jax.tree.map(sharding_of, results), jax.tree.map(sharding_of, given)

    def rule(mesh: Any, given: Sequence[Any], results: Sequence[Any]) -> Any:
        """Returns an einsum-like rule, in which the arrays share only their leading axes."""
        marks = [
            [f"b{i}" if i < rank and n != 1 else f"w{index}_{i}" for i, n in enumerate(x.shape)]
            for index, x in enumerate([*given, *results])
        ]
        sides = (", ".join(map(" ".join, xs)) for xs in (marks[: len(given)], marks[len(given) :]))
        return " -> ".join(sides)

    partitioned = custom_partitioning(lambda *given: function(*given))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*operands)
