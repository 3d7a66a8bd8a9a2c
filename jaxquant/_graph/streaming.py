"""Turns the state of a graph into further inputs and results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.names import unused_name
from jaxquant._graph.signature import input_key
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qparams import QParams, Shape
from jaxquant._types.qtype import QSYMM16


class Streaming(NamedTuple):
    graph: Graph  # Its last inputs are the state.
    first: dict[str, jax.Array]  # the initial state, by its key
    successors: tuple[str, ...]  # the names of the layers that give the next state


def with_state_as_inputs(layers: Sequence[Layer]) -> Streaming:
    """Returns the graph with an input for each state layer, and two for each LSTM's state."""
    graph, first, successors = Graph(layers[0].target), dict[str, jax.Array](), []
    # All names are taken first, so that the new layers get others.
    graph.layers = {layer.name: layer for layer in layers}
    order = [layer.name for layer in layers if layer.kind == "input"]
    rest = []

    def add_state(name: str, values: jax.Array, params: QParams | None) -> Layer:
        layer = graph.add_input(name, values.shape, values.dtype, params)
        first[unused_name(input_key(layer.name), first)] = values
        order.append(layer.name)
        return layer

    for layer in layers:
        if layer.kind == "state":
            del graph.layers[layer.name]
            add_state(layer.name, layer.arrays["values"], layer.params)
            successors.append(dict(layer.options)["next"])
        elif layer.kind == "lstm":
            cell, options = layer.arrays["cell"], dict(layer.options)
            parts = {
                "output": (layer.shape[-1], cell.output),
                "cell": (cell.bias.shape[-1], QParams(cell.cell_scale, 0, QSYMM16)),
            }
            batch = layer.shape[1 if options["time_major"] else 0]
            state = [
                add_state(f"{layer.name}/{part}", quantize(np.zeros((batch, size)), to).values, to)
                for part, (size, to) in parts.items()
            ]
            del graph.layers[layer.name]
            whole = graph.add(
                layer.name, "lstm", [graph.layers[layer.inputs[0]], *state], layer.arrays, **options
            )
            next_names = [
                graph.add_result(f"{x.name}/next", whole, i, x.params).name
                for i, x in enumerate(state, 1)
            ]
            rest += [layer.name, *next_names]
            successors += next_names
        elif layer.kind != "input":
            rest.append(layer.name)
    graph.layers = {name: graph.layers[name] for name in order + rest}
    return Streaming(graph, first, tuple(successors))


def at_batch_of(values: jax.Array, given: Shape, expected: Shape) -> Any:
    """Broadcasts an initial state to the batch of an input of shape `given`, not `expected`."""
    if given == expected or not values.ndim:
        return values
    return jnp.broadcast_to(values[0], given[: len(given) - len(expected) + 1] + values.shape[1:])
