"""Stacks the layers of a model for `scan`, and takes such stacks apart."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._tracing.functions import path_name
from jaxquant._types.stored import is_stored
from jaxquant._weights.views.of_weights import check_weights, decode
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import SHARD, PackedWeights, stack_of


def stack_weights(layers: Iterable[Any]) -> Any:
    """Stacks trees of one structure along a new first axis, as `jnp.stack` stacks arrays.

    The layers of a weight may be packed in different types, as in a Q4_K_M file. The stack is then
    a MixedStack. Stack weights before you shard them.

    Example:
        >>> small = quantize_weights(lambda w, x: x @ w, 127 * jnp.eye(2), jnp.ones(2))
        >>> dequantize_weights(stack_weights([{"w": small}] * 3))["w"].shape
        (3, 2, 2)
    """
    if isinstance(layers, dict) or not isinstance(layers, Iterable) or not (trees := list(layers)):
        raise TypeError(f"layers must be a list with a tree for each layer, got {layers!r:.80}")
    paths = [
        [path_name(path) for path, _ in jax.tree.leaves_with_path(x, is_stored)] for x in trees
    ]
    for index, own in enumerate(paths):
        if different := set(own) ^ set(paths[0]):
            raise ValueError(
                f"all layers must have the same keys, but only one of the layers 0 and {index} has "
                f"{min(different)!r}; take each layer's prefix off its names"
            )
    return jax.tree.map_with_path(_stack, *trees, is_leaf=is_stored)


def unstack_weights(tree: Any) -> list[Any]:
    """Returns a tree for each layer of stacked weights, which undoes `stack_weights`."""
    leaves, structure = jax.tree.flatten(tree, is_stored)
    layers = list(map(_layers_of, leaves))
    if len(counts := sorted(set(map(len, layers)))) > 1:
        raise ValueError(f"all weights in tree must have one number of layers, got {counts}")
    return [jax.tree.unflatten(structure, own) for own in zip(*layers, strict=True)]


def _layers_of(w: Any) -> list[Any]:
    check_weights("a weight in tree", w)
    if isinstance(w, MixedStack):
        parts = list(map(_layers_of, w.parts))
        return [
            parts[place][position] for place, position in zip(w.places, w.positions, strict=True)
        ]
    if not (stack := stack_of(w) if isinstance(w, PackedWeights) else np.shape(w)):
        raise ValueError(f"each weight in tree must be a stack that is not sharded, got {w!r:.200}")
    return [jax.tree.map(lambda leaf, i=i: leaf[i], w) for i in range(stack[0])]


def _stack(path: Any, *given: Any) -> Any:
    name = f"the weight {path_name(path)!r}" if path else "the weight"
    if any(is_stored(w) and not _is_unsharded(w) for w in given):
        raise TypeError(
            f"{name} must be arrays, or PackedWeights that are not sharded, got {given[0]}"
        )
    layers: list[Any] = [w if is_stored(w) else jnp.asarray(w) for w in given]
    for w in layers:
        check_weights(name, w)
    floats = [decode.eval_shape(w) if is_stored(w) else w for w in layers]
    if len(shapes := {w.shape for w in floats}) > 1:
        raise ValueError(f"{name} must have one shape in all layers, got {sorted(shapes)}")
    if not (dtypes := [like.dtype for w, like in zip(layers, floats, strict=True) if is_stored(w)]):
        return jnp.stack(layers)
    if len(set(dtypes)) > 1 or any(
        jnp.promote_types(w.dtype, dtypes[0]) != dtypes[0] for w in floats
    ):
        raise TypeError(
            f"{name} must have one dtype in all layers, got "
            f"{sorted({w.dtype.name for w in floats})}"
        )
    layers = [w if is_stored(w) else w.astype(dtypes[0]) for w in layers]
    types = list(map(_type_of, layers))
    distinct = list(dict.fromkeys(types))
    parts = tuple(
        jax.tree.map(
            lambda *leaves: jnp.stack(leaves),
            *(w for w, own in zip(layers, types, strict=True) if own == type_),
        )
        for type_ in distinct
    )
    return (
        parts[0]
        if len(parts) == 1
        else MixedStack._unchecked(parts=parts, places=tuple(map(distinct.index, types)))
    )


def _is_unsharded(w: Any) -> bool:
    return isinstance(w, PackedWeights) and all(role != SHARD for role, _ in w.arrangement or ())


def _type_of(w: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(w)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
