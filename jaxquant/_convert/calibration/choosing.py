"""Chooses the parameters of each layer from the ranges that calibration saw."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._convert.calibration.ranges import Range
from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choice, Choices, is_in_float, is_measured, needs_result
from jaxquant._convert.smoothing import dense_readers, factors_of, with_smoothing
from jaxquant._convert.typed import quantization_of
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._graph.limits import LEAST_SOFTMAX_STEP
from jaxquant._graph.loops import carries_of
from jaxquant._graph.target import TARGETS
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED, QType
from jaxquant.ops._elementwise.activations import spanning


@dataclasses.dataclass
class Chooser:
    graph: NodeGraph
    arrays: Sequence[Any]
    recipes: Mapping[str, Recipe]
    ranges: Mapping[str, Range]
    channels: Mapping[str, np.ndarray]  # the extremes of each channel of each tensor to smooth

    def choose(self, in_float: Container[str]) -> Choices:
        """Returns the choice for each node. The nodes named in `in_float` are to run in float."""
        is_wide = any(recipe.activations.bits > 8 for recipe in self.recipes.values())
        self._choices = {
            x.name: self._for_result(x, x.name in in_float, is_wide) for x in self.graph.nodes
        }
        self._choose_smoothing()
        self._constants = with_smoothing(self.graph, self._choices)[0].constants(self.arrays)
        self._choose_weights()
        self._choose_narrow_ranges()
        self._choose_ranges_of_carries()
        self._keep_within_limits()
        return self._choices

    def _for_result(self, node: Node, is_asked_in_float: bool, states_width: bool) -> Choice:
        choice = Choice(in_float=is_in_float(node, is_asked_in_float))
        if needs_result(node, choice.in_float):
            qtype = self.recipes[node.name].activations
            if node.kind == "embedding" and not choice.in_float:
                qtype = _at_most_bytes(qtype)
            choice.result = self.ranges[node.name].choose_params(qtype, node.kind != "input")
        elif states_width and is_measured(node) and node.record.fixed_range:
            choice.result = spanning(self.recipes[node.name].activations, *node.record.fixed_range)
        return choice

    def _choose_smoothing(self) -> None:
        smoothed = dense_readers(self.graph, self.recipes)
        constants = self.graph.constants(self.arrays) if smoothed else {}
        for node, readers in smoothed.items():
            matrices = [
                constants[x.name]["w"] for x in readers if not self._choices[x.name].in_float
            ]
            recipe, extremes = self.recipes[node.origin.name], self.channels[node.name]
            if matrices and _is_adjustable(self._choices[node.origin.name]):
                factors = factors_of(extremes, matrices, recipe.smoothing or 0)
                params = choose_params(extremes / factors, _at_most_bytes(recipe.activations))
                choice = self._choices[node.name]
                choice.factors, choice.smoothed = QParams(factors, axis=-1), Choice(params)

    def _choose_weights(self) -> None:
        for node in self.graph.nodes:
            if node.record.has_weights and not (choice := self._choices[node.name]).in_float:
                recipe = self.recipes[node.name]
                choice.weights = choose_params(
                    self._constants[node.name]["w"],
                    recipe.weights,
                    method=recipe.weight_method,
                    percentile=recipe.percentile,
                    axis=-1 if recipe.per_channel else None,
                )

    def _choose_narrow_ranges(self) -> None:
        """Chooses 8-bit parameters for each 16-bit tensor that some layer reads in 8 bits."""
        for node in typed_graph(self.graph, self._choices).nodes:
            is_cast = node.kind == "requantize" and not (node.has_scale or node.shares_params_with)
            if is_cast and node.type.bits == 8 and (x := node.inputs[0]).name in self._choices:
                if x.origin.record.fixed_range and not x.origin.in_float:
                    params = spanning(QASYMM8_SIGNED, *x.origin.record.fixed_range)
                else:
                    params = self.ranges[x.origin.name].choose_params(QASYMM8_SIGNED)
                x.choice.narrow = Choice(params)

    def _choose_ranges_of_carries(self) -> None:
        """Gives a carry the fixed range of its next value, such as a tanh's, if that covers it."""
        for carry, after in successors(self.graph):
            fixed, (low, high) = after.record.fixed_range, self.ranges[carry.name].bounds
            choice = self._choices[carry.name]
            is_covered = fixed and fixed[0] <= low and high <= fixed[1]
            if fixed and is_covered and choice.result and not choice.in_float:
                choice.result = spanning(choice.result.qtype, *fixed)

    def _keep_within_limits(self) -> None:
        """Widens the few ranges that are so small that a runtime would fail on them."""
        nodes, found = typed_graph(self.graph, self._choices).nodes, dict[str, Quantization]()
        for node in nodes:
            if node.kind == "softmax":
                least = 2 * LEAST_SOFTMAX_STEP / node.options["beta"]
                _raise_scale(node.inputs[0].origin.choice, least)
        for node in nodes:
            inputs, result, weights, _ = params = quantization_of(node, found)
            if weights is not None:
                w = self._constants[node.name]["w"]
                weights = node.choice.weights = _fit_for_zeros(w, params)
            if _is_adjustable(node.choice) and node.gives_codes and not node.in_float:
                for target in TARGETS.values():
                    limit = target.limit_of(node.kind, inputs, weights, result)
                    if limit and limit.step >= limit.ratio * float(result.scale):
                        _raise_scale(node.choice, limit.step / min(0.99 * limit.ratio, 64))
            found[node.name] = quantization_of(node, found)


def _is_adjustable(choice: Choice) -> bool:
    return choice.result is not None and not choice.in_float


def _raise_scale(choice: Choice, least: float) -> None:
    if choice.result and not choice.in_float and float(choice.result.scale) < least:
        choice.result = choice.result._replace(scale=jnp.float32(least))


def successors(graph: NodeGraph) -> list[tuple[Node, Node]]:
    """Returns each carry of real numbers, with the node whose parameters its next value has."""
    found = (pair for node in graph.nodes if node.kind == "loop" for pair in carries_of(node))
    return [(carry, after.origin) for carry, after in found if carry.is_real]


def _at_most_bytes(qtype: QType) -> QType:
    return qtype if qtype.bits <= 8 else QASYMM8_SIGNED


@jax.jit
def _fit_for_zeros(w: jax.Array, params: Quantization) -> Any:
    """Returns the parameters of the weights, with a fitting scale for channels of only zeros."""
    return settle(w, jnp.zeros(w.shape[-1], np.float32), params)[0].weights
