"""Relates the factors of a view's axes to how packed weights are stored and sharded."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxquant._runtime.sharding import axis_names
from jaxquant._tracing.factors import Axes, Factor, aligned, as_axes, sizes
from jaxquant._types.qparams import Shape
from jaxquant.ops.formats.packed import ROLES


def split_by_spec(axes: Axes, spec: Any, mesh: Any) -> tuple[dict[Factor, Any], Axes | None]:
    """Returns the mesh axis of each factor that `spec` shards, and the axes of one shard.

    The shard's axes are None if some mesh axis does not split off exactly one factor.
    """
    names, local = {}, []
    for factors, entry in itertools.zip_longest(axes, spec):
        for name in (name for name in axis_names(entry) if mesh.shape[name] > 1):
            count = mesh.shape[name]
            split = as_axes(factors, (count, math.prod(sizes(factors)) // count))
            if split is None or len(split[0]) != 1:
                return {}, None
            names[split[0][0]], factors = name, split[1]
        local.append(factors)
    return names, tuple(local)


def in_stored_order(factors: Iterable[Factor]) -> list[Factor]:
    """Returns the factors in memory order, from the outermost to the innermost."""
    return sorted(factors, key=lambda factor: (ROLES.index(factor.role), -factor.stride))


def arranged(array: Any, factors: Sequence[Factor], lead: Shape = ()) -> Any:
    """Gives an array in memory order one axis for each factor, after leading axes of `lead`."""
    stored, axes = in_stored_order(factors), range(len(lead))
    return aligned(array.reshape((*lead, *sizes(stored))), [*axes, *stored], [*axes, *factors])
