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
from jaxquant._convert.state import State, states_of
from jaxquant._graph.signature import input_key
from jaxquant._types.qarray import QArray

_MAX_EXAMPLES = 2**14  # over all streams and time steps
_MAX_GROWTH = 1.5  # of a state's peak, in the second half of the time steps


class _Segment:
    """Consecutive time steps of some streams, where a stream is one index of the batch axis."""

    def __init__(self, count: int) -> None:
        self.steps: list[dict[Node, np.ndarray]] = []
        self.streams = np.arange(count)
        self.activity = np.zeros(count)  # for each stream, the sum of its state's squared changes

    def add(self, batch: Mapping[Node, np.ndarray], activity: np.ndarray, room: int) -> None:
        """Adds a time step. To make room, it drops every second stream in order of activity."""
        self.activity += activity[self.streams]
        while len(self.streams) > 1 and len(self.streams) * (len(self.steps) + 1) > room:
            kept = np.argsort(-self.activity, stable=True)[::2]
            self.streams, self.activity = self.streams[kept], self.activity[kept]
            self.steps = [{x: own[kept] for x, own in step.items()} for step in self.steps]
        self.steps.append({node: examples[self.streams] for node, examples in batch.items()})


class Rollout(Sample):
    """Keeps every time step of some streams. The longer the streams, the fewer it keeps.

    If not even one stream fits, it keeps the segment in which the state changes most.
    """

    def __init__(self, graph: NodeGraph) -> None:
        super().__init__(graph)
        self._room = min(self._most, _MAX_EXAMPLES)
        self._segments: list[_Segment] = []  # the most active full segment, and the current one
        # The largest magnitude of each state at the start, and after each time step.
        self._peaks = {x: list[float]() for x in states_of(graph) if x.input.is_real}
        self._not_from_zeros: list[State] = []

    def add(self, tensors: Tensors) -> None:
        batch = {x: np.asarray(tensors[x.name]).reshape(-1, *x.shape) for x in self.nodes}
        activity = np.zeros(count := len(batch[self.graph.nodes[0]]))
        for state, peaks in self._peaks.items():
            before, after = (
                np.asarray(tensors[x.name], np.float64).reshape(count, -1)
                for x in (state.input, self.graph.outputs[state.result])
            )
            if not peaks:
                peaks.append(np.abs(before).max())
                if count > 1 and before.any() and (before == before[0]).all():
                    self._not_from_zeros.append(state)
            peaks.append(np.abs(after).max())
            activity += np.square(after - before).sum(1)
        if not self._segments or len(self._segments[-1].steps) >= self._room:
            self._segments = [*self._most_active(), _Segment(count)]
        self._segments[-1].add(batch, activity, self._room)

    def _most_active(self) -> list[_Segment]:
        return sorted(self._segments, key=lambda segment: -segment.activity.sum())[:1]

    def complaints(self) -> list[str]:
        """Returns warnings of state that keeps growing, or that does not start from zeros."""
        growing = [
            f"the state {input_key(state.input.name)!r} will be clipped if it goes on growing: it "
            f"reached {max(peaks):.3g} in {len(peaks) - 1} time steps, and {early:.3g} in the "
            "first half of them. Calibrate on as many consecutive batches as a stream has in use"
            for state, peaks in self._peaks.items()
            if max(peaks) > _MAX_GROWTH * (early := max(peaks[: (len(peaks) + 1) // 2]))
        ]
        return growing + [
            f"the state {input_key(state.input.name)!r} starts from zeros in a Model and its "
            "files, but every stream of the first batch starts from another value. Pass that value "
            "to `step`, or let fn keep the state's difference from it"
            for state in self._not_from_zeros
        ]

    @functools.cached_property
    def _steps(self) -> list[dict[Node, np.ndarray]]:
        return self._most_active()[0].steps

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
        """Estimates the amplification by comparing the rollout's SNR with that of single steps."""
        with np.errstate(invalid="ignore"):
            loss = np.nan_to_num(Sample.measure(self, graph, choices) - ratios).max().clip(0, 60)
        states = states_of(graph)
        after_state = {x.input for x in states}
        for node in graph.nodes:
            if not after_state.isdisjoint(node.inputs):
                after_state.add(node)
        cycle = after_state & ancestors(graph.outputs[x.result] for x in states)
        return {node.name: 10 ** (loss / 10) for node in cycle}
