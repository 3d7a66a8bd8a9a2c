"""Attention and the format of quantized caches in NumPy, as the docs define them."""

import jax.numpy as jnp
import numpy as np

FILL = -0.7 * float(np.finfo(np.float32).max)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def attention(query, key, value, bias=0.0, mask=True, scale=None):
    """Gives the result in float64, its error bound from docs/numerics.md, and the logsumexp."""
    q, k, v, bias = (np.asarray(x).astype(np.float64) for x in (query, key, value, bias))
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q *= q.shape[-1] ** -0.5 if scale is None else scale
    scores = np.where(mask, np.einsum("btnh,bsnh->bnts", q, k) + bias, FILL)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    sizes = np.einsum("btnh,bsnh->bnts", abs(q), abs(k)) + abs(bias)
    reach = np.where(mask & (weights > 0), sizes, 0).max(-1, keepdims=True)
    share = 2.0**-23 * ((q.shape[-1] + 4) * reach + k.shape[1] + 128)
    if query.dtype != np.float32:
        share += 2 * float(jnp.finfo(query.dtype).eps)
    bound = share.transpose(0, 2, 1, 3) * abs(v).max(1, keepdims=True)
    result = np.einsum("bnts,bsnh->btnh", weights / total, v)
    return result, bound, (top + np.log(total))[..., 0].transpose(0, 2, 1)


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    assert (abs(np.asarray(actual).astype(np.float64) - expected) <= bound).all()


def hadamard(size):
    return (
        np.ones((1, 1)) if size == 1 else np.kron([[1, 1], [1, -1]], hadamard(size // 2)) / 2**0.5
    )


def decode(cache):
    size = cache.block_size
    blocks = np.asarray(cache.blocks).reshape(-1, 2 + size * cache.bits // 8)
    scale, codes = blocks[:, :2].copy().view(jnp.bfloat16).astype(np.float64), blocks[:, 2:]
    if cache.bits == 8:
        floats = codes.view(np.int8) * scale
    else:
        floats = (np.hstack([codes & 15, codes >> 4]) - 8.0) * scale @ hadamard(size)
    return floats.reshape(*cache.shape[:-1], -1)[..., : cache.shape[-1]]
