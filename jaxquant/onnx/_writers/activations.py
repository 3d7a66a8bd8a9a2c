"""Elementwise functions. In 8 bits they give the layer's very codes, whatever its target."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxquant._exporting.formulas import (
    FORMULAS,
    formula_for,
    gives_table,
    is_number,
    parsed,
    tabulate,
)
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Layer
from jaxquant.onnx._builder import Builder, as_stored

_OPERATORS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "hard_swish": "HardSwish",
}
# The operators of the formulas whose names differ by more than their case.
_RENAMED = {"LOGISTIC": "Sigmoid"}


def _on_floats(file: Builder, layer: Layer, x: str, **options: Any) -> str:
    match layer.kind:
        case "clip":
            return file.node(
                "Clip",
                file.unfused(x) if layer.holds_codes else x,
                float(options["min"]),
                float(options["max"]),
            )
        case "leaky_relu":
            return file.node("LeakyRelu", x, alpha=float(options["negative_slope"]))
        case "gelu":
            return file.node("Gelu", x, approximate="tanh" if options["approximate"] else "none")
        case "silu":
            return file.node("Mul", x, file.node("Sigmoid", x))
        case "rsqrt":
            return file.node("Reciprocal", file.node("Sqrt", x))
    return file.node(_OPERATORS[layer.kind], x)


def _by_formula(file: Builder, x: str, name: str, nudge: np.float32) -> str:
    found: dict[str, Any] = {"a": x}
    for result, operator, operands in parsed(FORMULAS[name]):
        inputs = [float(each) if is_number(each) else found[each] for each in operands]
        if operator == "RELU6":
            found[result] = file.node("Clip", *inputs, 0.0, 6.0)
        else:
            found[result] = file.node(_RENAMED.get(operator, operator.title()), *inputs)
    return file.node("Add", found["f"], nudge)


def _activation(file: Builder, layer: Layer, x: Layer, **options: Any) -> None:
    """Writes float operators if they are sure to give the same codes, and else a slower look-up."""
    is_nchw = file.has_channels_first([x])
    set_result = functools.partial(file.set_result, layer, channels_first=is_nchw)
    reals = file.read(x, is_nchw)
    is_named = layer.kind != "table"
    if not layer.holds_codes or (is_named and x.dtype == "int16"):
        return set_result(_on_floats(file, layer, reals, **options))
    table, params = tabulate(layer, x), (x.arrays["to"], layer.arrays["to"])
    if "int16" not in (x.dtype, layer.dtype):
        function = functools.partial(KINDS[layer.kind].in_float or jax.lax.rsqrt, **options)
        if is_named and gives_table(function, table, *params):
            return set_result(_on_floats(file, layer, reals, **options))
        if formula := formula_for(table, *params):
            return set_result(_by_formula(file, reals, *formula))
    # Negative codes of 16 bits count from the table's end.
    entries = as_stored(np.roll(table, 2**15) if x.dtype == "int16" else table, layer.dtype)
    indices = file.cast(file.tensor_of(x, is_nchw), np.int32)
    file.set_tensor(layer, file.node("Gather", entries, indices), is_nchw)


WRITERS: dict[str, Callable[..., None]] = dict.fromkeys(
    (*_OPERATORS, "clip", "leaky_relu", "gelu", "silu", "rsqrt", "table"), _activation
)
