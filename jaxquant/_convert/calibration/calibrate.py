"""Chooses the quantization parameters of a whole function, from batches of its input."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant._convert.assign_types import last_nodes
from jaxquant._convert.calibration.choosing import Chooser, successors
from jaxquant._convert.calibration.ranges import Range
from jaxquant._convert.calibration.verdict import Sample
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
from jaxquant._convert.scales import Choices, is_measured, write_scales
from jaxquant._convert.smoothing import dense_readers
from jaxquant._recipe.options import Options
from jaxquant._recipe.overrides import by_name, matching
from jaxquant._recipe.recipe import Recipe
from jaxquant._tracing.examples import Example, mixing_error, trace_example
from jaxquant._tracing.functions import Call, Function, as_input, check_function
from jaxquant._types.arguments import as_flag, require_instance
from jaxquant._types.qparams import QParams

# A function may differ from the activation that it is matched to by this share of its range.
_MAX_SLACK = 1e-4


def calibrate(
    fn: Function,
    weights: Any,
    batches: Iterable[Any],
    *,
    recipe: Recipe | None = None,
    strict: bool = False,
    progress: bool = True,
) -> dict[str, QParams]:
    """Runs `fn` on each batch, and chooses the parameters of every layer.

    Args:
        fn: A pure function `fn(weights, x)` that treats each example along axis 0 on its own.
        weights: Any pytree, such as a Flax or Equinox model. Its paths name the layers.
        batches: Values of `x`, from any iterable. Their sizes may differ. Only a copy of the
            first few examples is kept.
        recipe: The types and methods; by default those that LiteRT deploys.
        strict: Whether an operator that has no integer layer is an error, or runs in float.
        progress: Whether to show a progress bar on standard error, if that is a terminal.

    Returns:
        The parameters of each layer's result under its name, and of its weights under
        "name/weights". A layer that runs in float has only "name/float", for its result.

    Warns:
        UserWarning: If, on the first examples, a result or a channel of it is below 10 dB.
    """
    check_function(fn)
    recipe, strict = Recipe() if recipe is None else recipe, as_flag("strict", strict)
    require_instance("recipe", recipe, Recipe)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be an iterable of inputs, got {type(batches).__name__}")
    calibration = None
    # With None, tqdm shows its bar only on a terminal, and so fills no log.
    is_hidden = None if as_flag("progress", progress) else True
    for index, batch in enumerate(tqdm(batches, "calibrating", unit="batch", disable=is_hidden)):
        x = as_input(f"batch {index}", batch)
        if all(leaf.size for leaf in jax.tree.leaves(x)):
            calibration = calibration or _Calibration(Call(fn, weights, x), recipe, strict)
            calibration.observe(x, index)
    if calibration is None:
        raise ValueError("batches must hold at least one batch with an example in it, got none")
    choices = calibration.choices()
    for complaint in calibration.complaints(choices):
        warnings.warn(f"quantized with these scales, {complaint}", stacklevel=2)
    return write_scales(calibration.graph, choices)


class _Calibration:
    """The state of one calibration: the graph, the ranges seen so far, and a sample of examples."""

    def __init__(self, call: Call, recipe: Recipe, strict: bool) -> None:
        self._call, self._recipe, self._strict = call._replace(x=None), recipe, strict
        self._arrays, self._is_verified = list(map(jnp.asarray, call.arrays)), False
        self._start(call.x, Options(float_outputs=recipe.outputs == "float"))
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
        self._recipes, self._in_float = _by_layer(self._recipe, self.graph)
        self._ranges = {
            node.name: Range(self._recipes[node.name], node.kind in ("constant", "embedding"))
            for node in filter(is_measured, self.graph.nodes)
        }
        for carry, after in successors(self.graph):  # so that a loop does not round its state twice
            if after.record.result_params == "own" and after.name in self._ranges:
                self._ranges[carry.name] = self._ranges[after.name]
        for node in self.graph.nodes:
            if node.kind == "embedding":
                self._ranges[node.name].update(self._constants[node.name]["table"])
            elif "value" in node.options and node.inputs[0].kind == "requantize":
                pad_value = np.array([node.options["value"]], np.float32)
                self._ranges[node.inputs[0].name].update(pad_value)
        self._smoothed = {node.name for node in dense_readers(self.graph, self._recipes)}
        self._channels: dict[str, np.ndarray] = {}
        self._sample = Sample(self.graph)

    def _make_graph(self, x: Any, options: Options) -> None:
        """Traces and matches the function for the shape of `x`."""
        self._traced = trace_example(self._call._replace(x=x))
        self.graph = match(self._traced, x, options)
        self._constants = self.graph.constants(self._arrays)
        self._example = self._example_of(x)

    def _example_of(self, x: Any) -> Any:
        batch_axes = 1 if self.graph.is_batched else 0
        return jax.tree.map(lambda leaf: (leaf.shape[batch_axes:], leaf.dtype), x)

    def observe(self, x: Any, index: int) -> None:
        """Measures a batch. On the first, it also verifies the graph against the function."""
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

    def _measure(self, x: Any, index: int) -> Tensors:
        """Updates the ranges from a batch, and returns the tensors of the outputs and sample."""
        kept, first_infinite = {}, None
        for node, tensor in self.graph.run_in_float(self._constants, self.graph.tensors(x)):
            if node in self._sample.nodes or node in self.graph.outputs:
                kept[node.name] = tensor
            if node.name in self._smoothed:
                rows = np.asarray(tensor).reshape(-1, node.shape[-1])
                rows = np.concatenate([rows, self._channels.get(node.name, rows[:0])])
                self._channels[node.name] = np.stack([rows.min(0), rows.max(0)])
            if node.name not in self._ranges:
                continue
            low, high = self._ranges[node.name].update(tensor)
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

    def _has_too_much_slack(self) -> bool:
        loose = (node for node in self.graph.nodes if node.slack)
        return any(node.slack > _MAX_SLACK * self._ranges[node.name].width for node in loose)

    def _follow_new_shape(self, x: Any, index: int) -> None:
        self._make_graph(x, self.graph.options)
        names = {node.name for node in filter(is_measured, self.graph.nodes)}
        if differing := self._ranges.keys() ^ names:
            raise ValueError(
                f"every batch must give fn the same layers, but batch {index} differs from the "
                f"first in {', '.join(sorted(differing))}"
            )

    def _verify(self, x: Any, found: Tensors) -> None:
        """Checks that no result depends on the size or order of its batch, which no axis shows."""
        graph = self.graph
        if len(jax.tree.leaves(x)[0]) == 1:
            x = jax.tree.map(lambda a: jnp.concatenate([a, jnp.flip(a)]), x)
            run = graph.run_in_float(self._constants, graph.tensors(x))
            found = {node.name: tensor for node, tensor in run if node in graph.outputs}
        results = jax.jit(lambda *given: self._call.run(*given))(self._arrays, x)
        for node, expected in zip(graph.outputs, jax.tree.leaves(results), strict=True):
            if node.is_real and not _is_near(np.asarray(found[node.name]), np.asarray(expected)):
                raise mixing_error(f", as the result {node.name!r} shows")

    def choices(self) -> Choices:
        masked = touched_by(self._carriers_of_fills(), self.graph)
        if self._strict:
            refuse_floats(masked, ", since they meet the huge values of a mask")
        chooser = Chooser(self.graph, self._arrays, self._recipes, self._ranges, self._channels)
        return chooser.choose(self._in_float | {node.name for node in masked})

    def _carriers_of_fills(self) -> set[Node]:
        """Returns the nodes whose tensors may hold a mask's fill values, such as -1e9."""
        holders = {name for name, seen in self._ranges.items() if seen.least_fill}
        widths = {name: seen.width for name, seen in self._ranges.items()}
        hidden = hidden_masks(self.graph, self._constants, widths)
        return carriers_of_fills(self.graph, holders | hidden)

    def complaints(self, choices: Choices) -> list[str]:
        found = self._sample.complaints(choices, self._arrays)
        carriers = set() if self.graph.options.float_outputs else self._carriers_of_fills()
        return found + [
            f"the huge values of a mask in the result {node.name!r} are clipped to the range of "
            'the rest. Try Recipe(outputs="float")'
            for node in self.graph.outputs
            if node in carriers
        ]


def _overridable(graph: NodeGraph) -> list[str]:
    return [x.name for x in graph.nodes if x.is_real and (x.holds_ids or not x.keeps_params)]


def _overridden_scans(recipe: Recipe, graph: NodeGraph, example: Example) -> tuple[int, ...]:
    """Returns the indices of the scans that are named by an override which matches no layer."""
    scans, layers = list(scans_of(example.program)), _overridable(graph)
    others = (pattern for pattern in recipe.overrides if not matching(pattern, layers))
    return tuple(sorted({scans.index(name) for x in others for name in matching(x, scans)}))


def _by_layer(recipe: Recipe, graph: NodeGraph) -> tuple[dict[str, Recipe], set[str]]:
    """Returns each layer's own recipe, and the layers to leave in float."""
    recipes, in_float = by_name(recipe, _overridable(graph), "layer")
    for own in (recipe, *recipes.values()):
        if own.block_size is not None:
            raise ValueError(
                f"for calibrate, block_size must be None, got {own.block_size}: an integer model "
                "has one scale per channel at most. jaxquant.quantize_weights takes blocks."
            )
    return recipes, in_float


def _count_masks(graph: NodeGraph) -> int:
    return sum(node.mask is not None for node in graph.nodes)


def _is_near(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected := expected.astype(np.float64))
    ours, theirs = found[is_finite], expected[is_finite]
    # Wide enough for a function that computes in bfloat16.
    return np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs) + 1e-6
