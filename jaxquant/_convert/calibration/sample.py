"""Keeps a few of the calibration's examples, and measures on them how accurate a model is."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._convert.accuracy import JOINED, Channel, channel_axes, compare
from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.lower import layer_runner
from jaxquant._convert.nodes import Node
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choices
from jaxquant._graph.signature import result_names
from jaxquant._graph.target import DEFAULT_TARGET

# The sample has `_EXAMPLES` examples. It has more, up to `_MAX_EXAMPLES`, while all their tensors
# together hold at most `_CHEAP_SIZE` numbers.
_EXAMPLES, _MAX_EXAMPLES, _CHEAP_SIZE = 64, 4096, 2**21
# Unless it has only one example, its inputs and results hold at most `_MAX_SIZE` numbers, and
# running it takes at most `_MAX_PRODUCTS` multiplications.
_MAX_SIZE, _MAX_PRODUCTS = 2**21, 2**38
# It takes up to `_MAX_RARE_EXAMPLES` more, until each rare channel is nonzero `_RARE_COUNT` times.
_MAX_RARE_EXAMPLES, _RARE_COUNT = 32, 8
# Codes of 1/256 cannot hold a probability below this, and a classifier needs none to.
_UNLIKELY = 1 / 64
# Among many channels, one is judged on its own only if it is below `_SMALL` times the typical size
# and has at least `_MIN_VALUES` values. Any other channel could be the worst one by chance.
_SMALL, _MIN_VALUES = 1 / 8, 16


class Criterion(NamedTuple):
    """A result that is judged as a whole, or one channel of it."""

    result: str  # the name of its node
    description: str
    channel: Channel | None
    needs_min_snr: bool = True  # This holds for a whole result, and for a flag of a rare event.


class Sample:
    """A copy of a few examples from all batches, with their float results.

    Attributes:
        results: The nodes that are judged: the results, or the real tensors behind integer ones.
        nodes: The nodes whose tensors it keeps, which are `results` and the inputs.
    """

    def __init__(self, graph: NodeGraph) -> None:
        self.graph = graph
        self.results: dict[Node, str] = {}
        for output, name in zip(graph.outputs, result_names(graph.structure), strict=True):
            for node in _real_sources([output]):
                self.results.setdefault(
                    node, name if node is output else f"the tensor behind {name}"
                )
        self.nodes = {*(node for node in graph.nodes if node.kind == "input"), *self.results}
        own, every = (sum(math.prod(x.shape) for x in nodes) for nodes in (self.nodes, graph.nodes))
        wanted = np.clip(_CHEAP_SIZE // every, _EXAMPLES, _MAX_EXAMPLES)
        products = sum(node.products for node in graph.nodes) + 1
        self._most = max(min(_MAX_SIZE // own, _MAX_PRODUCTS // products), 1)
        self._room = min(wanted, self._most)
        self._kept = {x: np.empty((self._room, *x.shape), x.dtype) for x in self.nodes}
        self._rare = {node: kept[:0] for node, kept in self._kept.items()}
        self._seen, self._rng = 0, np.random.default_rng(0)
        # For each channel, in how many examples it was not zero, and how many of those were kept.
        self._counts: dict[tuple[Node, int], Any] = {
            (node, axis): (0, 0)
            for node in self.results
            for axis, least in self._axes(node).items()
            if least
        }

    def _axes(self, node: Node) -> Any:
        return channel_axes(self.graph, node) if node in self.graph.outputs else {}

    def add(self, tensors: Tensors) -> None:
        """Takes examples from a batch, whose tensors are those of `nodes`."""
        batch = {x: np.asarray(tensors[x.name]).reshape(-1, *x.shape) for x in self.nodes}
        size = len(next(iter(batch.values())))
        # This is reservoir sampling, which keeps each example so far with the same chance.
        numbers = np.arange(self._seen, self._seen + size)
        slots = np.where(numbers < self._room, numbers, self._rng.integers(0, numbers + 1))
        taken, rare = np.flatnonzero(slots < self._room), self._rare_examples(batch, size)
        for node, examples in batch.items():
            self._kept[node][slots[taken]] = examples[taken]
            self._rare[node] = np.concatenate([self._rare[node], examples[rare]])
        self._seen += size

    def _rare_examples(self, batch: dict[Node, np.ndarray], size: int) -> np.ndarray:
        """Returns the examples in which a rare channel is not zero, until it has enough."""
        is_rare = np.zeros(size, bool)
        for (node, axis), (seen, kept) in self._counts.items():
            others = tuple(other + 1 for other in range(len(node.shape)) if other != axis)
            fires = batch[node].any(others)
            seen = seen + fires.sum(0)
            fires &= (4 * seen < self._seen + size) & (kept + fires.cumsum(0) <= _RARE_COUNT)
            self._counts[node, axis] = seen, kept + fires.sum(0)
            is_rare |= fires.any(1)
        room = min(_MAX_RARE_EXAMPLES, self._room) - len(self._rare[self.graph.nodes[0]])
        return np.flatnonzero(is_rare)[:room]

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """Returns the tensors by name, once all batches are in. The rare examples come last."""
        is_whole = self._seen <= self._room
        return {
            x.name: np.concatenate(
                [kept[: self._seen], self._rare[x][: 0 if is_whole else None]]
            ).reshape(-1, *x.shape[1:])
            for x, kept in self._kept.items()
        }

    @property
    def size(self) -> int:
        first = self.graph.nodes[0]
        return len(self.tensors[first.name]) // first.shape[0]

    @functools.cached_property
    def criteria(self) -> list[Criterion]:
        """Returns what is judged: each whole result, and each channel that counts on its own."""
        found = []
        for node, name in self.results.items():
            found.append(Criterion(node.name, name, None))
            is_probability = node.origin.kind in ("softmax", "sigmoid")
            is_probability |= node.origin.kind == "float" and node.origin.name.startswith("softmax")
            expected = self.tensors[node.name]
            channels = compare(expected, expected, axes := self._axes(node)).channels
            usual = np.sqrt(np.mean([channel.size**2 for channel in channels] or [0]))
            for channel in channels:
                has_many = expected.size >= _MIN_VALUES * expected.shape[channel.axis]
                is_singled_out = axes[channel.axis] or (has_many and channel.size < _SMALL * usual)
                if is_singled_out and (not is_probability or channel.size >= _UNLIKELY):
                    description = f"channel {channel.number} on axis {channel.axis} of {name}"
                    values = expected.take(channel.number, channel.axis)
                    is_rare_flag = (
                        axes[channel.axis] == JOINED and 4 * np.count_nonzero(values) < values.size
                    )
                    found.append(Criterion(node.name, description, channel, is_rare_flag))
        return found

    def ratios_of(self, found: dict[str, Any]) -> np.ndarray:
        """Returns the signal-to-noise ratio of each criterion, given a tensor for each result."""
        ratios: dict[Any, float] = {}
        for node in self.results:
            accuracy = compare(found[node.name], self.tensors[node.name], self._axes(node))
            ratios[node.name, None] = accuracy.snr
            ratios |= {(node.name, x[1:3]): x.snr for x in accuracy.channels}
        return np.array([ratios[x.result, x.channel and x.channel[1:3]] for x in self.criteria])

    def _model(self, graph: NodeGraph, choices: Choices) -> tuple[NodeGraph, Any, dict[str, str]]:
        """Returns the typed graph, a function that runs it, and each judged layer's result name."""
        target = graph.options.target or DEFAULT_TARGET
        typed = typed_graph(graph, choices, target)
        # A result that is computed in float has its codes in a node of their own.
        layers = {y.name: x.name for y, x in zip(graph.outputs, typed.outputs, strict=True)}
        wanted = {layers.get(node.name, node.name): node.name for node in self.results}
        return typed, layer_runner(typed, target), wanted

    def measure(self, graph: NodeGraph, choices: Choices) -> np.ndarray:
        """Runs the model that these choices give, and returns the ratio of each criterion."""
        _, run, wanted = self._model(graph, choices)
        return self.ratios_of({wanted[x.name]: y for x, y in run(self.tensors) if x.name in wanted})

    def feedback_gains(
        self, graph: NodeGraph, choices: Choices, ratios: np.ndarray
    ) -> dict[str, float]:
        """Returns the factor by which state feedback amplifies each node's error power."""
        return {}


def _real_sources(nodes: Sequence[Node]) -> list[Node]:
    """Returns the nodes, with the real tensors behind any integer one, such as an argmax."""
    varying = (node for node in nodes if node.origin.kind != "constant")
    return [real for n in varying for real in ([n] if n.is_real else _real_sources(n.operands))]
