"""Layers that bring a tensor into the graph, change its type, or compute it in float."""

from typing import Any

from jax import lax

from jaxquant._graph.kind import REFERENCE, Kind, Quantization, always, no_arrays
from jaxquant._primitives.dequantize import dequantize
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams


def _quantized_values(constants: Any, options: Any, params: Quantization) -> dict[str, Any]:
    values = constants["values"]
    return {"values": values if params.result is None else quantize(values, params.result).values}


def _tensor(name: str, operator: Any, in_float: Any = None, arrays: Any = no_arrays) -> Kind:
    return Kind(
        name=name,
        in_integers={REFERENCE: operator},
        in_float=in_float,
        integer_arrays=arrays,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=always,
    )


def _run_in_float(*inputs: Any, function: Any, constants: Any, to: QParams | None = None) -> Any:
    reals = [dequantize(x) if isinstance(x, QArray) else x for x in inputs]
    # The barriers make XLA compile it alike in every program.
    result = lax.optimization_barrier(function(*lax.optimization_barrier((constants, reals))))
    if to is None:
        return result
    return (
        (quantize(result[0], to), *result[1:])
        if isinstance(result, tuple)
        else quantize(result, to)
    )


KINDS = [
    # The graph hands these two their tensor: an argument, or a further result of another layer.
    _tensor("input", lambda x, **_: x),
    _tensor("result", lambda x, **_: x),
    _tensor(
        "constant", lambda *, values, to=None: values, lambda values: values, _quantized_values
    ),
    _tensor("quantize", lambda x, *, to: quantize(x, to, rounding="half_away")),
    _tensor("requantize", lambda x, *, to: requantize(x, to, rounding="double")),
    _tensor("dequantize", dequantize),
    _tensor(
        "float",
        _run_in_float,
        lambda *xs, function, constants: function(constants, xs),
        lambda constants, *_: {"constants": constants},
    ),
]
