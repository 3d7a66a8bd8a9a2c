"""Layer and RMS normalization along the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._graph.kind import Kind, on_any_target
from jaxquant.ops._rows.by_floats import normalize
from jaxquant.ops._shared.operands import to_rank


def _in_float(
    x: jax.Array,
    *,
    gain: Any,
    offset: Any,
    centres: bool,
    inner_epsilon: float,
    outer_epsilon: float,
) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True) if centres else x
    variance = jnp.square(centred).mean(-1, keepdims=True) + inner_epsilon
    # A row of zeros gives zeros, as it does in integers, and a finite gradient.
    root = jnp.sqrt(jnp.where(variance == 0, 1, variance)) + outer_epsilon
    return centred / root * to_rank(gain, x.ndim) + to_rank(offset, x.ndim)


KINDS = [
    Kind(
        name=name,
        in_integers=on_any_target(functools.partial(normalize, centres=name == "layer_norm")),
        in_float=functools.partial(_in_float, centres=name == "layer_norm"),
        integer_arrays=lambda constants, *_: constants,
        input_widths=("any",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    )
    for name in ("layer_norm", "rms_norm")
]
