"""Applies the overrides of a recipe to the names of layers, or to the paths of weights."""

import dataclasses
import fnmatch
from collections.abc import Collection, Sequence

from jaxquant._recipe.recipe import Recipe


def by_name(
    recipe: Recipe, names: Sequence[str], noun: str, with_children: bool = False
) -> tuple[dict[str, Recipe], set[str]]:
    """Returns the recipe for each name, and the names that are to stay in float.

    Args:
        noun: What the names stand for, to word the error when an override matches none.
        with_children: Whether an override also applies to the paths below its own.
    """
    recipes = dict.fromkeys(names, dataclasses.replace(recipe, overrides={}))
    in_float = set()
    for pattern, override in recipe.overrides.items():
        if not (matches := covered(pattern, recipes, with_children)):
            raise ValueError(
                f"the override {pattern!r} matches no {noun}; the {noun}s are {', '.join(names)}"
            )
        for name in matches:
            if override == "float":
                in_float.add(name)
            else:
                in_float.discard(name)
                recipes[name] = dataclasses.replace(recipes[name], **override)
    return recipes, in_float


def covered(pattern: str, names: Collection[str], with_children: bool) -> list[str]:
    """Returns the names that an override applies to."""
    return matching(pattern, names) + (matching(f"{pattern}/*", names) if with_children else [])


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Returns `pattern` alone if it is a name, or else the names that match it, ignoring case."""
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
