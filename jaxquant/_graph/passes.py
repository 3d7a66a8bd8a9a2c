"""Analyses and rewrites of a graph that do not depend on where it came from."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxquant._graph.kind import Usage
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Graph, Layer
from jaxquant._types.qparams import Shape
from jaxquant.ops._shared.windows import as_windows


def without_unused(layers: Sequence[Layer], outputs: Iterable[str]) -> list[Layer]:
    """Returns the input layers, and the layers that `outputs` depend on."""
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if layer.name in needed or layer.kind == "input":
            needed.update(layer.inputs)
            kept.append(layer)
    return kept[::-1]


def varying_layers(layers: Iterable[Layer]) -> dict[str, Layer]:
    """Returns the layers that depend on an input or on the state, by name."""
    found: dict[str, Layer] = {}
    for layer in layers:
        if layer.kind in ("input", "state") or any(name in found for name in layer.inputs):
            found[layer.name] = layer
    return found


def is_resizable(layers: Sequence[Layer]) -> bool:
    """Returns whether examples lie one after another on axis 0 of each tensor, and do not mix."""
    varying, shapes = varying_layers(layers), {layer.name: layer.shape for layer in layers}
    batches = {layer.shape[:1] for layer in layers if layer.kind == "input"}
    if len(batches) != 1 or not all(layer.shape for layer in varying.values()):
        return False
    ((batch,),) = batches

    def usage(layer: Layer) -> Usage:
        vary = [name in varying for name in layer.inputs]
        return Usage(dict(layer.options), layer.shape, [shapes[n] for n in layer.inputs], vary)

    return all(
        layer.shape[0] % batch == 0 and KINDS[layer.kind].keeps_examples_apart(usage(layer))
        for layer in varying.values()
    )


def is_second_larger(a: Shape, b: Shape) -> bool:
    """Returns whether one example of `b` has more elements than one of `a`, as they broadcast."""
    rank = max(len(a), len(b))
    first, second = (math.prod(((1,) * (rank - len(shape)) + shape)[1:]) for shape in (a, b))
    return second > first


def fold_padding(
    graph: Graph, x: Layer, window: Shape, options: dict[str, Any]
) -> tuple[Layer, dict[str, Any]]:
    """Returns the input and options of a convolution of `x`, with a pad that made `x` folded in.

    A convolution pads as it reads, so the padded tensor is then made only when it is asked for.
    """
    if x.kind != "pad" or (pad := dict(x.options)).keys() != {"widths"}:
        return x, options
    source, (batch, *spatial, channels) = graph.layers[x.inputs[0]], pad["widths"]
    if not (batch == channels == (0, 0) and (not x.holds_codes or source.has_params_of(x))):
        return x, options
    sliding = (options[name] for name in ("strides", "padding", "dilation"))
    own = np.reshape(as_windows(x.shape[1:3], window, *sliding).padding, (2, 2))
    return source, options | {"padding": tuple(map(tuple, (own + spatial).tolist()))}


def rewritten(
    layers: Sequence[Layer], replace: Callable[[Graph, Layer], Layer]
) -> dict[str, Layer]:
    """Replaces each layer by what `replace` returns, and gives all layers by name, in order.

    The layers that `replace` adds to the graph come just before the layer that it returns.
    """
    graph, order = Graph(layers[0].target), list[str]()
    graph.layers = {layer.name: layer for layer in layers}  # New layers must take other names.
    for layer in layers:
        count = len(graph.layers)
        graph.layers[layer.name] = replace(graph, layer)
        order += [*itertools.islice(reversed(graph.layers), len(graph.layers) - count)][::-1]
        order.append(layer.name)
    return {name: graph.layers[name] for name in order}
