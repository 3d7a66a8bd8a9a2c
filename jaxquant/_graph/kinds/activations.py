"""Functions of each element: those that devices know by name, and a table for any other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import (
    MICRO,
    XNNPACK,
    Kind,
    Quantization,
    always,
    by_target,
    no_arrays,
    on_targets,
)
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops import _micro, _reference, _xnnpack
from jaxquant.ops._activations import spanning
from jaxquant.ops._recipes import as_table
from jaxquant.ops._table import look_up, through_table
from jaxquant.ops._wide_activations import define_wide_gate

# The clamps that devices fuse into a layer, as its option `activation`.
RELU, RELU6, UNIT_CLAMP = FUSED_BOUNDS = (0.0, np.inf), (0.0, 6.0), (-1.0, 1.0)


def clamp(x: jax.Array, bounds: tuple[float, float] | None) -> jax.Array:
    """With no gradient at a bound, as `jax.nn.relu` has it."""
    if bounds is None:
        return x
    low, high = bounds
    return jnp.where(x <= low, low, x if high == np.inf else jnp.where(x >= high, high, x))


def clamped_by_xnnpack(
    operator: Callable[..., Any], *xs: Any, activation: Any = None, **options: Any
) -> Any:
    """XNNPACK rounds the bounds of a fused activation in its own way, which matters at ties."""
    if activation in (None, RELU) or not isinstance(options["to"], QParams):
        return operator(*xs, activation=activation, **options)
    unclamped = operator(*xs, **options)
    return as_table(_xnnpack.define_clamp, unclamped, to=options["to"], bounds=activation)


def _tabulate(constants: Any, options: Any, params: Quantization) -> dict[str, Any]:
    qtype = params.inputs[0].qtype
    bits = 8 * qtype.dtype.itemsize
    codes = np.arange(2**bits, dtype=f"uint{bits}").view(qtype.dtype).clip(qtype.qmin, qtype.qmax)
    reals = [QArray(codes, params.inputs[0]).dequantize()]
    results = options["function"](constants["constants"], reals, reproducibly=True)
    return {"table": quantize(results, params.result).values}


def _tabled(operator: Any, mode: str, x: QArray, *, to: QParams, **options: Any) -> QArray:
    """A prepared plan takes a table of 16-bit codes, which the operator may do without."""
    run = functools.partial(operator, rounding=mode, **options)
    return run(x, to=to) if x.qtype.bits <= 8 else through_table(lambda q, to: run(q, to=to), x, to)


def _gate(name: str, target: str, x: QArray, *, to: QParams) -> QArray:
    if x.qtype.bits > 8:
        return as_table(define_wide_gate, x, to=to, is_tanh=name == "tanh")
    if target == XNNPACK:
        return as_table(_xnnpack.define_function, x, to=to, name=name)
    if target == MICRO:
        return as_table(_micro.define_gate, x, to=to, is_tanh=name == "tanh")
    return getattr(ops, name)(x, to=to, rounding="half_away")


def _leaky_relu(target: str, x: QArray, *, to: QParams, negative_slope: float) -> QArray:
    if target == XNNPACK and x.qtype.bits <= 8:
        return as_table(_xnnpack.define_leaky_relu, x, to=to, slope=negative_slope)
    return _tabled(ops.leaky_relu, "double", x, to=to, negative_slope=negative_slope)


def _hard_swish(x: QArray, *, to: QParams) -> QArray:
    return _tabled(ops.hard_swish, "double" if x.qtype.bits <= 8 else "half_away", x, to=to)


def _silu(target: str, x: QArray, *, to: QParams) -> QArray:
    """As two operators that an NPU has. Conversion makes this kind for Micro alone."""

    def compute(x: QArray, to: QParams) -> QArray:
        gate = _gate("sigmoid", target, x, to=spanning(x.qtype, 0, 1))
        return ops.multiply(x, gate, to=to, rounding="double")

    return through_table(compute, x, to)


def _pointwise(
    name: str, in_integers: Any, in_float: Any, result_params: Any = "own", arrays: Any = no_arrays
) -> Kind:
    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float,
        integer_arrays=arrays,
        result_params=result_params,
        has_weights=False,
        input_widths=("same",),
        keeps_examples_apart=always,
    )


KINDS = [
    _pointwise(
        "clip",
        on_targets(functools.partial(_tabled, ops.clip, "double")),
        lambda x, min, max: clamp(x, (min, max)),
    ),
    _pointwise("leaky_relu", by_target(_leaky_relu), jax.nn.leaky_relu),
    _pointwise("hard_swish", on_targets(_hard_swish), jax.nn.hard_swish),
    _pointwise("gelu", on_targets(functools.partial(_tabled, ops.gelu, "half_away")), jax.nn.gelu),
    _pointwise("sigmoid", by_target(functools.partial(_gate, "sigmoid")), jax.nn.sigmoid, (0, 1)),
    _pointwise("tanh", by_target(functools.partial(_gate, "tanh")), jnp.tanh, (-1, 1)),
    _pointwise("silu", by_target(_silu), jax.nn.silu),
    _pointwise("rsqrt", on_targets(functools.partial(as_table, _reference.define_rsqrt)), None),
    _pointwise(
        "table",
        on_targets(lambda x, *, table, to: look_up(x.values, table)),
        lambda x, *, function, constants: function(constants, [x]),
        arrays=_tabulate,
    ),
]
