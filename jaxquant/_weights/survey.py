"""Traces a function to find out how it uses each of its weights."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._weights.call import FlatCall
from jaxquant._weights.views.survey import Uses, named_sharding


def survey(call: FlatCall) -> dict[int, Uses]:
    """Returns the uses of each float weight, by its index among the leaves."""
    uses = {}

    def trace(arrays: dict[int, Any]) -> None:
        for index, array in arrays.items():
            is_float = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)
            if index < len(call.names) and is_float and array.size > 0:
                uses[index] = Uses(array.shape, array.dtype, named_sharding(call.leaves[index]))
        call.with_leaves(arrays).run({index: own.view() for index, own in uses.items()})

    jax.eval_shape(trace, call.traced)
    return uses
