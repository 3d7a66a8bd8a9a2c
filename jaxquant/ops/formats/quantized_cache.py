"""QuantizedCache, which holds keys or values as blocks of codes along their last axis."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.primitive import refusing_gradients
from jaxquant._types.pytree import Pytree
from jaxquant._types.qparams import Shape
from jaxquant.ops.formats.no_array import NoArray

_SCALE_BYTES = 2
_without_gradient = refusing_gradients(
    "a quantized cache holds integers, which have no gradient. Train with a cache of floats, "
    "or pass what is written through jax.lax.stop_gradient."
)


class QuantizedCache(Pytree, NoArray):
    """The pytree that `quantize_cache` returns for an array. `np.asarray` gives its floats.

    `blocks` has the array's axes, but its last one holds bytes. docs/storage.md gives their format.
    """

    _leaves = ("blocks",)
    _static = ("bits", "block_size", "width", "float_dtype")

    blocks: jax.Array
    bits: int
    block_size: int
    width: int
    float_dtype: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a QuantizedCache comes from jaxquant.quantize_cache")

    def _type_name(self) -> str:
        return f"{self.bits}_bits_in_{self.block_size}"

    @property
    def shape(self) -> Shape:
        return (*self.blocks.shape[:-1], self.width)

    @property
    def ndim(self) -> int:
        return self.blocks.ndim

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.float_dtype)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(decoded(self), dtype, copy=copy)

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.blocks, "shape") else self.blocks
        return f"QuantizedCache({self.float_dtype}{shape}, bits={self.bits})"

    def reshape(self, shape: Shape) -> "Self | jax.Array":
        """Reshapes the blocks, or gives floats if the new last axis would cut one."""
        width = shape[-1] if shape else 0
        are_whole = width > 0 and self.width % self.block_size == width % self.block_size == 0
        if width != self.width and not are_whole:
            return decoded(self).reshape(shape)
        length = row_bytes(width, self.bits, self.block_size)
        return self._replace(blocks=self.blocks.reshape(*shape[:-1], length), width=width)

    def transpose(self, order: Sequence[int]) -> "Self | jax.Array":
        """Transposes the blocks, or gives floats if the last axis moves."""
        if order[-1] != self.ndim - 1:
            return decoded(self).transpose(order)
        return self._replace(blocks=self.blocks.transpose(order))


def row_bytes(width: int, bits: int, block_size: int) -> int:
    return -(-width // block_size) * (_SCALE_BYTES + block_size * bits // 8)


def check_cache(name: str, cache: QuantizedCache) -> None:
    """Checks the dtype and shape of a cache's blocks, which `jax.tree.map` can change."""
    blocks, length = cache.blocks, row_bytes(cache.width, cache.bits, cache.block_size)
    if getattr(blocks, "dtype", None) != np.uint8 or blocks.shape[-1:] != (length,):
        came = f"{blocks.dtype}{blocks.shape}" if hasattr(blocks, "dtype") else repr(blocks)
        raise ValueError(f"the blocks of {name} must be uint8 with {length} to a row, got {came}")


def encoded(floats: jax.Array, bits: int, block_size: int) -> QuantizedCache:
    blocks = _encode(_without_gradient(floats), bits, block_size)
    fields = {"width": floats.shape[-1], "float_dtype": floats.dtype.name}
    return QuantizedCache._unchecked(blocks=blocks, bits=bits, block_size=block_size, **fields)


def encoded_like(cache: QuantizedCache, value: Any) -> QuantizedCache:
    """Brings floats, or another cache, to the format of `cache`."""
    form = cache.bits, cache.block_size
    is_alike = isinstance(value, QuantizedCache) and (value.bits, value.block_size) == form
    return value if is_alike else encoded(jnp.asarray(decoded(value)), *form)


def decoded(value: Any) -> Any:
    """Returns the floats of a cache, and any other value as it is."""
    if not isinstance(value, QuantizedCache):
        return value
    return decode(value.blocks, value.bits, value.block_size, value.width).astype(value.dtype)


def _rotated(blocks: jax.Array) -> jax.Array:
    """Applies a Hadamard transform, which is its own inverse, to spread a block's outliers."""
    size = blocks.shape[-1]
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return jnp.matmul(blocks, np.float32(np.divide(signs, size**0.5)), precision="highest")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(floats: jax.Array, bits: int, block_size: int) -> jax.Array:
    *lead, width = floats.shape
    padding = [(0, 0)] * len(lead) + [(0, -width % block_size)]
    blocks = jnp.pad(floats.astype(np.float32), padding).reshape(-1, block_size)
    # Fused with a padding or a concatenation before it, XLA's code for a GPU stores wrong scales.
    blocks = jax.lax.optimization_barrier(blocks)
    if bits == 8:
        scale, lowest, highest = abs(blocks).max(-1, keepdims=True) / 127, -127, 127
    else:
        blocks = _rotated(blocks)
        low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
        scale, lowest, highest = jnp.where(high > -low, high, low) / -8, -8, 7
    words = jax.lax.bitcast_convert_type(scale.astype(jnp.bfloat16), np.uint16).astype(np.int32)
    ratios = blocks / _as_scale(words)
    codes = (
        jnp.where(jnp.isfinite(ratios), ratios, 0).round().clip(lowest, highest).astype(np.int32)
    )
    if bits == 4:
        codes = (codes[:, : block_size // 2] + 8) | (codes[:, block_size // 2 :] + 8) << 4
    stored = (jnp.concatenate([words, words >> 8, codes], -1) & 255).astype(np.uint8)
    return stored.reshape(*lead, row_bytes(width, bits, block_size))


def _as_scale(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words.astype(np.uint32) << 16, np.float32)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def decode(stored: jax.Array, bits: int, block_size: int, width: int) -> jax.Array:
    """Returns the float32 numbers of stored blocks."""
    blocks = stored.reshape(-1, row_bytes(block_size, bits, block_size))
    low, high = (blocks[:, i : i + 1].astype(np.uint16) for i in range(_SCALE_BYTES))
    codes = blocks[:, _SCALE_BYTES:].astype(np.int32)
    codes = jnp.concatenate([codes & 15, codes >> 4], -1) - 8 if bits == 4 else (codes ^ 128) - 128
    floats = codes.astype(np.float32) * _as_scale(low | high << 8)
    floats = _rotated(floats) if bits == 4 else floats
    return floats.reshape(*stored.shape[:-1], width + -width % block_size)[..., :width]
