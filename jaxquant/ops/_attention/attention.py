"""`attention`, with the arguments of `jax.nn.dot_product_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import staged
from jaxquant._types.arguments import (
    ArrayLike,
    as_choice,
    as_flag,
    as_floats,
    as_int,
    as_integers,
    as_numbers,
    cast,
)
from jaxquant._types.qparams import Shape
from jaxquant.ops._attention.primitive import Scoring, attend
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.quantized_cache import QuantizedCache, check_cache


def attention(
    query: ArrayLike,
    key: ArrayLike | QuantizedCache,
    value: ArrayLike | QuantizedCache,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Computes `softmax(scale * query @ key.T + bias) @ value` for each head, in float32.

    It skips the keys that are hidden, and on the CPU never stores all the scores. The result has
    the query's dtype. A query that sees no key gets the mean of the values, as in JAX.

    Args:
        query: Floats of shape (B, T, N, H) or (T, N, H), for N heads of width H.
        key: Floats or a quantized cache, (B, S, K, H) or (S, K, H). K must divide N.
        value: The same, though its width may differ.
        bias: Floats that broadcast to (B, N, T, S).
        mask: Booleans that broadcast to that shape, and are true for the keys that a query sees.
        scale: One number. The default is `H ** -0.5`.
        is_causal: Whether query `i` sees only the keys up to `i`.
        query_seq_lengths: Integers of shape (B,). Queries from there on get zeros.
        key_value_seq_lengths: Integers of shape (B,). Keys from there on are hidden.
        local_window_size: How many keys a query sees before its own position and after it.
        implementation: None, "xla" or "cudnn", as in JAX. All give the same result here.
        return_residual: Whether to return also the logsumexp of the scores, of shape (B, T, N).

    Example:
        >>> ones, values = jnp.ones((3, 1, 1)), jnp.array([2.0, 4.0, 0.0]).reshape(3, 1, 1)
        >>> attention(ones, ones, values, is_causal=True).ravel().tolist()
        [2.0, 3.0, 2.0]
    """
    if implementation is not None:
        as_choice("implementation", implementation, ("xla", "cudnn"))
    queries = as_floats("query", query)
    keys, values = _as_floats_or_cache("key", key), _as_floats_or_cache("value", value)
    scores = _shape_of_scores(queries.shape, keys.shape, values.shape)
    factor = _as_reals("scale", queries.shape[-1] ** -0.5 if scale is None else scale)
    if factor.size != 1:
        raise ValueError(f"scale must be one number, got shape {factor.shape}")
    return _attention(
        queries,
        keys,
        values,
        None if bias is None else _checked_against_scores("bias", _as_reals("bias", bias), scores),
        None if mask is None else _checked_against_scores("mask", _as_mask(mask), scores),
        factor,
        _as_lengths("query_seq_lengths", query_seq_lengths, scores[0]),
        _as_lengths("key_value_seq_lengths", key_value_seq_lengths, scores[0]),
        reach=_as_reach(local_window_size, as_flag("is_causal", is_causal)),
        with_residual=as_flag("return_residual", return_residual),
    )


def _as_floats_or_cache(name: str, value: Any) -> Any:
    if not isinstance(value, QuantizedCache):
        return as_floats(name, value)
    check_cache(name, value)
    return value


def _as_reals(name: str, value: Any) -> jax.Array:
    return cast(as_numbers(name, value), np.float32)


def _as_mask(mask: Any) -> jax.Array:
    array = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if array.dtype != bool:
        raise TypeError(
            f"mask must be boolean, got {array.dtype}; pass a mask that is to be added as bias"
        )
    return jnp.asarray(array)


def _to_4d(shape: Shape) -> Shape:
    return (*(1,) * (4 - len(shape)), *shape)


def _shape_of_scores(query: Shape, key: Shape, value: Shape) -> Shape:
    for name, shape in ("query", query), ("key", key), ("value", value):
        if len(shape) not in (3, 4) or 0 in shape[-2 if name == "query" else -3 :]:
            raise ValueError(
                f"{name} must have the shape (batch, positions, heads, width), or that without its "
                f"batch, and some heads, keys and width, got {shape}"
            )
    (batch, rows, heads, width), (_, length, groups, _) = _to_4d(query), _to_4d(key)
    if _to_4d(key) != (batch, length, groups, width) or heads % groups:
        raise ValueError(
            f"key must have the batch and the width of query, {query}, and a number of heads that "
            f"divides its {heads}, got {key}"
        )
    if _to_4d(value)[:-1] != _to_4d(key)[:-1]:
        raise ValueError(f"value must have the shape of key, {key}, but for its width, got {value}")
    return batch, heads, rows, length


def _checked_against_scores(name: str, array: jax.Array, scores: Shape) -> jax.Array:
    pairs = zip(_to_4d(array.shape), scores, strict=False)
    if array.ndim > 4 or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"{name} must broadcast to (batch, heads, queries, keys), {scores}, got {array.shape}"
        )
    return array


def _as_lengths(name: str, value: Any, batch: int) -> jax.Array | None:
    if value is None:
        return None
    if (lengths := as_integers(name, value, np.int32)).shape != (batch,):
        raise ValueError(f"{name} must have the shape ({batch},), got {lengths.shape}")
    return lengths


def _as_reach(window: Any, is_causal: bool) -> tuple[int | None, int | None]:
    """Returns how many keys a query sees before and after its position, or None for all."""
    if window is None:
        return None, 0 if is_causal else None
    sizes = window if isinstance(window, tuple | list) else (window, window)
    if len(sizes) != 2:
        raise ValueError(f"local_window_size must be one integer or two, got {window!r}")
    # Positions plus such sizes fit in an int32.
    before, after = (min(max(as_int("local_window_size", n), -(2**30)), 2**30) for n in sizes)
    return before, min(after, 0) if is_causal else after


@staged("reach", "with_residual")
def _attention(
    query: jax.Array,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    scale: Any,
    query_lengths: Any,
    key_lengths: Any,
    *,
    reach: tuple[int | None, int | None],
    with_residual: bool,
) -> Any:
    # The primitive's axes are the stack, the batch, keys, queries, key heads and their groups.
    (batch, rows, heads, width), (_, length, groups, _) = _to_4d(query.shape), _to_4d(key.shape)

    def in_primitive_axes(array: Any) -> jax.Array:
        """Rearranges an array that broadcasts to (batch, heads, queries, keys)."""
        own = to_rank(array, 4).swapaxes(1, 2)
        split = (1, 1) if own.shape[2] == 1 else (groups, heads // groups)
        return own.reshape(1, own.shape[0], 1, own.shape[1], *split, own.shape[3])

    bias, mask = (x if x is None else in_primitive_axes(x) for x in (bias, mask))
    scoring = Scoring(scale.reshape(()), bias=bias, mask=mask)
    places = in_primitive_axes(jnp.arange(rows, dtype=np.int32)[:, None])
    end = scoring.end if reach[1] is None else places + reach[1] + 1
    if key_lengths is not None:
        end = jnp.minimum(end, in_primitive_axes(key_lengths.reshape(batch, 1, 1, 1)))
    if query_lengths is not None:
        is_real = places < in_primitive_axes(query_lengths.reshape(batch, 1, 1, 1))
        end = jnp.where(is_real, end, 0)
    result, *log_total = attend(
        query.reshape(1, batch, 1, rows, groups, heads // groups, width),
        key.reshape((1, batch, length, 1, groups, 1, width)),
        value.reshape((1, batch, length, 1, groups, 1, value.shape[-1])),
        scoring._replace(first=0 if reach[0] is None else places - reach[0], end=end),
        key_axes=(2, 0),
        dtype=query.dtype,
        precision="highest",
        with_log_total=with_residual,
    )
    result = result if query_lengths is None else jnp.where(is_real, result, 0)
    result = result.reshape(*query.shape[:-1], value.shape[-1])
    residuals = (jax.lax.stop_gradient(x).reshape(query.shape[:-1]) for x in log_total)
    return (result, next(residuals).astype(query.dtype)) if with_residual else result
