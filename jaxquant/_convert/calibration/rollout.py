"""The sample of a streaming model, whose errors pass from each time step to the next."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._convert.calibration.sample import Sample
from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.nodes import Node, ancestors
from jaxquant._convert.scales import Choices
from jaxquant._convert.state import states_of
from jaxquant._types.qarray import QArray

_MAX_EXAMPLES = 2**14  # over all streams and time steps


class Rollout(Sample):
    """Keeps every time step of some streams, each of which is one place along the batch axis.

    It keeps fewer streams as they grow longer, and of a very long one only the start.
    """

    def __init__(self, graph: NodeGraph) -> None:
        super().__init__(graph)
        self._steps: list[dict[Node, np.ndarray]] = []
        self._room = self._streams = min(self._most, _MAX_EXAMPLES)

    def add(self, tensors: Tensors) -> None:
        batch = {x: np.asarray(tensors[x.name]).reshape(-1, *x.shape) for x in self.nodes}
        if len(self._steps) >= self._room:
            return
        self._streams = min(self._streams, len(next(iter(batch.values()))))
        if self._streams * (len(self._steps) + 1) > self._room:
            self._streams //= 2
            self._steps = list(map(self._of_streams, self._steps))
        self._steps.append(self._of_streams(batch))

    def _of_streams(self, batch: Mapping[Node, np.ndarray]) -> dict[Node, np.ndarray]:
        return {node: examples[: self._streams].copy() for node, examples in batch.items()}

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """Returns the tensors by name, one time step after another, with the state of `fn`."""
        return {
            x.name: np.stack([step[x] for step in self._steps]).reshape(-1, *x.shape[1:])
            for x in self.nodes
        }

    def measure(self, graph: NodeGraph, choices: Choices) -> np.ndarray:
        """Runs the model on all time steps in turn, with the state that it gives itself."""
        typed, run, wanted = self._model(graph, choices)
        successors = {x.input.name: typed.outputs[x.result].name for x in states_of(typed)}
        sequences = {
            x.name: self.tensors[x.name].reshape(len(self._steps), -1, *x.shape[1:])
            for x in typed.nodes
            if x.kind == "input"
        }

        def step(state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
            layers = run(inputs | state, is_eager=False)
            found = {x.name: y.dequantize() if isinstance(y, QArray) else y for x, y in layers}
            results = {result: found[name] for name, result in wanted.items()}
            return {name: found[after] for name, after in successors.items()}, results

        _, results = jax.lax.scan(
            step, {name: sequences[name][0] for name in successors}, sequences
        )
        return self.ratios_of({name: np.concatenate(np.asarray(y)) for name, y in results.items()})

    def feedback_gains(
        self, graph: NodeGraph, choices: Choices, ratios: np.ndarray
    ) -> dict[str, float]:
        """Compares the ratios of the rollout with those of single steps from the state of `fn`."""
        with np.errstate(invalid="ignore"):
            loss = np.nan_to_num(Sample.measure(self, graph, choices) - ratios).max().clip(0, 60)
        states = states_of(graph)
        after_state = {x.input for x in states}
        for node in graph.nodes:
            if not after_state.isdisjoint(node.inputs):
                after_state.add(node)
        cycle = after_state & ancestors(graph.outputs[x.result] for x in states)
        return {node.name: 10 ** (loss / 10) for node in cycle}
