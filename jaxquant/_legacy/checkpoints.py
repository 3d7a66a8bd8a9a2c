"""`migrate_checkpoint`, for Orbax checkpoints whose keys do not name their types."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxquant._legacy.scales import MARKERS
from jaxquant._recipe.options import CalibratedParams
from jaxquant._recipe.overrides import by_name, matching
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.pytree import Pytree
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED


def migrate_checkpoint(stored: Any, template: Any) -> Any:
    """Returns the arrays of an Orbax checkpoint of release 0.1.0 or 0.2.0, in a template's types.

    Such a checkpoint does not record its types, so the template must come from the same recipe.

    Args:
        stored: What Orbax restores without a template, which is nested dicts and lists.
        template: A tree like the one that was saved. For scales, it may hold just their Recipe.

    Raises:
        ValueError: If the two differ in their keys, or an array in its shape or dtype.
    """
    arrays = {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}

    def take(path: tuple[str, ...], like: Any) -> Any:
        array = arrays.pop(path, None)
        came, fits = (
            None if x is None else (np.shape(x), jnp.result_type(x).name) for x in (array, like)
        )
        if came != fits:
            raise ValueError(
                f"at {'/'.join(path)}, the template has {fits}, but the checkpoint {came}"
            )
        return jnp.asarray(array) if isinstance(like, jax.Array | jax.ShapeDtypeStruct) else array

    def restore(path: tuple[str, ...], tree: Any) -> Any:
        if isinstance(tree, Recipe):
            keys = dict.fromkeys(x[-2] for x in arrays if x[:-2] == path and len(x) > 1)
            return {
                key: _as_params(
                    key, tree, *(arrays.pop((*path, key, x), None) for x in QParams._leaves)
                )
                for key in keys
            }
        if jax.tree_util.all_leaves([tree]):
            return take(path, tree)
        if not isinstance(tree, Pytree):
            return jax.tree.map_with_path(
                lambda keys, x: restore(path + _names(keys), x),
                tree,
                is_leaf=lambda x: isinstance(x, Pytree),
            )
        for marker in tree.options.stated() if isinstance(tree, CalibratedParams) else ():
            for leaf in tree._leaves:
                arrays.pop((*path[:-1], marker, leaf), None)
        return tree._replace(**{x: restore((*path, x), getattr(tree, x)) for x in tree._leaves})

    restored = restore((), template)
    if arrays:
        raise ValueError(
            f"the template lacks {'/'.join(next(iter(arrays)))}, which the checkpoint has; for "
            "scales whose keys differ from today's, give their Recipe as the template"
        )
    return restored


def _as_params(key: str, recipe: Recipe, scale: Any, zero_point: Any) -> QParams:
    """Returns an entry of scales, with the type that the releases chose for it by this recipe."""
    name, _, suffix = key.rpartition("/")
    if suffix not in ("weights", "float", "narrow", "smoothing", "smoothed"):
        name = key
    overrides = {pattern: x for pattern, x in recipe.overrides.items() if matching(pattern, [name])}
    own = by_name(dataclasses.replace(recipe, overrides=overrides), [name])[0][name]
    qtype = own.weights if suffix == "weights" else own.codes_type
    is_in_bytes = suffix == "smoothed" or re.fullmatch(r"embedding_\d+", key)
    if key in MARKERS or suffix in ("narrow", "smoothing") or (is_in_bytes and qtype.bits > 8):
        qtype = QASYMM8_SIGNED
    return QParams(scale, zero_point, qtype, axis=-1 if np.ndim(scale) else None)


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in path)
