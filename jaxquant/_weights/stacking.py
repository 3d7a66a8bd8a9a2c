"""`stack_weights`, which stacks the layers of a model for `scan`."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._tracing.functions import path_name
from jaxquant._types.stored import is_stored
from jaxquant._weights.views.of_weights import check_weights, decode
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import SHARD, PackedWeights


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
    return jax.tree.map_with_path(_stack, *trees, is_leaf=is_stored)


def _stack(path: Any, *given: Any) -> Any:
    name = f"the weight {path_name(path)!r}"
    if any(is_stored(w) and not _is_whole(w) for w in given):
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
    kinds = list(map(_kind_of, layers))
    distinct = list(dict.fromkeys(kinds))
    parts = tuple(
        jax.tree.map(
            lambda *leaves: jnp.stack(leaves),
            *(w for w, own in zip(layers, kinds, strict=True) if own == kind),
        )
        for kind in distinct
    )
    return (
        parts[0]
        if len(parts) == 1
        else MixedStack._unchecked(parts=parts, places=tuple(map(distinct.index, kinds)))
    )


def _is_whole(w: Any) -> bool:
    return isinstance(w, PackedWeights) and all(role != SHARD for role, _ in w.arrangement or ())


def _kind_of(w: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(w)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
