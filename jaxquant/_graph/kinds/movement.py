"""Layers that move or repeat elements."""

from typing import Any

import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, always, ignoring_to, no_arrays, rounding_by
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams


def _pad(x: QArray, *, widths: Any, code: int | None = None) -> QArray:
    if code is not None:
        x = QArray(x.values, QParams(1, code, x.qtype.dtype))
    return ops.pad(x, widths)


def _slice(x: Any, *, bounds: Any, shape: Any) -> Any:
    reshape: Any = ops.reshape if isinstance(x, QArray) else jnp.reshape
    return reshape(x[tuple(slice(*triple) for triple in bounds)], shape)


def _moving(name: str, operator: Any, in_float: Any, keeps_examples_apart: Any) -> Kind:
    return Kind(
        name=name,
        in_integers={REFERENCE: ignoring_to(operator)},
        in_float=in_float,
        integer_arrays=no_arrays,
        result_params="kept",
        has_weights=False,
        keeps_examples_apart=keeps_examples_apart,
    )


KINDS = [
    _moving("reshape", ops.reshape, jnp.reshape, always),
    _moving("transpose", ops.transpose, jnp.transpose, lambda use: use.options["axes"][0] == 0),
    _moving("slice", _slice, _slice, lambda use: use.options["bounds"][0] == (None, None, 1)),
    _moving(
        "pad",
        _pad,
        lambda x, widths: jnp.pad(x, widths),
        lambda use: use.options["widths"][0] == (0, 0),
    ),
    _moving("resize", rounding_by("double", ops.resize), None, always),
    Kind(
        name="concatenate",
        in_integers={
            REFERENCE: lambda *xs, **options: ops.concatenate(xs, rounding="double", **options)
        },
        in_float=lambda *xs, axis: jnp.concatenate(xs, axis),
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=lambda use: use.options["axis"] != 0 and all(use.inputs_vary),
    ),
]
