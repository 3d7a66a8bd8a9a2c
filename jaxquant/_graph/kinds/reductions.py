"""Means, sums and maxima over axes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, ignoring_to, no_arrays, rounding_by


def _reduction(name: str, operator: Callable[..., Any], result_params: Any) -> Kind:
    return Kind(
        name=name,
        in_integers={REFERENCE: operator},
        in_float=getattr(jnp, name),
        integer_arrays=no_arrays,
        result_params=result_params,
        has_weights=False,
        keeps_examples_apart=lambda use: 0 not in use.options["axis"],
    )


KINDS = [
    _reduction("mean", rounding_by("double", ops.mean), "own"),
    _reduction("sum", rounding_by("double", ops.sum), "own"),
    _reduction("max", ignoring_to(ops.max), "kept"),
]
