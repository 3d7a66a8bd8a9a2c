"""The primitive of attention. native/operators/attention.h describes its operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.primitive import CudaKernel, Operation, tangent_of
from jaxquant.ops._attention import cuda
from jaxquant.ops.formats.quantized_cache import QuantizedCache, decode

# The score that `jax.nn.dot_product_attention` gives a hidden key.
FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))
# With at most this many query rows for each key head, reading keys and values takes most time.
FEW_ROWS = 8
_FLOATS = (0, 0)  # The (bits, block size) of keys or values that are not quantized.


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score.

    A visible key scores `product * scale + bias`, or with a `cap`, `tanh(product * scale) * cap +
    bias`. A hidden key scores `fill`. The arrays broadcast to the scores, with the keys last.
    """

    scale: Any
    cap: Any = None
    bias: Any = None
    mask: Any = None
    first: Any = 0  # Only the keys from `first` to `end` are visible.
    end: Any = np.iinfo(np.int32).max
    fill: float = FILL


def attend(
    query: jax.Array,
    key: Any,
    value: Any,
    scoring: Scoring,
    *,
    key_axes: tuple[int, int],
    choices: tuple[Any, Any] = (0, 0),
    dtype: Any,
    precision: str | None = None,
    with_log_total: bool = False,
) -> list[jax.Array]:
    """Gives the result of attention, and if asked the logarithm of each softmax's denominator.

    `key_axes` are those of the positions and of a stack, from which `choices` pick the keys and the
    values. Either of those may be a QuantizedCache.
    """
    ones, length = (1,) * query.ndim, key.shape[key_axes[0]]

    def laid_out(array: Any, dtype: Any) -> jax.Array:
        return jnp.asarray(array, dtype).reshape(jnp.shape(array) or ones)

    def pair(first: Any, second: Any, dtype: Any) -> jax.Array:
        if not any(isinstance(x, jax.Array) or np.ndim(x) for x in (first, second)):
            return jnp.asarray(np.array([first, second], dtype).reshape(*ones[1:], 2))
        return jnp.concatenate(
            jnp.broadcast_arrays(*(laid_out(x, dtype) for x in (first, second))), -1
        )

    def of_each_key(array: Any, absent: int, dtype: Any) -> jax.Array:
        given = laid_out(absent if array is None else array, dtype)
        return given if array is None else jnp.broadcast_to(given, (*given.shape[:-1], length))

    operands, options = reading_caches(
        [
            query,
            key,
            value,
            pair(*choices, np.int32),
            pair(scoring.scale, 1 if scoring.cap is None else scoring.cap, np.float32),
            pair(scoring.first, scoring.end, np.int32),
            of_each_key(scoring.mask, 1, np.uint8),
            of_each_key(scoring.bias, 0, np.float32),
        ]
    )
    return _operation(
        *operands,
        **options,
        key_axes=key_axes,
        has_cap=scoring.cap is not None,
        fill=scoring.fill,
        dtype=np.dtype(dtype),
        precision=precision,
        with_log_total=with_log_total,
    )


def reading_caches(operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the primitive's operands with the blocks of any caches, and the options for those."""
    arrays, formats = list(operands), []
    for index in 1, 2:
        is_cache = isinstance(given := operands[index], QuantizedCache)
        arrays[index] = given.blocks if is_cache else given
        formats.append((given.bits, given.block_size) if is_cache else _FLOATS)
    return arrays, {"formats": tuple(formats), "width": operands[2].shape[-1]}


def _batch_of(operands: Sequence[Any], key_axes: tuple[int, int]) -> Any:
    shapes = ([1 if i in key_axes else n for i, n in enumerate(x.shape[:-1])] for x in operands)
    return jnp.broadcast_shapes(*map(tuple, shapes))


def _chosen(stack: jax.Array, choice: jax.Array, axis: int) -> jax.Array:
    if stack.shape[axis] == 1:
        return stack
    choice = choice.clip(0, stack.shape[axis] - 1)
    if choice.size == 1:
        return jax.lax.dynamic_slice_in_dim(stack, choice.reshape(()), 1, axis)
    return jnp.take_along_axis(stack, choice, axis, mode="clip")


def _product(a: Any, b: Any, of_b: list[int], precision: str | None) -> jax.Array:
    """Contracts the last axis of `a` with one of `b`, and broadcasts their batch axes.

    `of_b` has an einsum label for each axis of `b`. The axes of `a` have the labels from 0 on, and
    the label `a.ndim` marks the axis of `b` that becomes the result's last.
    """
    last, dtype = a.ndim - 1, a.dtype if a.dtype == b.dtype else np.float32
    sizes = [dict(zip(axes, x.shape, strict=True)) for x, axes in ((a, range(a.ndim)), (b, of_b))]
    long = [{i: n for i, n in own.items() if n != 1 or i >= last} for own in sizes]
    kept = {i: n for i, n in sorted((long[0] | long[1]).items()) if i != last}
    a, b = (
        x.reshape(tuple(own.values())).astype(dtype) for x, own in zip((a, b), long, strict=True)
    )
    found = jnp.einsum(
        a,
        [*long[0]],
        b,
        [*long[1]],
        [*kept],
        precision=precision,
        preferred_element_type=np.float32,
    )
    return found.reshape(tuple(kept.get(i, 1) for i in (*range(last), last + 1)))


def _definition(
    *operands: jax.Array,
    key_axes: tuple[int, int],
    formats: tuple[tuple[int, int], ...],
    width: int,
    has_cap: bool,
    fill: float,
    dtype: np.dtype,
    precision: str | None,
    with_log_total: bool,
) -> list[jax.Array]:
    query, key, value, choices, factors, bounds, mask, bias = operands
    (positions, stack), last = key_axes, query.ndim - 1

    def floats(array: jax.Array, index: int, width: int) -> jax.Array:
        array = _chosen(array, choices[..., index : index + 1], stack)
        return array if formats[index] == _FLOATS else decode(array, *formats[index], width)

    def axes_with(of_positions: int, of_width: int) -> list[int]:
        return [*(of_positions if i == positions else i for i in range(last)), of_width]

    key, value = floats(key, 0, query.shape[-1]), floats(value, 1, width)
    scores = _product(query, key, axes_with(last + 1, last), precision) * factors[..., :1]
    scores = jnp.tanh(scores) * factors[..., 1:] if has_cap else scores
    places = jax.lax.broadcasted_iota(np.int32, (*(1,) * last, scores.shape[-1]), last)
    is_visible = (mask != 0) & (places >= bounds[..., :1]) & (places < bounds[..., 1:])
    scores = jnp.where(is_visible, scores + bias, np.float32(fill))
    weights = jax.nn.softmax(scores).astype(value.dtype)
    results = [_product(weights, value, axes_with(last, last + 1), precision).astype(dtype)]
    results += [jax.nn.logsumexp(scores, -1, keepdims=True)] if with_log_total else []
    batch = _batch_of(operands, key_axes)
    return [jnp.broadcast_to(result, (*batch, result.shape[-1])) for result in results]


def _sketch(*operands: Any, key_axes: Any, width: int, dtype: Any, **options: Any) -> Any:
    batch = _batch_of(operands, key_axes)
    return [((*batch, width), dtype), ((*batch, 1), np.float32)][: 1 + options["with_log_total"]]


def _attributes(key_axes: Any, formats: Any, has_cap: bool, fill: float, **_: Any) -> Any:
    return {"numbers": (*key_axes, *formats[0], *formats[1], int(has_cap)), "fill": fill}


def _gpu_work(operands: Sequence[Any], key_axes: Any, formats: Any, width: int) -> cuda.Work:
    batch, heads = (_batch_of(own, key_axes) for own in (operands, operands[1:4]))
    is_quantized = tuple(own != _FLOATS for own in formats)
    return cuda.Work(operands, batch, heads, operands[1].shape[key_axes[0]], width, is_quantized)


def _serves_on_gpu(
    *operands: Any, is_forced: bool, key_axes: Any, formats: Any, width: int, **_: Any
) -> bool:
    return cuda.serves(_gpu_work(operands, key_axes, formats, width), is_forced)


def _on_gpu(*operands: jax.Array, **options: Any) -> list[jax.Array]:
    work = _gpu_work(operands, options["key_axes"], options["formats"], options["width"])
    return cuda.attend(work, _sketch(*operands, **options), _attributes(**options))


_operation = Operation(
    "attention",
    _definition,
    sketch=_sketch,
    multiple_results=True,
    roles="#->#",
    attributes=_attributes,
    flattened=(1, 2),
    cuda_kernel=CudaKernel(_serves_on_gpu, _on_gpu),
)
_operation.define_jvp(tangent_of(_definition))
