"""Says when scales give a poor model, which layer is at fault, and what to do about it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._convert.accuracy import Accuracy, Channel, channel_axes, compare, values_of_fn
from jaxquant._convert.assign_types import last_nodes
from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.lower import run_in_integers
from jaxquant._convert.nodes import Node, ancestors
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choices, is_measured

POOR = 10  # decibels
# The sample has at most this many examples, and beyond the first at most this many numbers.
_MAX_EXAMPLES, _MAX_SIZE = 64, 2**21
# Codes of 1/256 cannot hold a probability below this, and a classifier needs none to.
_UNLIKELY = 1 / 64
_FLOAT_RESULTS = 'Recipe(outputs="float")'
_BUILDS_UP = (
    "the error builds up in the layers before it. "
    "Try Recipe(activations=16) for more of them, or training through simulate"
)


class Sample:
    """A copy of the first few examples, with their float results."""

    def __init__(self, graph: NodeGraph) -> None:
        self.graph = graph
        self._results = list(dict.fromkeys(_real_results(graph.outputs)))
        self._inputs = [node for node in graph.nodes if node.kind == "input"]
        self.nodes = {*self._inputs, *self._results}
        self._parts: list[dict[str, np.ndarray]] = []
        size = sum(int(np.prod(node.shape)) for node in self.nodes)
        self._room = min(max(_MAX_SIZE // size, 1), _MAX_EXAMPLES)

    def add(self, tensors: Tensors) -> None:
        count = min(self._room, len(tensors[self._inputs[0].name]))
        if count:
            self._room -= count
            rows = {node.name: count * node.shape[0] for node in self.nodes}
            part = {name: np.asarray(tensors[name])[: rows[name]].copy() for name in rows}
            self._parts.append(part)

    def complaints(self, choices: Choices, arrays: Sequence[Any]) -> list[str]:
        """Returns a warning for each inaccurate result, with the layer at fault and a remedy."""
        kept = jax.tree.map(lambda *parts: np.concatenate(parts), *self._parts)
        options = dataclasses.replace(self.graph.options, float_outputs=True)
        complaints, unrounded = [], self.graph._replace(options=options)
        for node, accuracy in self._poor_results(self.graph, choices, arrays, kept).items():
            culprit = self._culprit(node, choices, arrays, kept, accuracy.snr >= POOR)
            remedy = _remedy(culprit, self.graph, choices)
            advice = f"the first layer at fault is {culprit.name!r}. Try {remedy}"
            if remedy == _FLOAT_RESULTS and node in self._poor_results(
                unrounded, choices, arrays, kept
            ):
                advice = _BUILDS_UP
            complaints.append(f"{_fault(node, accuracy)}; {advice}")
        return complaints

    def _poor_results(
        self, graph: NodeGraph, choices: Choices, arrays: Any, kept: Any
    ) -> dict[Node, Accuracy]:
        """Runs the sample in integers, and returns the accuracy of each result that is poor."""
        rounded = typed_graph(graph, choices)
        # A result that is also read as floats has its codes in a node of their own.
        names = {y.name: rounded.outputs[i].name for i, y in enumerate(self.graph.outputs)}
        wanted = {names.get(node.name, node.name) for node in self._results}
        run = run_in_integers(rounded, arrays, kept)
        found = {node.name: tensor for node, tensor in run if node.name in wanted}
        poor = {}
        for node in self._results:
            tensor, axes = found[names.get(node.name, node.name)], channel_axes(self.graph, node)
            accuracy = compare(tensor, kept[node.name], axes if node in self.graph.outputs else ())
            if _fault(node, accuracy):
                poor[node] = accuracy
        return poor

    def _culprit(
        self, result: Node, choices: Choices, arrays: Any, kept: Any, by_channel: bool
    ) -> Node:
        """Returns the first layer on the way to `result` at which the accuracy becomes poor."""
        found = run_in_integers(typed_graph(self.graph, choices), arrays, kept)
        tensors = {node.name: tensor for node, tensor in found}
        accuracies, upstream = {}, ancestors([result])
        for node, expected in values_of_fn(self.graph, arrays, kept):
            if node in upstream and node.is_real and node.kind != "constant":
                tensor = tensors.get(f"{node.name}/codes", tensors[node.name])
                accuracy = compare(tensor, np.asarray(expected), channel_axes(self.graph, node))
                accuracies[node.name] = accuracy
                # A few large channels, or an offset, can hide that the others are lost.
                ratios = [c.snr for c in _judged_channels(node, accuracy)] or [np.inf]
                if min(np.median(ratios), accuracy.snr_around_mean) < POOR:
                    return node.origin

        def is_poor(node: Node) -> bool:
            return node.name in accuracies and bool(_fault(node, accuracies[node.name]))

        while by_channel and (source := next(filter(is_poor, result.inputs), None)):
            result = source
        return result.origin


def _real_results(nodes: Sequence[Node]) -> list[Node]:
    """Returns the nodes, with the real tensors behind any integer result, such as an argmax."""
    return [real for n in nodes for real in ([n] if n.is_real else _real_results(n.operands))]


def _judged_channels(node: Node, accuracy: Accuracy) -> list[Channel]:
    """Returns the channels that count, which leaves out those of very small probabilities."""
    source = node.origin
    is_softmax = source.kind == "float" and source.name.startswith("softmax")
    least = _UNLIKELY if is_softmax or source.kind in ("softmax", "sigmoid") else 0
    return [channel for channel in accuracy.channels if channel.size >= least]


def _fault(node: Node, accuracy: Accuracy) -> str | None:
    """Returns a sentence on how the result or its worst channel is poor, or None if neither is."""
    if accuracy.snr < POOR:
        return f"the result {node.name!r} comes out at {accuracy.snr:.1f} dB"
    if (worst := _judged_channels(node, accuracy)[:1]) and worst[0].snr < POOR:
        snr, axis, number, _ = worst[0]
        return (
            f"channel {number} on axis {axis} of the result {node.name!r} comes out at {snr:.1f} dB"
        )
    return None


def _remedy(node: Node, graph: NodeGraph, choices: Choices) -> str:
    """Returns advice on how to change the recipe so that this node loses less accuracy."""
    choice = choices[node.name]
    widths = {} if choice.in_float else {"weights": choice.weights, "activations": choice.result}
    narrow = {name: 8 for name, params in widths.items() if params and params.qtype.bits < 8}
    if narrow:
        return f"Recipe(overrides={ {node.name: narrow} }), or training through simulate"
    if node in last_nodes(graph) and not graph.options.float_outputs:
        return _FLOAT_RESULTS
    # Its result is rounded for as long as one integer layer reads it.
    readers = [n for n in graph.nodes if is_measured(n) and node in (x.origin for x in n.operands)]
    listed = [n.name for n in (node, *readers) if n.kind not in ("input", "float", "result")]
    overrides = dict.fromkeys(listed or ["*"], "float")
    return f"Recipe(overrides={overrides}), 16-bit activations, or another method of calibration"
