"""Applies the overrides of a recipe to the names of layers, or to the paths of weights."""

import dataclasses
import fnmatch
from collections.abc import Collection, Sequence

from jaxquant._recipe.recipe import Recipe


def by_name(recipe: Recipe, names: Sequence[str]) -> tuple[dict[str, Recipe], set[str]]:
    """Returns the recipe for each named layer, and the layers that are to stay in float."""
    recipes = dict.fromkeys(names, dataclasses.replace(recipe, overrides={}))
    in_float = set()
    for pattern, override in recipe.overrides.items():
        if not (matches := matching(pattern, recipes)):
            raise ValueError(
                f"the override {pattern!r} matches no layer; the layers are {', '.join(names)}"
            )
        for name in matches:
            if override == "float":
                in_float.add(name)
            else:
                in_float.discard(name)
                recipes[name] = dataclasses.replace(recipes[name], **override)
    return recipes, in_float


def covered(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the names that a pattern matches, and the paths below them."""
    return matching(pattern, names) + matching(f"{pattern}/*", names)


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Returns `pattern` alone if it is a name, or else the names that match it, ignoring case."""
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
