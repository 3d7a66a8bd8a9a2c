"""Checks the batches of `quantize_weights`, and makes a call of each."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import is_concrete
from jaxquant._weights.call import FlatCall, is_traced


def as_calls(example: FlatCall, batches: Any) -> list[FlatCall]:
    """Returns a call for each batch. If `fn` has one argument, a batch may be just that."""
    (weights, *args), _ = example.arguments()
    if not isinstance(batches, Iterable) or isinstance(batches, dict | str):
        raise TypeError(f"batches must be an iterable of tuples, got {type(batches).__name__}")
    calls = [
        FlatCall.of(example.fn, weights, *_as_arguments(f"batch {index}", batch, args))
        for index, batch in enumerate(batches)
    ]
    if not calls:
        raise ValueError("batches must not be empty; leave them out to round without data")
    if not all(is_concrete(leaf) for call in calls for leaf in call.leaves):
        raise TypeError("with batches, quantize_weights cannot run under jit, vmap or grad")
    return calls


def _as_arguments(name: str, batch: Any, args: list[Any]) -> list[Any]:
    """Returns a batch as arguments like `args`. Lists of numbers become arrays."""
    is_whole = isinstance(batch, tuple | list) and len(batch) == len(args)
    is_alone = len(args) == 1 and not (is_whole and _is_like(batch[0], args[0]))
    if not (is_whole or is_alone):
        size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"{name} must be a tuple of the {len(args)} arguments that fn takes after its weights, "
            f"got {type(batch).__name__}{size}"
        )

    def as_leaf(like: Any, leaf: Any) -> Any:
        if not is_traced(like):
            return leaf
        array = jnp.asarray(leaf)
        if array.ndim != like.ndim:
            raise ValueError(f"got shape {array.shape} where the example has {like.shape}")
        if jnp.issubdtype(like.dtype, jnp.floating):
            return array.astype(jax.dtypes.canonicalize_dtype(like.dtype))
        return array

    try:
        return jax.tree.map(as_leaf, args, [batch] if is_alone else list(batch))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be like the example arguments: {error}") from None


def _is_like(value: Any, example: Any) -> bool:
    """Returns whether a value has an example's rank, or its structure if that is no array."""
    if is_traced(example):
        return not isinstance(value, dict) and np.ndim(value) == example.ndim
    structure: Any = jax.tree.structure(value)
    return structure == jax.tree.structure(example)
