"""Layer and RMS normalization along the last axis, and normalization of groups of channels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._graph.kind import Kind, on_any_target
from jaxquant._types.qarray import QArray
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


def _by_group(x: jax.Array, groups: int) -> jax.Array:
    """Rearranges (batch, ..., channels) to one row for each group of channels of each example."""
    split = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return split.swapaxes(1, 2).reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)


def _in_groups(
    normalization: Any, x: Any, *, groups: int, gain: Any, offset: Any, **options: Any
) -> jax.Array:
    """Runs a normalization of rows on each group of channels, with a gain and offset by channel."""
    gain, offset = (
        _by_group(jnp.broadcast_to(vector, (1, *x.shape[1:])), groups) for vector in (gain, offset)
    )
    is_quantized = isinstance(x, QArray)
    rows = QArray(_by_group(x.values, groups), x.params) if is_quantized else _by_group(x, groups)
    y = normalization(rows, gain=gain, offset=offset, centres=True, **options)
    sizes = x.shape[0], groups, math.prod(x.shape[1:-1]), x.shape[-1] // groups
    return (y.values if is_quantized else y).reshape(sizes).swapaxes(1, 2).reshape(x.shape)


def _normalization(name: str, in_integers: Any, in_float: Any) -> Kind:
    return Kind(
        name=name,
        in_integers=on_any_target(in_integers),
        in_float=in_float,
        integer_arrays=lambda constants, *_: constants,
        input_widths=("any",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    )


_FORMS = normalize, _in_float
KINDS = [
    _normalization("layer_norm", *(functools.partial(form, centres=True) for form in _FORMS)),
    _normalization("rms_norm", *(functools.partial(form, centres=False) for form in _FORMS)),
    _normalization("group_norm", *(functools.partial(_in_groups, form) for form in _FORMS)),
]
