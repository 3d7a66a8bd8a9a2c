"""Reports what quantization does to the accuracy of each layer."""

import importlib
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxquant._convert.accuracy import ChannelAxes, channel_axes, compare, values_of_fn
from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.matching import match
from jaxquant._convert.state import explaining_state
from jaxquant._graph.layer import Layer, evaluate, with_params
from jaxquant._graph.model import Model
from jaxquant._graph.running import as_tensor
from jaxquant._graph.text import TableOfRows
from jaxquant._legacy.scales import possible_graphs
from jaxquant._recipe.options import Options
from jaxquant._tracing.examples import trace_example
from jaxquant._tracing.functions import Call, Function, as_input
from jaxquant._types.arguments import Rule
from jaxquant._types.stored import Stored


class Row(NamedTuple):
    name: str
    kind: str
    snr: float
    saturated: float
    nbytes: int
    in_float: bool
    channel_snr: float = np.nan


class Report(TableOfRows, tuple[Row, ...], Stored):
    """A tuple with a row for each layer. It prints as a table, in a terminal and in a notebook.

    A row has the layer's `name` and `kind`; `snr`, the ratio in decibels of the power of the
    function's own value to that of the error so far; `channel_snr`, the least such ratio of a
    channel that varies, or NaN if none does; `saturated`, the share of the function's values beyond
    the layer's codes; `nbytes`; and `in_float`, which says whether the layer runs in float.
    """

    _header = ("layer", "kind", "SNR, dB", "worst channel", "saturated", "bytes", "in float")
    _alignments = "<<>>>><"

    def _to_fields(self) -> dict[str, Any]:
        return {"rows": [row._asdict() for row in self]}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        return cls(Row(**row) for row in fields["rows"])

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                *row[:2],
                *("" if np.isnan(snr) else f"{snr:.1f}" for snr in (row.snr, row.channel_snr)),
                f"{row.saturated:.2%}",
                f"{row.nbytes:,}",
                "yes" if row.in_float else "",
            )
            for row in self
        ]

    def plot(self) -> Any:
        """Returns a matplotlib Figure of the ratios and saturation, with float layers in orange."""
        figure, panels = importlib.import_module("matplotlib.pyplot").subplots(
            ncols=2, sharey=True, figsize=(9, 1 + 0.22 * len(self)), layout="constrained"
        )
        positions, colours = range(len(self)), ["C1" if row.in_float else "C0" for row in self]
        panels[0].barh(positions, np.clip([row.snr for row in self], -100, 100), color=colours)
        worst = np.clip([row.channel_snr for row in self], -100, 100)
        panels[0].plot(worst, positions, "k|", label="worst channel")
        panels[0].legend()
        panels[1].barh(positions, [100 * row.saturated for row in self], color=colours)
        panels[0].set_yticks(positions, [row.name for row in self], parse_math=False)
        panels[0].set(xlabel="signal-to-noise ratio, dB", ylim=(len(self) - 0.5, -0.5))
        panels[1].set(xlabel="saturated values, %", xlim=(0, None))
        return figure


def report_layers(fn: Function, model: Model, weights: Any, x: Any) -> Report:
    """Compares each layer of `model` with the value that `fn` has there, on the batch `x`."""
    x = as_input("x", x)
    for leaf in jax.tree.leaves(x):
        Rule("x", "finite, or the -inf of a mask", lambda v: v < np.inf).enforce(leaf)
        if leaf.size == 0:
            raise ValueError(f"x must not be empty, got shape {leaf.shape}")
    call = Call(fn, weights, x)
    model = model._streaming[0] if model._has_state_layers else model  # The state comes from x.
    with explaining_state("x", dict((model._signature.options or Options()).state)):
        graph, layers = _graph_of(model, call), {layer.name: layer for layer in model.layers}
    inputs = graph.tensors(x)
    tensors = evaluate(
        model.layers, [as_tensor(layer, inputs[layer.name]) for layer in model.inputs]
    )
    quantizers = {layer.inputs[0]: layer for layer in model.layers if layer.kind == "quantize"}
    rows, factors = {}, dict(model._signature.factors)
    for node, expected in values_of_fn(graph, call.arrays, inputs):
        for layer in filter(None, (layers[node.name], quantizers.get(node.name))):
            in_float = layer.runs_in_float(layers[name] for name in layer.inputs)
            is_shown = node.is_real or (in_float and not node.is_plain)
            if node.kind != "constant" and is_shown and (node.has_scale or not node.is_plain):
                values = np.asarray(expected)
                if node.name in factors:
                    values = values / np.array(factors[node.name], np.float32)
                figures = _figures(layer, tensors[layer.name], values, channel_axes(graph, node))
                kind = node.kind if layer.name == node.name else layer.kind
                rows[layer.name] = Row(
                    name=layer.name, kind=kind, nbytes=layer.nbytes, in_float=in_float, **figures
                )
    return Report(rows[name] for name in layers if name in rows)


def _graph_of(model: Model, call: Call) -> NodeGraph:
    """Returns the graph of nodes that the model was converted from, or raises ValueError."""
    example, options = trace_example(call), model._signature.options
    graphs = [match(example, call.x, options)] if options else possible_graphs(example, call.x)
    differences = []
    for graph in graphs:
        differences.append(_differences(graph, model))
        if not differences[-1]:
            return graph
    names = ", ".join(sorted(differences[0]))
    raise ValueError(f"model must be converted from fn for such an x, but they differ in {names}")


def _differences(graph: NodeGraph, model: Model) -> set[str]:
    """Returns the nodes that the model lacks, and its results that no output of the graph gives."""
    layers, found = {layer.name: layer for layer in model.layers}, set()
    for node in graph.nodes:
        layer = layers.get(node.name)
        activation = node.options.get("activation")
        has_clamp = layer and dict(layer.options).get("activation") == activation
        has_shape = layer and layer.shape[1:] == node.shape[1:]
        if not (layer and has_shape and (has_clamp or layer.kind == "float")):
            found.add(node.name)
    outputs = {node.name for node in graph.outputs}
    for layer in (layers[name] for name in model.outputs):
        while layer.name not in outputs and layer.kind in ("quantize", "requantize"):
            layer = layers[layer.inputs[0]]
        found |= {layer.name} - outputs
    return found


def _figures(layer: Layer, tensor: Any, expected: np.ndarray, axes: ChannelAxes) -> dict[str, Any]:
    """Returns the fields of a layer's Row that compare its tensor with the float values."""
    if expected.dtype.kind != "f":
        return {"snr": np.nan, "saturated": 0.0}
    snr, channels, (least, greatest) = compare(with_params(tensor, layer.params), expected, axes)
    saturated = 0.0
    if layer.params is not None and layer.holds_codes:
        qtype, scale = layer.params.qtype, float(layer.params.scale)
        centre = 0 if qtype.symmetric else np.rint(float(layer.params.zero_point))
        low, high = (scale * float(code - centre) for code in (qtype.qmin - 0.5, qtype.qmax + 0.5))
        if least < low or greatest > high:
            saturated = np.count_nonzero((expected < low) | (expected > high)) / expected.size
    channel_snr = channels[0].snr if channels else np.nan
    return {"snr": snr, "saturated": saturated, "channel_snr": channel_snr}
