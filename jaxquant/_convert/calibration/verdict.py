"""Puts into words what the search chose, why a model is poor, and what would mend it."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxquant._convert.calibration.search.search import POOR, Search, Trial
from jaxquant._convert.scales import is_measured
from jaxquant._graph.speeds import Precision
from jaxquant._recipe.recipe import Recipe

_FORMS = {
    Precision.INT16: "in 16 bits",
    Precision.DYNAMIC: "dynamic",
    Precision.FLOAT: "in float",
    Precision.FLOAT_WEIGHTS: "with float weights",
}


def _worst(search: Search, trial: Trial) -> int:
    """Returns the index of the worst whole result that falls short, or of the worst channel."""
    shortfalls = np.nan_to_num(search.wanted - trial.ratios)
    is_whole = np.array([x.channel is None for x in search.sample.criteria])
    return int(np.where(is_whole & (shortfalls > 0), shortfalls + 1e6, shortfalls).argmax())


def fault(search: Search, trial: Trial) -> str:
    index = _worst(search, trial)
    return f"{search.sample.criteria[index].description} comes out at {trial.ratios[index]:.1f} dB"


def summary(search: Search, best: Trial) -> str:
    """Returns one line that says what the search changed, and what that gained."""
    changes, index = best.changes, _worst(search, search.first)
    adjusted = changes.adjustments.values()
    remedies = {
        "equalized": sum(x.result_factors is not None for x in adjusted),
        "with corrected biases": sum(x.correction is not None for x in adjusted),
        "clipped": len(changes.limits.keys() - changes.precisions.keys()),
        "smoothed": len(changes.smoothed),
    }
    forms = collections.Counter(changes.precisions.values())
    counts = remedies | {words: forms[precision] for precision, words in _FORMS.items()}
    listed = [f"{count} {words}" for words, count in counts.items() if count]
    if changes.float_outputs or any(
        x.origin.name in changes.wide_results for x in best.graph.outputs
    ):
        listed.append("float results" if changes.float_outputs else "16-bit results")
    layers = sum(map(is_measured, best.graph.nodes))
    floor = search.floor[index]
    limit = (
        f" Its weights allow {floor:.1f} dB." if best.ratios[index] < search.wanted[index] else ""
    )
    if best is search.first:
        return f"In 8 bits, {fault(search, best)}.{limit}"
    return (
        f"In 8 bits, {fault(search, search.first)}. It reaches {best.ratios[index]:.1f} dB with, "
        f"of {layers} layers, {', '.join(listed)}.{limit}"
    )


def is_poor(search: Search, trial: Trial) -> bool:
    """Returns whether a model misses its goals, or is ruined whatever its weights allow."""
    return not trial.reaches(np.maximum(search.goals, np.minimum(search.wanted, POOR)))


def _without(recipe: Recipe, field: str) -> Recipe:
    """Returns the recipe with the default for a field, also in its overrides."""
    overrides = {
        pattern: own if own == "float" else {k: v for k, v in own.items() if k != field}
        for pattern, own in recipe.overrides.items()
    }
    kept: Any = {pattern: own for pattern, own in overrides.items() if own}
    return dataclasses.replace(recipe, overrides=kept, **{field: getattr(Recipe(), field)})


def _other_recipes(recipe: Recipe, costliest: str) -> Iterator[Recipe]:
    """Yields recipes that state less and less of what may be at fault, and then a float layer."""
    if recipe.activations is not None:
        yield dataclasses.replace(recipe, outputs="float")
    yield (recipe := _without(recipe, "activations"))
    yield (recipe := _without(_without(recipe, "weights"), "per_channel"))
    yield dataclasses.replace(recipe, overrides={**recipe.overrides, costliest: "float"})


def complaint(search: Search, trial: Trial, search_with: Callable[[Recipe], Search]) -> str:
    """Says what is poor, which layer costs the most, and which recipe is seen to do better."""
    in_codes = {name for name, choice in trial.choices.items() if not choice.in_float}
    totals = {
        name: costs.result[0] * (name in in_codes)
        + costs.weights[0]
        + costs.dynamic * trial.choices[name].is_dynamic
        for name, costs in search.costs_in(trial).items()
        if name in search.chooser.recipes
    }
    costliest = max(totals, key=totals.__getitem__)
    text = f"{fault(search, trial)}; the layer that costs the most is {costliest!r}."
    tried, index = [search.chooser.recipe], _worst(search, trial)
    for recipe in _other_recipes(search.chooser.recipe, costliest):
        if recipe not in tried:
            tried.append(recipe)
            other = search_with(recipe)
            if not is_poor(other, found := other.run()):
                return (
                    f"{text} Either train through simulate, or reach {found.ratios[index]:.1f} dB "
                    f"another way. Try {recipe.as_code()}"
                )
    return f"{text} No other types were seen to mend that, but training through simulate may"
