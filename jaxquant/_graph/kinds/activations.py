"""Functions of each element: those that devices know by name, and a table for any other."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, Quantization, always, no_arrays, rounding_by
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant.ops._table import look_up

# The clamps that devices fuse into a layer, as its option `activation`.
RELU, RELU6, UNIT_CLAMP = FUSED_BOUNDS = (0.0, np.inf), (0.0, 6.0), (-1.0, 1.0)


def clamp(x: jax.Array, bounds: tuple[float, float] | None) -> jax.Array:
    """With no gradient at a bound, as `jax.nn.relu` has it."""
    if bounds is None:
        return x
    low, high = bounds
    return jnp.where(x <= low, low, x if high == np.inf else jnp.where(x >= high, high, x))


def _tabulate(constants: Any, options: Any, params: Quantization) -> dict[str, Any]:
    qtype = params.inputs[0].qtype
    codes = np.arange(256, dtype=np.uint8).view(qtype.dtype).clip(qtype.qmin, qtype.qmax)
    reals = [QArray(codes, params.inputs[0]).dequantize()]
    results = options["function"](constants["constants"], reals, reproducibly=True)
    return {"table": quantize(results, params.result).values}


def _named(name: str, mode: str, in_float: Callable[..., Any], result_params: Any) -> Kind:
    return Kind(
        name=name,
        in_integers={REFERENCE: rounding_by(mode, getattr(ops, name))},
        in_float=in_float,
        integer_arrays=no_arrays,
        result_params=result_params,
        has_weights=False,
        keeps_examples_apart=always,
    )


KINDS = [
    _named("clip", "double", lambda x, min, max: clamp(x, (min, max)), "own"),
    _named("leaky_relu", "double", jax.nn.leaky_relu, "own"),
    _named("hard_swish", "double", jax.nn.hard_swish, "own"),
    _named("gelu", "half_away", jax.nn.gelu, "own"),
    _named("sigmoid", "half_away", jax.nn.sigmoid, (0, 1)),
    _named("tanh", "half_away", jnp.tanh, (-1, 1)),
    Kind(
        name="table",
        in_integers={REFERENCE: lambda x, *, table, to: look_up(x.values, table)},
        in_float=lambda x, *, function, constants: function(constants, [x]),
        integer_arrays=_tabulate,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=always,
    ),
]
