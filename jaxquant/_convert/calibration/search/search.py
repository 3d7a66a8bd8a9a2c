"""The search itself, which tries the free remedies first and then widens as little as it can."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxquant._convert.calibration.choosing import Changes, Chooser
from jaxquant._convert.calibration.sample import Sample
from jaxquant._convert.calibration.search import remedies
from jaxquant._convert.calibration.search.equalizing import equalize
from jaxquant._convert.calibration.search.sensitivity import Costs, measure_costs
from jaxquant._convert.calibration.search.widening import Step, Widening
from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.patterns.masks.fill_values import without_fills
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Choice, Choices
from jaxquant._graph.speeds import Precision
from jaxquant._graph.target import Target

# These are in decibels.
POOR = 10  # A channel must reach this ratio, or `min_snr` minus this if that is lower.
_NEAR_FLOOR = 3  # A model this near the ratio that its rounded weights allow is good enough.
_MARGIN = 3  # Once the search changes a model it aims this much higher, as other inputs do worse.
_LEAST_GAIN = 0.3  # A free remedy that gains less is not kept.
_USABLE = 20  # If 8-bit weights keep a model below this, the worst of them may stay floats.

_NEGLIGIBLE = 0.1  # Steps that together remove this share of the allowed error are left out.


class Trial(NamedTuple):
    """A model that the search has run, with the ratio of each of the sample's criteria."""

    changes: Changes
    graph: NodeGraph
    choices: Choices
    ratios: np.ndarray

    def reaches(self, goals: np.ndarray) -> bool:
        return bool((self.ratios >= goals).all())

    def excess(self, goals: np.ndarray) -> float:
        """Returns the sum, in decibels, of each criterion's error divided by its allowed error."""
        shortfalls = np.nan_to_num(goals - self.ratios).clip(-100, 100)
        return 10 * math.log10(np.power(10, shortfalls / 10).sum())


class Search:
    """Searches for one recipe. It calls `tick` for each model that it runs after the first.

    Attributes:
        first: The model that the recipe gives as it is.
        wanted: The ratio that each criterion of the sample should reach.
        floor: The ratios that the weights allow. They are infinite until the search needs them.
    """

    def __init__(
        self,
        chooser: Chooser,
        sample: Sample,
        target: Target,
        strict: bool,
        tick: Callable[[], Any],
    ) -> None:
        self.chooser, self.sample = chooser, sample
        self._target, self._strict, self._tick = target, strict, tick
        needs_min_snr, least = [x.needs_min_snr for x in sample.criteria], chooser.recipe.min_snr
        self.wanted = np.where(needs_min_snr, least, min(least - POOR, POOR))
        self.floor = np.full(len(needs_min_snr), np.inf)
        graph, choices = chooser.choose(Changes())
        self.first = Trial(Changes(), graph, choices, sample.measure(graph, choices))

    @property
    def goals(self) -> np.ndarray:
        """Returns the ratios that are good enough, which may be less than those that are wanted."""
        return np.minimum(self.wanted, self.floor - _NEAR_FLOOR)

    @property
    def _aims(self) -> np.ndarray:
        """Returns the ratios that a changed model should reach: the goals plus a margin."""
        return np.minimum(self.wanted + _MARGIN, self.floor - _NEAR_FLOOR / 2)

    @property
    def is_stated(self) -> bool:
        """Returns whether the recipe leaves nothing to search for."""
        return self.chooser.stated.keys() >= self.chooser.recipes.keys()

    @property
    def has_default_weights(self) -> bool:
        return all(recipe.weights.bits == 8 for recipe in self.chooser.recipes.values())

    def _has_poor_weights(self) -> bool:
        """Returns whether the default weights keep the model from being usable."""
        usable = np.minimum(self.wanted, _USABLE)
        is_limited = (self.first.ratios < usable) & (self.floor < usable + _NEAR_FLOOR)
        return self.has_default_weights and bool(is_limited.any())

    def _try(self, changes: Changes, chooser: Chooser | None = None) -> Trial:
        self._tick()
        graph, choices = (chooser or self.chooser).choose(changes)
        return Trial(changes, graph, choices, self.sample.measure(graph, choices))

    def _unrounded(self, adjustments: Mapping[str, Choice], float_weights: Any = ()) -> Trial:
        """Runs the model with no tensor rounded, in which only its weights give an error."""
        free = Chooser(self.chooser.seen, self.chooser.recipe)
        free.stated = {name: x for name, x in free.stated.items() if x == Precision.FLOAT_WEIGHTS}
        precisions = dict.fromkeys(free.recipes, Precision.FLOAT)
        precisions |= {node.name: Precision.FLOAT_WEIGHTS for node in float_weights}
        return self._try(Changes(precisions, adjustments=adjustments, float_outputs=True), free)

    def costs_in(self, trial: Trial) -> dict[str, Costs]:
        """Estimates how much each node's roundings add to the error of this model."""
        self._tick()
        aims, is_poor = np.clip(self._aims, 0, 100), trial.ratios < self._aims
        costs = measure_costs(trial.graph, trial.choices, self.sample, aims, is_poor)
        gains = self.sample.feedback_gains(trial.graph, trial.choices, trial.ratios)
        for name in gains.keys() & costs.keys():
            own, gain = costs[name], gains[name]
            costs[name] = own._replace(
                result=gain * own.result, dynamic=gain * own.dynamic, weights=gain * own.weights
            )
        return costs

    def run(self) -> Trial:
        """Returns the cheapest model that is accurate enough, or else the most accurate one."""
        chooser, first = self.chooser, self.first
        if first.reaches(self.wanted):
            return first
        self.floor = self._unrounded({}).ratios
        if self.is_stated or (first.reaches(self.goals) and not self._has_poor_weights()):
            return first
        widening = Widening(chooser, self._target, self._strict)
        # Where floats are faster anyway, there is no reason to save the 8-bit model.
        is_worth_saving = not widening.faster({})
        best = self._adjusted(first, equalize(chooser))
        if is_worth_saving and best.reaches(self._aims) and not self._has_poor_weights():
            return best
        costs = self.costs_in(best)
        best = self._adjusted(best, remedies.corrected_biases(chooser, best.changes, costs))
        kept: dict[Node, float] = {}
        if self._has_poor_weights() and not self._strict:
            kept = remedies.weights_to_keep(chooser, best.changes, costs, widening.may_change)
            self.floor = np.maximum(
                self.floor, self._unrounded(best.changes.adjustments, kept).ratios
            )
        if first.reaches(self.goals):
            return first
        in_bytes = best
        if is_worth_saving:
            best = self._if_better(
                best, limits=remedies.clipping_limits(chooser, best.choices, costs)
            )
            in_bytes = self._if_better(
                best, smoothed=remedies.norms_to_smooth(chooser, best.choices)
            )
            # The whole margin is no reason to leave 8 bits.
            if in_bytes.reaches((self.goals + self._aims) / 2):
                return in_bytes
        widened = self._widened((in_bytes if self._strict else best).changes, widening, costs, kept)
        if widened.reaches(self._aims):
            return widened
        return min(first, in_bytes, widened, key=lambda trial: trial.excess(self._aims))

    def _if_better(self, best: Trial, **more: Any) -> Trial:
        """Tries a further remedy, unless it is empty or not needed."""
        if not any(more.values()) or best.reaches(self._aims):
            return best
        trial = self._try(dataclasses.replace(best.changes, **more))
        return trial if trial.excess(self._aims) < best.excess(self._aims) - _LEAST_GAIN else best

    def _adjusted(self, best: Trial, adjustments: dict[str, Choice]) -> Trial:
        """Keeps adjustments that help the 8-bit model or its floor, if the floor stays high."""
        if all(best.changes.adjustments.get(name) is x for name, x in adjustments.items()):
            return best
        trial = self._try(dataclasses.replace(best.changes, adjustments=adjustments))
        floor, aims = self._unrounded(adjustments), self._aims
        gain = best.excess(aims) - trial.excess(aims)
        before, high = floor._replace(ratios=self.floor), aims + 2 * _MARGIN
        floor_gain = before.excess(aims) - floor.excess(aims)
        helps = gain > _LEAST_GAIN or (floor_gain > _LEAST_GAIN and not before.reaches(high))
        if not helps or not (floor_gain > -_LEAST_GAIN or floor.reaches(high)):
            return best
        self.floor = floor.ratios
        return trial

    def _needs_float_outputs(self) -> bool:
        """Returns whether even 16 bits are too few for the results."""

        def rounded(y: np.ndarray) -> np.ndarray:
            step = max(abs(without_fills(y, y)[0]).max(), 1e-30) / 2**14
            return np.round(y / step) * step

        found = {x.name: rounded(self.sample.tensors[x.name]) for x in self.sample.results}
        return not self._strict and bool((self.sample.ratios_of(found) < self._aims + POOR).any())

    def _widened(
        self,
        base: Changes,
        widening: Widening,
        costs: Mapping[str, Costs],
        kept: Mapping[Node, float],
    ) -> Trial:
        """Finds the fewest steps that reach the aims, by bisection over their order."""
        base = dataclasses.replace(base, float_outputs=self._needs_float_outputs())
        of_tensors = {
            node: (own.result.min() if node.name in base.limits else own.result[0], own.dynamic)
            for node in self.chooser.seen.graph.nodes
            if (own := costs.get(node.name))
        }
        steps, trials = widening.steps(of_tensors, kept), dict[Any, Trial]()

        def trial_of(taken: list[Step]) -> Trial:
            by_node = widening.faster(widening.precisions_after(taken, {}))
            if (key := frozenset(by_node.items())) not in trials:
                precisions = {node.name: precision for node, precision in by_node.items()}
                wide = widening.wide_results(by_node)
                trials[key] = self._try(
                    dataclasses.replace(base, precisions=precisions, wide_results=wide)
                )
            return trials[key]

        def suffices(count: int) -> bool:
            return trial_of(steps[:count]).reaches(self._aims)

        taken = steps[: bisect.bisect_left(range(len(steps)), True, key=suffices)]
        by_gain = sorted(taken, key=lambda step: step.gain)
        negligible = np.searchsorted(np.cumsum([step.gain for step in by_gain]), _NEGLIGIBLE)
        fewer = trial_of(by_gain[negligible:])
        return fewer if fewer.reaches(self._aims) else trial_of(taken)
