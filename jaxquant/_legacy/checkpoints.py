"""`migrate_checkpoint`, for Orbax checkpoints whose keys do not name their types."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxquant._recipe.options import CalibratedParams
from jaxquant._types.pytree import Pytree


def migrate_checkpoint(stored: Any, template: Any) -> Any:
    """Returns the arrays of an Orbax checkpoint of release 0.1.0 or 0.2.0, in a template's types.

    Such a checkpoint does not record its types, so the template must come from the same recipe.

    Args:
        stored: What Orbax restores without a template, which is nested dicts and lists.
        template: A tree like the one that was saved.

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
        if not isinstance(tree, Pytree):
            return jax.tree.map_with_path(
                lambda keys, x: (restore if isinstance(x, Pytree) else take)(
                    path + _names(keys), x
                ),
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
            f"the template lacks {'/'.join(next(iter(arrays)))}, which the checkpoint has"
        )
    return restored


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in path)
