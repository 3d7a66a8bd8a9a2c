"""Layers that bring a tensor into the graph, change its type, or compute it in float."""

from typing import Any

from jax import lax

from jaxquant._graph.kind import Kind, Quantization, always, on_any_target
from jaxquant._primitives.dequantize import dequantize
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant.ops._elementwise.file_operators import define_requantize_sums
from jaxquant.ops._shared.formulas import by_element


def _quantized_values(constants: Any, options: Any, params: Quantization) -> dict[str, Any]:
    values = constants["values"]
    return {"values": values if params.result is None else quantize(values, params.result).values}


def _quantize(x: Any, *, to: QParams, sums: Any = None) -> Any:
    """Quantizes floats, or requantizes int32 if `sums` gives its scale and zero point."""
    of_result = to.scale, nearest_zero_point(to.zero_point, to.qtype)
    if sums is not None:
        return by_element(define_requantize_sums, x, *sums, *of_result, qtype=to.qtype)
    return quantize(x, to, rounding="half_away")


def as_signed(params: QParams) -> QParams:
    """Returns the int8 parameters that cover the same real numbers as these uint8 parameters."""
    return QParams(params.scale, params.zero_point.round() - 128, "int8")


def _tensor(name: str, operator: Any, in_float: Any = None, **fields: Any) -> Kind:
    fields |= {"input_widths": ("any",), "keeps_examples_apart": always, "has_one_form": True}
    return Kind(name=name, in_integers=on_any_target(operator), in_float=in_float, **fields)


def _run_in_float(*inputs: Any, function: Any, constants: Any, to: QParams | None = None) -> Any:
    """Runs a float function on dequantized inputs. With `to`, it quantizes the first result."""
    reals = [dequantize(x) if isinstance(x, QArray) else x for x in inputs]
    # The barriers make XLA compile it alike in every program.
    result = lax.optimization_barrier(function(*lax.optimization_barrier((constants, reals))))
    if to is None:
        return result
    if isinstance(result, tuple):
        return quantize(result[0], to), *result[1:]
    return quantize(result, to)


KINDS = [
    # These two compute nothing. Their tensor is an argument, or a further result of another layer.
    _tensor("input", lambda x, **_: x),
    _tensor("result", lambda x, **_: x),
    # A state becomes an input of a streaming model. The layer named by `next` gives its next value.
    _tensor("state", lambda *, values, next, to=None: values),
    _tensor(
        "constant",
        lambda *, values, to=None: values,
        lambda values: values,
        integer_arrays=_quantized_values,
    ),
    _tensor("quantize", _quantize, lambda x: x),
    _tensor("requantize", lambda x, to: requantize(x, to, rounding="double"), lambda x: x),
    _tensor("dequantize", dequantize, lambda x: x),
    _tensor(
        "float",
        _run_in_float,
        lambda *xs, function, constants: function(constants, xs),
        integer_arrays=lambda constants, *_: {"constants": constants},
    ),
]
