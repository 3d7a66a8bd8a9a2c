"""Chooses the parameters of each layer from the ranges that calibration saw."""

import collections
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._convert.adjustments import factors_of_tensors, with_adjustments
from jaxquant._convert.calibration.ranges import Range
from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node, weights_key
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choice, Choices, is_in_float, is_measured, needs_result
from jaxquant._convert.smoothing import dense_readers, factors_of, with_smoothing
from jaxquant._convert.state import states_of
from jaxquant._convert.typed import quantization_of
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._graph.limits import LEAST_SOFTMAX_STEP
from jaxquant._graph.loops import carries_of
from jaxquant._graph.pair_sums import greatest_pair_sums
from jaxquant._graph.speeds import Precision
from jaxquant._graph.target import DEFAULT_TARGET, TARGETS
from jaxquant._recipe.overrides import by_name
from jaxquant._recipe.recipe import DYNAMIC, Recipe
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM16, QType
from jaxquant.ops._elementwise.activations import spanning

# The search widens a 16-bit range by this factor, for values that calibration did not see.
_HEADROOM = 2
_LEAST_COLUMNS = 4  # LiteRT refuses weights in blocks that have fewer columns.


class Observations(NamedTuple):
    """What the batches showed of a function. Nodes are known by their names."""

    graph: NodeGraph  # Its nodes hold their constants.
    ranges: Mapping[str, Range]
    channels: Mapping[str, np.ndarray]  # the least and the greatest value of each channel
    masked: Set[str]  # the nodes that meet the fill values of a mask, and so must run in float
    fills: Set[str]  # the nodes whose tensors may hold such values


@dataclasses.dataclass(frozen=True)
class Changes:
    """What the search changes beyond the recipe, by the name of the node.

    Attributes:
        precisions: The forms that are more precise than 8 bits. For a node that has only one form,
            such as an input, INT16 gives the width of its result.
        wide_results: The nodes in float whose results get 16 bits where they are quantized.
        limits: The magnitudes at which 8-bit ranges are clipped.
        adjustments: The factors of equalization and the corrections of biases.
        smoothed: The normalizations that dense layers read through a smoothed copy.
        float_outputs: Whether the results stay floats.
    """

    precisions: Mapping[str, Precision] = dataclasses.field(default_factory=dict)
    wide_results: Set[str] = frozenset()
    limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    adjustments: Mapping[str, Choice] = dataclasses.field(default_factory=dict)
    smoothed: Set[str] = frozenset()
    float_outputs: bool = False


def overridable(graph: NodeGraph) -> list[str]:
    """Returns the names of the layers that an override may name."""
    return [x.name for x in graph.nodes if x.is_real and (x.holds_ids or not x.keeps_params)]


def recipes_by_layer(recipe: Recipe, graph: NodeGraph) -> tuple[dict[str, Recipe], set[str]]:
    """Returns each layer's own recipe, and the layers to leave in float."""
    recipes, in_float = by_name(recipe, overridable(graph))
    if recipe.max_bits is not None:
        raise ValueError(
            f"for calibrate, max_bits must be None, got {recipe.max_bits}; only "
            "jaxquant.quantize_weights takes that field"
        )
    for own in (recipe, *recipes.values()):
        if isinstance(own.weights, str):
            raise ValueError(
                f"for calibrate, weights must be a width or a QType, got {own.weights!r}; only "
                "jaxquant.quantize_weights takes GGUF's types"
            )
        may_have_blocks = own.activations == DYNAMIC and own.weights == Recipe(weights=4).weights
        if own.block_size is not None and not may_have_blocks:
            raise ValueError(
                f"for calibrate, block_size must be None, got {own.block_size}: a Model has blocks "
                'only with weights=4 and activations="dynamic". jaxquant.quantize_weights takes '
                "any."
            )
    return recipes, in_float


def may_be_dynamic(node: Node, recipe: Recipe) -> bool:
    """Returns whether runtimes have a fast product that quantizes the node's input.

    They have none for a depthwise layer, and treat a convolution with one scale in different ways.
    """
    has_many_scales = recipe.per_channel and node.shape[-1] > 1
    return (
        node.is_product
        and node.record.has_weights
        and not node.is_depthwise
        and (node.kind == "dense" or has_many_scales)
    )


class Chooser:
    """Chooses the parameters that a recipe gives, with any changes that the search makes.

    Attributes:
        recipes: The recipe of each layer.
        stated: The form of each layer that the recipe or a mask decides, and the search must keep.
    """

    def __init__(self, seen: Observations, recipe: Recipe) -> None:
        self.seen, self.recipe = seen, recipe
        self.recipes, in_float = recipes_by_layer(recipe, seen.graph)
        self.stated = {
            name: Precision.DYNAMIC if own.activations == DYNAMIC else Precision.INT8
            for name, own in self.recipes.items()
            if own.activations is not None
        } | dict.fromkeys({*in_float, *seen.masked}, Precision.FLOAT_WEIGHTS)
        self._is_all_float = in_float >= self.recipes.keys()

    def choose(self, changes: Changes) -> tuple[NodeGraph, Choices]:
        """Returns the graph with the options that it then has, and the choice for each node."""
        graph, self._changes = self.seen.graph, changes
        has_floats = self.recipe.gives_floats or changes.float_outputs
        self.graph = graph._replace(
            options=dataclasses.replace(graph.options, float_outputs=has_floats)
        )
        self._precisions = collections.defaultdict(lambda: Precision.INT8, changes.precisions)
        self._precisions.update(self.stated)
        self._choices = {
            x.name: dataclasses.replace(changes.adjustments.get(x.name, Choice()))
            for x in graph.nodes
        }
        self._choose_ranges()
        is_wide = any(self._type_of(name).bits > 8 for name in self.recipes)
        for node in graph.nodes:
            self._choose_result(node, is_wide)
        adjusted = with_adjustments(graph, self._choices)
        self._choose_smoothing(adjusted)
        self._constants = with_smoothing(adjusted, self._choices)[0].constants(())
        self._choose_weights()
        self._choose_narrow_ranges()
        self._choose_ranges_of_carries()
        self._keep_within_limits()
        return self.graph, self._choices

    def _is_widened(self, name: str) -> bool:
        return self._precisions[name] == Precision.INT16 or name in self._changes.wide_results

    def _type_of(self, name: str) -> QType:
        return QSYMM16 if self._is_widened(name) else self.recipes[name].codes_type

    def _choose_ranges(self) -> None:
        """Derives the ranges of the tensors that the search equalizes or clips."""
        self.ranges = dict(self.seen.ranges)
        for name, factors in factors_of_tensors(self.graph, self._choices).items():
            if name in self.ranges:
                extremes = self.seen.channels[name] / factors
                self.ranges[name] = self.ranges[name].with_bounds(extremes.min(), extremes.max())
        for name, limit in self._changes.limits.items():
            if self._precisions[name] == Precision.INT8 and not self._is_widened(name):
                bounds = np.clip(self.ranges[name].bounds, -limit, limit)
                self.ranges[name] = self.ranges[name].with_bounds(*bounds)

    def _choose_result(self, node: Node, has_16_bit_layers: bool) -> None:
        choice, precision = self._choices[node.name], self._precisions[node.name]
        choice.in_float = is_in_float(node, precision >= Precision.DYNAMIC)
        if precision == Precision.FLOAT_WEIGHTS:
            choice.correction = None
            choice.takes_floats = node.kind == "input" and not self._is_all_float
        if precision == Precision.DYNAMIC:
            choice.is_dynamic = may_be_dynamic(node, self.recipes[node.name])
        if needs_result(node, choice.in_float):
            qtype, seen = self._type_of(node.name), self.ranges[node.name]
            if node.kind == "embedding" and not choice.in_float:
                qtype = _at_most_bytes(qtype)
            elif self._is_widened(node.name):
                seen = seen.with_bounds(*(_HEADROOM * bound for bound in seen.bounds))
            choice.result = seen.choose_params(qtype, node.kind != "input")
        elif has_16_bit_layers and is_measured(node) and node.record.fixed_range:
            choice.result = spanning(self._type_of(node.name), *node.record.fixed_range)

    def _choose_smoothing(self, graph: NodeGraph) -> None:
        recipes = self.recipes | {
            name: dataclasses.replace(self.recipes[name], smoothing=0.5)
            for name in self._changes.smoothed
        }
        smoothed = dense_readers(graph, recipes)
        constants = graph.constants(()) if smoothed else {}
        for node, readers in smoothed.items():
            matrices = [
                constants[x.name]["w"] for x in readers if not self._choices[x.name].in_float
            ]
            recipe, extremes = recipes[node.origin.name], self.seen.channels[node.name]
            if matrices and _is_adjustable(self._choices[node.origin.name]):
                factors = factors_of(extremes, matrices, recipe.smoothing or 0)
                params = choose_params(extremes / factors, _at_most_bytes(recipe.codes_type))
                choice = self._choices[node.name]
                choice.factors, choice.smoothed = QParams(factors, axis=-1), Choice(params)

    def _choose_weights(self) -> None:
        for node in self.graph.nodes:
            choice, is_table = self._choices[node.name], node.kind == "embedding"
            if choice.in_float:  # Gains are too few to be worth rounding.
                is_wanted = self._precisions[node.name] != Precision.FLOAT_WEIGHTS
                is_quantized = is_wanted and (is_table or (node.is_product and node.weights_shape))
            else:
                is_quantized = node.record.has_weights
            if is_quantized:
                recipe = self.recipes[node.name]
                size, shape = recipe.block_size, node.weights_shape
                has_blocks = (
                    size
                    and choice.in_float
                    and may_be_dynamic(node, recipe)
                    and node.kind == "dense"
                    and shape[0] % size == 0
                    and shape[0] > size
                    and shape[1] >= _LEAST_COLUMNS
                )
                choice.weights = choose_params(
                    self._constants[node.name][weights_key(node.kind)],
                    recipe.weights,
                    method=recipe.weight_method,
                    percentile=recipe.percentile,
                    axis=(0 if is_table or has_blocks else -1) if recipe.per_channel else None,
                    block_size=size if has_blocks else None,
                )
                self._limit_pair_sums(node, choice)

    def _limit_pair_sums(self, node: Node, choice: Choice) -> None:
        """Coarsens the scales of a product's weights as the target's fastest kernels need."""
        limit = TARGETS[self.graph.options.target or DEFAULT_TARGET].max_pair_sum
        params = choice.weights
        takes_bytes = choice.is_dynamic or (
            not choice.in_float and self._type_of(node.name).bits <= 8
        )
        is_limited = node.kind in ("dense", "conv") and not node.is_depthwise and takes_bytes
        if (
            limit
            and is_limited
            and params
            and params.qtype.symmetric
            and 2 * params.qtype.qmax > limit
        ):
            # Rounding two weights adds up to 1 to their sum.
            least = greatest_pair_sums(self._constants[node.name]["w"]) / np.float32(limit - 1)
            scale = jnp.maximum(params.scale, least if params.scale.ndim else least.max())
            choice.weights = params._replace(scale=scale)

    def _choose_narrow_ranges(self) -> None:
        """Chooses 8-bit parameters for each 16-bit tensor that some layer reads in 8 bits."""
        for node in typed_graph(self.graph, self._choices).nodes:
            is_cast = node.kind == "requantize" and not (node.has_scale or node.shares_params_with)
            if not is_cast or node.type.bits != 8:
                continue
            if (x := node.inputs[0]).kind == "quantize":
                x = x.inputs[0]
            if x.name in self._choices:
                if x.origin.record.fixed_range and not x.origin.in_float:
                    params = spanning(QASYMM8_SIGNED, *x.origin.record.fixed_range)
                else:
                    params = self.ranges[x.origin.name].choose_params(QASYMM8_SIGNED)
                x.choice.narrow = Choice(params)

    def _choose_ranges_of_carries(self) -> None:
        """Gives a carry or state the fixed range of its next value, if that range covers it."""
        for carry, after in (*carry_successors(self.graph), *state_successors(self.graph)):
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
            if weights is not None and not node.in_float:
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


def carry_successors(graph: NodeGraph) -> list[tuple[Node, Node]]:
    """Returns each carry of real numbers, with the node whose parameters its next value has."""
    found = (pair for node in graph.nodes if node.kind == "loop" for pair in carries_of(node))
    return [(carry, after.origin) for carry, after in found if carry.is_real]


def state_successors(graph: NodeGraph) -> list[tuple[Node, Node]]:
    """Returns each float state input, paired with the node that gives its next value."""
    return [
        (x.input, graph.outputs[x.result].origin) for x in states_of(graph) if is_measured(x.input)
    ]


def _at_most_bytes(qtype: QType) -> QType:
    return qtype if qtype.bits <= 8 else QASYMM8_SIGNED


@jax.jit
def _fit_for_zeros(w: jax.Array, params: Quantization) -> Any:
    """Returns the parameters of the weights, with a fitting scale for channels of only zeros."""
    return settle(w, jnp.zeros(w.shape[-1], np.float32), params)[0].weights
