"""Functions of two tensors that broadcast."""

import functools
from typing import Any

import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import (
    XNNPACK,
    Kind,
    by_target,
    no_arrays,
    on_targets,
    rounding_by,
    unless_broadcast,
)
from jaxquant._graph.kinds.activations import clamped_by_xnnpack
from jaxquant._graph.kinds.tensors import requantized
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops import _reference, _xnnpack
from jaxquant.ops._clamp import as_bounds
from jaxquant.ops._elementwise import combine
from jaxquant.ops._recipes import as_table, on_codes


def _basic(
    name: str, target: str, a: QArray, b: QArray, *, is_square: bool = False, **options: Any
) -> QArray:
    """`is_square` says that a file multiplies a tensor by itself, which XNNPACK notices."""
    if target != XNNPACK or a.qtype.bits > 8:
        return getattr(ops, name)(a, b, rounding="double", **options)

    def in_xnnpack(a: QArray, b: QArray, *, to: QParams, activation: Any = None) -> QArray:
        if is_square:
            square = as_table(_xnnpack.define_function, a, to=to, name="square")
            return ops.clip(square, *as_bounds(activation), rounding="double")
        return combine(f"xnnpack_{name}", a, b, to, "double", ["double"], as_bounds(activation))

    return clamped_by_xnnpack(in_xnnpack, a, b, **options)


def _extreme(
    name: str, target: str, a: QArray, b: QArray, *, to: QParams, of_codes: bool = False
) -> QArray:
    """Devices compare the codes, whatever their parameters. So they are requantized first."""
    pair = (QArray((x if of_codes else requantized(target, x, to=to)).values, to) for x in (a, b))
    return getattr(ops, name)(*pair, to=to)


def _divide(a: QArray, b: QArray, *, to: QParams, activation: Any) -> QArray:
    quotient = on_codes(_reference.define_divide, a, b, to=to)
    return ops.clip(quotient, *as_bounds(activation), rounding="double")


KINDS = [
    Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        input_widths=("same",),
        keeps_examples_apart=unless_broadcast,
    )
    for name, in_integers, in_float in [
        *(
            (n, by_target(functools.partial(_basic, n)), getattr(jnp, n))
            for n in ("add", "subtract", "multiply")
        ),
        *(
            (n, by_target(functools.partial(_extreme, n)), getattr(jnp, n))
            for n in ("maximum", "minimum")
        ),
        ("prelu", on_targets(rounding_by("double", ops.prelu)), None),
        ("divide", on_targets(_divide), None),
        (
            "squared_difference",
            on_targets(functools.partial(on_codes, _reference.define_squared_difference)),
            None,
        ),
    ]
]
