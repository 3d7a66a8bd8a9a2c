"""Puts into words what the search chose, why a model is poor, and what would mend it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxquant._convert.calibration.search.search import POOR, Search, Trial
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.typed import TypedNode
from jaxquant._graph.speeds import Precision
from jaxquant._recipe.recipe import Recipe

_MAX_NAMES = 3  # The summary names the layers of a change if they are this few.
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
    """Names the worst result or channel of a model, with its signal-to-noise ratio."""
    index = _worst(search, trial)
    return f"{search.sample.criteria[index].description} comes out at {trial.ratios[index]:.1f} dB"


def _counted(names: Sequence[str], words: str) -> str:
    listed = f" ({', '.join(names)})" if len(names) <= _MAX_NAMES else ""
    return f"{len(names)} {words}{listed}"


def summary(search: Search, best: Trial) -> str:
    """Returns one line that says what the search changed, and what that gained."""
    changes, index = best.changes, _worst(search, search.first)
    text = f"In 8 bits, {fault(search, search.first)} on the sample."
    if best is not search.first:
        adjusted, forms = changes.adjustments.items(), changes.precisions.items()
        layers = {
            "equalized": [name for name, x in adjusted if x.result_factors],
            "with a corrected bias": [name for name, x in adjusted if x.correction],
            "clipped": sorted(changes.limits.keys() - changes.precisions.keys()),
            "smoothed": sorted(changes.smoothed),
            **{words: [name for name, x in forms if x == form] for form, words in _FORMS.items()},
        }
        listed = ", ".join(_counted(names, words) for words, names in layers.items() if names)
        typed = typed_graph(best.graph, best.choices)
        takes, gives = (
            " and ".join(dict.fromkeys(_words_for(x) for x in nodes))
            for nodes in ([x for x in typed.nodes if x.kind == "input"], typed.outputs)
        )
        text += (
            f" It now reaches {best.ratios[index]:.1f} dB. Changed layers: {listed or 'none'}. "
            f"The model takes {takes}, and gives {gives}."
        )
    if best.ratios[index] < search.wanted[index]:
        text += (
            f" That misses the goal of {search.wanted[index]:g} dB; the rounded weights alone "
            f"limit it to {search.floor[index]:.1f} dB."
        )
    return text


def _words_for(node: TypedNode) -> str:
    return f"{node.type.bits}-bit codes" if node.gives_codes else np.dtype(node.dtype).name


def is_poor(search: Search, trial: Trial) -> bool:
    """Returns whether a model misses its goals, or is below `POOR` however poor its weights are."""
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
    """Yields recipes to suggest: ever fewer stated types, and last one layer in float."""
    if recipe.activations is not None:
        yield dataclasses.replace(recipe, outputs="float")
    # A Model has blocks only with dynamic activations, so both fields are dropped together.
    yield (recipe := _without(_without(recipe, "activations"), "block_size"))
    yield (recipe := _without(_without(recipe, "weights"), "per_channel"))
    yield dataclasses.replace(recipe, overrides={**recipe.overrides, costliest: "float"})


def complaint(search: Search, trial: Trial, search_with: Callable[[Recipe], Search]) -> str:
    """Returns a warning that names the poor result, the costliest layer, and a better recipe."""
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
                    f"{text} You can train through simulate, or reach {found.ratios[index]:.1f} dB "
                    f"with another recipe. Try {recipe.as_code()}"
                )
    return f"{text} No other types were seen to mend that, but training through simulate may"
