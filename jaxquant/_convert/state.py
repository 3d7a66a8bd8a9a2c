"""The state of a streaming model: inputs of `fn` that are its results of the call before."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._graph.layer import Graph
from jaxquant._graph.signature import input_key, result_paths
from jaxquant._primitives.quantize import quantize


class State(NamedTuple):
    input: Any  # its node
    result: int  # the index of the output that replaces it


@contextlib.contextmanager
def explaining_state(name: str, keys: Iterable[Any]) -> Iterator[None]:
    """Explains why `fn` fails on an input that lacks the state with these keys."""
    try:
        yield
    except KeyError as error:
        if str(*error.args[:1]) not in {str(key).split("/")[0] for key in keys}:
            raise
        raise ValueError(
            f"{name} must have the state too, as fn takes it, but lacks the key {error}; "
            "give it zeros of the state's shape"
        ) from error


def _below(key: str, paths: Sequence[str], noun: str) -> dict[str, int]:
    """Returns the index of each array that a key names, by the rest of its path."""
    found = {
        path[len(key) + 1 :]: index
        for index, path in enumerate(paths)
        if f"{path or 0}/".startswith(f"{key}/")
    }
    if not found:
        raise ValueError(
            f"state must name {noun} of fn, which has the keys {[path or 0 for path in paths]}, "
            f"got {key!r}"
        )
    return found


def states_of(graph: NodeGraph) -> list[State]:
    """Returns each array of the state that the graph's options name, and checks that it fits."""
    inputs, found = [node for node in graph.nodes if node.kind == "input"], dict[Any, State]()
    for key, result in graph.options.state:
        parts = _below(key, [input_key(x.name) for x in inputs], "an input")
        results = _below(result, result_paths(graph.structure), "a result")
        if parts.keys() != results.keys():
            raise ValueError(
                f"the result {result!r} must have the keys of the state {key!r}, which are "
                f"{list(filter(None, parts))}, got {list(filter(None, results))}"
            )
        own, places = [inputs[index] for index in parts.values()], [results[x] for x in parts]
        given, needed = (
            [(np.dtype(x.dtype).name, x.shape[1:]) for x in nodes]
            for nodes in ([graph.outputs[place] for place in places], own)
        )
        if given != needed or any(x.pixels for x in own):
            raise ValueError(
                f"the result {result!r} must have the types and the shapes of the state {key!r}, "
                f"which are {needed} for one example, got {given}"
            )
        found |= {x: State(x, place) for x, place in zip(own, places, strict=True)}
    if len(found) == len(inputs):
        raise ValueError(
            f"fn must have an input that is not state, got only {list(dict(graph.options.state))}"
        )
    return list(found.values())


def kept_results(graph: NodeGraph) -> list[int]:
    """Returns the indices of the results that a Model gives: all but the state, if any are left."""
    everything, of_state = range(len(graph.outputs)), {x.result for x in states_of(graph)}
    return [index for index in everything if index not in of_state] or list(everything)


def turn_inputs_into_state(layers: Graph, successors: Mapping[str, str]) -> None:
    """Turns each input in `successors` into state that starts at zero, fed by the named layer."""
    for name, after in successors.items():
        layer = layers.layers[name]
        zeros = jnp.zeros(layer.shape, np.float32 if layer.holds_codes else layer.dtype)
        arrays = {"values": zeros}
        if layer.holds_codes:
            arrays = {
                "values": quantize(zeros, layer.arrays["to"]).values,
                "to": layer.arrays["to"],
            }
        layers.layers[name] = layer._replace(
            kind="state", arrays=arrays, options=(("next", after),)
        )
    layers.layers = dict(sorted(layers.layers.items(), key=lambda pair: pair[1].kind != "input"))
