"""From the ranges that calibration saw, to the parameters of each layer."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._convert.fitting import finished
from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._convert.ranges import Range
from jaxquant._convert.recipe import Recipe
from jaxquant._convert.scales import (
    NARROW,
    SMOOTHED,
    SMOOTHING,
    float_key,
    keys_of,
    quantization_of,
    weights_key,
)
from jaxquant._convert.smoothing import dense_readers, factors_of, with_smoothing
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._graph.limits import LEAST_SOFTMAX_STEP, limit_of
from jaxquant._graph.loops import carries_of
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED, QType
from jaxquant.ops._activations import spanning


@dataclasses.dataclass
class Choice:
    plan: Plan
    arrays: Sequence[Any]
    recipes: Mapping[str, Recipe]
    ranges: Mapping[str, Range]
    channels: Mapping[str, np.ndarray]  # the extremes of each channel of what is to be smoothed
    scales: dict[str, QParams]  # at first only the flags

    def complete(self, in_float: Container[str]) -> dict[str, QParams]:
        self._choose_results(in_float)
        self._choose_smoothing()
        self._constants = with_smoothing(self.plan, self.scales).constants(self.arrays)
        self._choose_weights()
        self._choose_narrow_ranges()
        self._choose_ranges_of_carries()
        self._keep_within_limits()
        return self.scales

    def _choose_results(self, in_float: Container[str]) -> None:
        has_wide = any(recipe.activations.bits > 8 for recipe in self.recipes.values())
        for node in self.plan.nodes:
            marks = [float_key(node)] * (node.name in in_float) + [node.name] * has_wide
            for key in keys_of(node, marks):
                qtype, fixed = self.recipes[node.name].activations, node.record.result_params
                if key == weights_key(node):
                    self.scales[key] = QParams(1)  # so that the keys are in the order of the layers
                elif key == node.name and isinstance(fixed, tuple):
                    self.scales[key] = spanning(qtype, *fixed)
                else:
                    qtype = (
                        _at_most_bytes(qtype)
                        if (node.kind, key) == ("embedding", node.name)
                        else qtype
                    )
                    self.scales[key] = self.ranges[node.name].choose_params(
                        qtype, node.kind != "input"
                    )

    def _choose_smoothing(self) -> None:
        smoothed = dense_readers(self.plan, self.recipes)
        constants = self.plan.constants(self.arrays) if smoothed else {}
        for node, readers in smoothed.items():
            matrices = [constants[x.name]["w"] for x in readers if x.name in self.scales]
            recipe, extremes = self.recipes[node.origin.name], self.channels[node.name]
            if matrices and node.origin.name in self.scales:
                factors = factors_of(extremes, matrices, recipe.smoothing or 0)
                self.scales[node.name + SMOOTHING] = QParams(factors, axis=-1)
                qtype = _at_most_bytes(recipe.activations)
                self.scales[node.name + SMOOTHED] = choose_params(extremes / factors, qtype)

    def _weights(self, node: Node) -> jax.Array:
        return self._constants[node.name]["w"]

    def _choose_weights(self) -> None:
        for node in self.plan.nodes:
            if weights_key(node) in self.scales:
                recipe = self.recipes[node.name]
                self.scales[weights_key(node)] = choose_params(
                    self._weights(node),
                    recipe.weights,
                    method=recipe.weight_method,
                    percentile=recipe.percentile,
                    axis=-1 if recipe.per_channel else None,
                )

    def _choose_narrow_ranges(self) -> None:
        own = {node.name for node in self.plan.nodes}
        for node in finished(self.plan, self.scales).nodes:
            if node.name.endswith(NARROW) and node.inputs[0].name in own:
                origin = node.inputs[0].origin
                fixed = origin.record.result_params
                self.scales[node.name] = (
                    spanning(QASYMM8_SIGNED, *fixed)
                    if isinstance(fixed, tuple) and not origin.runs_in_float
                    else self.ranges[origin.name].choose_params(QASYMM8_SIGNED)
                )

    def _choose_ranges_of_carries(self) -> None:
        """A carry that comes from a tanh, say, takes its codes as they are if they suffice."""
        for carry, after in successors(self.plan):
            fixed, (low, high) = after.record.result_params, self.ranges[carry.name].bounds
            if (
                isinstance(fixed, tuple)
                and carry.name in self.scales
                and fixed[0] <= low
                and high <= fixed[1]
            ):
                self.scales[carry.name] = spanning(self.scales[carry.name].qtype, *fixed)

    def _keep_within_limits(self) -> None:
        """Widens the few ranges that are so small that a runtime would fail on them."""
        nodes, found = finished(self.plan, self.scales).nodes, dict[str, Quantization]()
        for node in nodes:
            if node.kind == "softmax" and (source := node.inputs[0].origin.name) in self.scales:
                self._raise(source, 2 * LEAST_SOFTMAX_STEP / node.options["beta"])
        for node in nodes:
            params = quantization_of(node, found, self.scales)
            if params.weights is not None:
                weights = self.scales[weights_key(node)] = _fit_for_zeros(
                    self._weights(node), params
                )
                params = params._replace(weights=weights)
            if node.name in self.scales and node.gives_codes and not node.runs_in_float:
                limit = limit_of(node.kind, params.inputs, params.weights, params.result)
                if limit and limit.step >= limit.ratio * float(params.result.scale):
                    self._raise(node.name, limit.step / min(0.99 * limit.ratio, 64))
            found[node.name] = quantization_of(node, found, self.scales)

    def _raise(self, key: str, least: float) -> None:
        if float((params := self.scales[key]).scale) < least:
            self.scales[key] = params._replace(scale=jnp.float32(least))


def successors(plan: Plan) -> list[tuple[Node, Node]]:
    """Each carry of real numbers, and the node whose parameters its next value has."""
    found = (pair for node in plan.nodes if node.kind == "loop" for pair in carries_of(node))
    return [(carry, after.origin) for carry, after in found if carry.is_real]


def _at_most_bytes(qtype: QType) -> QType:
    return qtype if qtype.bits <= 8 else QASYMM8_SIGNED


@jax.jit
def _fit_for_zeros(w: jax.Array, params: Quantization) -> Any:
    return settle(w, jnp.zeros(w.shape[-1], np.float32), params)[0].weights
