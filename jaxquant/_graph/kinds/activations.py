"""Elementwise functions: those that runtimes have operators for, and a table for any other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import Kind, Quantization, always, on_any_target
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._elementwise.activations import spanning
from jaxquant.ops._elementwise.file_operators import define_rsqrt, define_wide_rsqrt
from jaxquant.ops._elementwise.wide_activations import define_wide_gate
from jaxquant.ops._shared.formulas import as_table
from jaxquant.ops._shared.tables import look_up, through_table

# The clamps that runtimes fuse into a layer, as its option `activation`.
RELU, RELU6, UNIT_CLAMP = FUSED_BOUNDS = (0.0, np.inf), (0.0, 6.0), (-1.0, 1.0)


def clamp(x: jax.Array, bounds: tuple[float, float] | None) -> jax.Array:
    """Clamps `x` to the bounds, if any. As in `jax.nn.relu`, the gradient at a bound is zero."""
    if bounds is None:
        return x
    low, high = bounds
    return jnp.where(x <= low, low, x if high == np.inf else jnp.where(x >= high, high, x))


def _tabulate(constants: Any, options: Any, params: Quantization) -> dict[str, Any]:
    """Evaluates the layer's function on every input code, and returns the table of results."""
    qtype = params.inputs[0].qtype
    bits = 8 * qtype.dtype.itemsize
    codes = np.arange(2**bits, dtype=f"uint{bits}").view(qtype.dtype).clip(qtype.qmin, qtype.qmax)
    reals = [QArray(codes, params.inputs[0]).dequantize()]
    results = options["function"](constants["constants"], reals, reproducibly=True)
    return {"table": quantize(results, params.result).values}


def _with_wide_table(operator: Any, mode: str, x: QArray, *, to: QParams, **options: Any) -> QArray:
    """Runs an elementwise operator, as a table if codes have 16 bits, since plans need that."""
    run = functools.partial(operator, rounding=mode, **options)
    return run(x, to=to) if x.qtype.bits <= 8 else through_table(lambda q, to: run(q, to=to), x, to)


def _sigmoid_or_tanh(name: str, target: Any, x: QArray, *, to: QParams) -> QArray:
    if x.qtype.bits > 8:
        return as_table(define_wide_gate, x, to=to, is_tanh=name == "tanh")
    return getattr(ops, name)(x, to=to, rounding="half_away")


def _hard_swish(x: QArray, *, to: QParams) -> QArray:
    return _with_wide_table(
        ops.hard_swish, "double" if x.qtype.bits <= 8 else "half_away", x, to=to
    )


def _rsqrt(x: QArray, *, to: QParams) -> QArray:
    return as_table(define_rsqrt if x.qtype.bits <= 8 else define_wide_rsqrt, x, to=to)


def _silu(target: Any, x: QArray, *, to: QParams) -> QArray:
    """Computes SiLU as a sigmoid and a product, which are operators that an NPU has."""

    def compute(x: QArray, to: QParams) -> QArray:
        sigmoid = target.compute("sigmoid", x, to=spanning(x.qtype, 0, 1))
        return ops.multiply(x, sigmoid, to=to, rounding="double")

    return through_table(compute, x, to)


def _pointwise(name: str, in_integers: Any, in_float: Any = None, **fields: Any) -> Kind:
    fields |= {"input_widths": ("same",), "keeps_examples_apart": always}
    return Kind(name=name, in_integers=in_integers, in_float=in_float, **fields)


def _as_operator(operator: Any, rounding: str) -> Callable[..., Any]:
    return on_any_target(functools.partial(_with_wide_table, operator, rounding))


KINDS = [
    _pointwise("clip", _as_operator(ops.clip, "double"), lambda x, min, max: clamp(x, (min, max))),
    _pointwise("leaky_relu", _as_operator(ops.leaky_relu, "double"), jax.nn.leaky_relu),
    _pointwise("hard_swish", on_any_target(_hard_swish), jax.nn.hard_swish),
    _pointwise("gelu", _as_operator(ops.gelu, "half_away"), jax.nn.gelu),
    _pointwise(
        "sigmoid",
        functools.partial(_sigmoid_or_tanh, "sigmoid"),
        jax.nn.sigmoid,
        result_params=(0, 1),
    ),
    _pointwise(
        "tanh", functools.partial(_sigmoid_or_tanh, "tanh"), jnp.tanh, result_params=(-1, 1)
    ),
    _pointwise("silu", _silu, jax.nn.silu),
    _pointwise("rsqrt", on_any_target(_rsqrt)),
    _pointwise(
        "table",
        lambda target, x, *, table, to: look_up(x.values, table),
        lambda x, *, function, constants: function(constants, [x]),
        integer_arrays=_tabulate,
        has_one_form=True,
    ),
]
