"""Runs a function on batches of its input, and keeps what the choice of its scales needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.assign_types import last_nodes
from jaxquant._convert.calibration.choosing import (
    Observations,
    carry_successors,
    overridable,
    recipes_by_layer,
    state_successors,
)
from jaxquant._convert.calibration.ranges import Range, channel_extremes
from jaxquant._convert.calibration.rollout import Rollout
from jaxquant._convert.calibration.sample import Sample
from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.lower import check_finite_weights
from jaxquant._convert.match.matching import match, refuse_floats, scans_of, unmatched
from jaxquant._convert.match.patterns.masks.fill_values import (
    carriers_of_fills,
    hidden_masks,
    touched_by,
)
from jaxquant._convert.match.patterns.masks.softmax import may_be_added_mask
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import is_measured
from jaxquant._convert.smoothing import dense_readers
from jaxquant._convert.state import states_of
from jaxquant._graph.signature import result_names
from jaxquant._graph.target import DEFAULT_TARGET
from jaxquant._recipe.options import Options
from jaxquant._recipe.overrides import matching
from jaxquant._recipe.recipe import Recipe
from jaxquant._tracing.examples import Example, mixing_error, trace_example
from jaxquant._tracing.functions import Call

# A function may differ from the activation that it is matched to by this share of its range.
_MAX_SLACK = 1e-4


class Observer:
    """The state of one calibration: the graph, the ranges seen so far, and a sample of examples."""

    def __init__(self, call: Call, recipe: Recipe, strict: bool, target: str) -> None:
        self._call, self._recipe, self._strict = call._replace(x=None), recipe, strict
        self._arrays, self._is_verified = list(map(jnp.asarray, call.arrays)), False
        state, self._next_state = tuple((recipe.state or {}).items()), dict[int, Any]()
        stated = None if target == DEFAULT_TARGET else target
        self._start(call.x, Options(float_outputs=recipe.gives_floats, target=stated, state=state))
        if any(map(may_be_added_mask, jax.tree.leaves(call.x))):
            options = dataclasses.replace(self.graph.options, mask_inputs=True)
            if _count_masks(match(self._traced, call.x, options)) > _count_masks(self.graph):
                self._start(call.x, options)
        if strict:
            refuse_floats(unmatched(self.graph))

    def _start(self, x: Any, options: Options) -> None:
        """Matches the graph with these options, and starts all its statistics afresh."""
        self._make_graph(x, options)
        if scans := _overridden_scans(self._recipe, self.graph, self._traced):
            self._make_graph(x, dataclasses.replace(options, float_scans=scans))
        self._recipes = recipes_by_layer(self._recipe, self.graph)[0]
        self._ranges = {
            node.name: Range(self._recipes[node.name], node.kind in ("constant", "embedding"))
            for node in filter(is_measured, self.graph.nodes)
        }
        self._channels: dict[str, np.ndarray] = {}
        for carry, after in carry_successors(
            self.graph
        ):  # so that a loop does not round its state twice
            if after.record.result_params == "own" and after.name in self._ranges:
                self._ranges[carry.name] = self._ranges[after.name]
        for state, after in state_successors(self.graph):
            self._ranges[state.name] = self._ranges.get(after.name, self._ranges[state.name])
        for node in self.graph.nodes:
            if node.kind == "embedding":
                table = self._constants[node.name]["table"]
                self._note_channels(node, extremes := channel_extremes(table))
                self._ranges[node.name].update(table, extremes)
            elif "value" in node.options and node.inputs[0].kind == "requantize":
                pad_value = np.array([node.options["value"]], np.float32)
                self._ranges[node.inputs[0].name].update(pad_value, channel_extremes(pad_value))
        self._smoothed = {node.name for node in dense_readers(self.graph, self._recipes)}
        self._sample = (Rollout if options.state else Sample)(self.graph)
        self._first_constants = self._constants

    def _make_graph(self, x: Any, options: Options) -> None:
        """Traces and matches the function for the shape of `x`."""
        self._traced = trace_example(self._call._replace(x=x))
        self.graph = match(self._traced, x, options)
        self._constants = self.graph.constants(self._arrays)
        self._example = self._example_of(x)

    def _example_of(self, x: Any) -> Any:
        """Returns the shape and dtype that each array of `x` has for one example."""
        batch_axes = 1 if self.graph.is_batched else 0
        return jax.tree.map(lambda leaf: (leaf.shape[batch_axes:], leaf.dtype), x)

    def observe(self, x: Any, index: int) -> None:
        """Measures a batch. On the first, it also verifies the graph against the function."""
        x = self._with_state(x, index) if self._next_state else x
        if self._example_of(x) != self._example:
            self._follow_new_shape(x, index)
        kept = self._measure(x, index)
        options = self.graph.options
        if not (self._is_verified or options.exact_activations) and self._has_too_much_slack():
            self._start(x, dataclasses.replace(options, exact_activations=True))
            kept = self._measure(x, index)
        if self.graph is self._sample.graph:
            self._sample.add(kept)
        if not self._is_verified and self.graph.is_batched:
            self._verify(x, kept)
        self._is_verified = True
        if self.graph.options.state:
            results = jax.tree.leaves(self.graph.result(kept))
            self._next_state = {
                self.graph.nodes.index(s.input): results[s.result] for s in states_of(self.graph)
            }
            self._last_batch = x

    def _with_state(self, x: Any, index: int) -> Any:
        """Returns the next time step, with the state that the last one gave in place of its own."""
        last = jax.tree.leaves_with_path(self._last_batch)
        given = dict(jax.tree.leaves_with_path(x))
        leaves = [self._next_state.get(i, given.get(path)) for i, (path, _) in enumerate(last)]
        wanted = {
            jax.tree_util.keystr(path): a.shape
            for i, (path, a) in enumerate(last)
            if i not in self._next_state
        }
        came = {jax.tree_util.keystr(path): a.shape for path, a in given.items()}
        if not wanted.items() <= came.items() or given.keys() - dict(last).keys():
            raise ValueError(
                f"with state, each batch is the next time step of the same streams, so batch "
                f"{index} must have the shapes {wanted}, got {came}"
            )
        return jax.tree.unflatten(jax.tree.structure(self._last_batch), leaves)

    def _measure(self, x: Any, index: int) -> Tensors:
        """Updates the ranges from a batch, and returns the tensors of the outputs and sample."""
        kept, first_infinite = {}, None
        for node, tensor in self.graph.run_in_float(self._constants, self.graph.tensors(x)):
            if node in self._sample.nodes or node in self.graph.outputs:
                kept[node.name] = tensor
            if node.name in self._ranges or node.name in self._smoothed:
                self._note_channels(node, extremes := channel_extremes(tensor))
            if node.name not in self._ranges:
                continue
            low, high = self._ranges[node.name].update(tensor, extremes)
            if not np.isfinite(high - low):
                first_infinite = first_infinite or node
                # A mask may be infinite, but an overflow is no mask.
                is_end = node.kind == "input" or node.is_product or node in last_nodes(self.graph)
                if np.isnan(high) or (high == np.inf and is_end):
                    check_finite_weights(self.graph, self._constants)
                    raise ValueError(
                        f"calibration needs finite values, but batch {index} has NaN or infinity "
                        f"in {first_infinite.name!r}"
                    )
        return kept

    def _note_channels(self, node: Node, extremes: np.ndarray) -> None:
        """Keeps the extremes of each channel, or of all together if their number changes."""
        seen = self._channels.get(node.name, extremes)
        if seen.shape != extremes.shape:
            seen, extremes = (np.array([[x.min()], [x.max()]]) for x in (seen, extremes))
        rows = np.concatenate([seen, extremes])
        self._channels[node.name] = np.stack([rows.min(0), rows.max(0)])

    def _has_too_much_slack(self) -> bool:
        """Returns whether an activation differs from its match by too much for its range."""
        loose = (node for node in self.graph.nodes if node.slack)
        return any(node.slack > _MAX_SLACK * self._ranges[node.name].width for node in loose)

    def _follow_new_shape(self, x: Any, index: int) -> None:
        """Matches `fn` anew for a batch of another shape, which must give the same layers."""
        self._make_graph(x, self.graph.options)
        names = {node.name for node in filter(is_measured, self.graph.nodes)}
        if differing := self._ranges.keys() ^ names:
            raise ValueError(
                f"every batch must give fn the same layers, but batch {index} differs from the "
                f"first in {', '.join(sorted(differing))}"
            )

    def _verify(self, x: Any, found: Tensors) -> None:
        """Compares with `fn` on a batch, in case a result depends on the batch's size or order."""
        graph = self.graph
        if len(jax.tree.leaves(x)[0]) == 1:
            x = jax.tree.map(lambda a: jnp.concatenate([a, jnp.flip(a)]), x)
            run = graph.run_in_float(self._constants, graph.tensors(x))
            found = {node.name: tensor for node, tensor in run if node in graph.outputs}
        results = jax.jit(lambda *given: self._call.run(*given))(self._arrays, x)
        names = result_names(graph.structure)
        for node, name, expected in zip(
            graph.outputs, names, jax.tree.leaves(results), strict=True
        ):
            own = self._ranges.get(node.origin.name)
            pair = np.asarray(found[node.name]), np.asarray(expected)
            if node.is_real and not _is_near(*pair, own.width if own else 0):
                raise mixing_error(f", as {name} shows")

    def finish(self) -> tuple[Observations, Sample]:
        """Returns what all batches showed, for the graph of the first one."""
        self.graph, self._constants = self._sample.graph, self._first_constants
        carriers = self._carriers_of_fills()
        masked = touched_by(carriers, self.graph)
        if self._strict:
            refuse_floats(masked, ", since they meet the huge values of a mask")
        graph, names = self.graph.with_constants(self._constants), {node.name for node in masked}
        fills = {node.name for node in carriers}
        return Observations(graph, self._ranges, self._channels, names, fills), self._sample

    def _carriers_of_fills(self) -> set[Node]:
        """Returns the nodes whose tensors may hold a mask's fill values, such as -1e9."""
        holders = {name for name, seen in self._ranges.items() if seen.least_fill}
        widths = {name: seen.width for name, seen in self._ranges.items()}
        hidden = hidden_masks(self.graph, self._constants, widths)
        return carriers_of_fills(self.graph, holders | hidden)


def _overridden_scans(recipe: Recipe, graph: NodeGraph, example: Example) -> tuple[int, ...]:
    """Returns the indices of the scans that are named by an override which matches no layer."""
    scans, layers = list(scans_of(example.program)), overridable(graph)
    others = (pattern for pattern in recipe.overrides if not matching(pattern, layers))
    return tuple(sorted({scans.index(name) for x in others for name in matching(x, scans)}))


def _count_masks(graph: NodeGraph) -> int:
    return sum(node.mask is not None for node in graph.nodes)


def _is_near(found: np.ndarray, expected: np.ndarray, width: float) -> bool:
    """Returns whether two results agree. `width` is the width of their calibrated range."""
    if found.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected := expected.astype(np.float64))
    ours, theirs = found[is_finite], expected[is_finite]
    # This is wide enough for a function in bfloat16, and for a result that is only rounding error.
    rounding = 1e-6 * (1 + width * np.sqrt(ours.size))
    return np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs) + rounding
