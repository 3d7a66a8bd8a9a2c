"""Softmax along the last axis."""

import jax

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, ignoring_to, no_arrays, rounding_by

KINDS = [
    Kind(
        name="softmax",
        in_integers={REFERENCE: ignoring_to(rounding_by("double", ops.softmax))},
        in_float=lambda x, beta: jax.nn.softmax(beta * x),
        integer_arrays=no_arrays,
        result_params=(0, 1),
        has_weights=False,
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    )
]
