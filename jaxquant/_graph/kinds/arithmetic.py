"""Functions of two tensors that broadcast."""

import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, no_arrays, rounding_by, unless_broadcast

KINDS = [
    Kind(
        name=name,
        in_integers={REFERENCE: rounding_by("double", operator)},
        in_float=in_float,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=unless_broadcast,
    )
    for name, operator, in_float in [
        ("add", ops.add, jnp.add),
        ("subtract", ops.subtract, jnp.subtract),
        ("multiply", ops.multiply, jnp.multiply),
        ("prelu", ops.prelu, None),
    ]
]
