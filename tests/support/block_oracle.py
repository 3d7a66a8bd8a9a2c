"""The product of float rows and weights in blocks, as docs/numerics.md defines it, in NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from samples import assert_same

import jaxquant as jq
from jaxquant._runtime.backend import requested


def random_weights(rng, depth, columns, qtype, block_size=None):
    """Codes of the whole range, with a scale per block or else per column."""
    shape = depth // (block_size or depth), columns
    scale = np.float32(2 ** rng.uniform(-8, 0, shape))
    zero_point = 0 if qtype.symmetric else rng.integers(qtype.qmin, qtype.qmax + 1, shape)
    params = jq.QParams(scale, zero_point, qtype, axis=0, block_size=block_size or depth)
    return jq.QArray(rng.integers(qtype.qmin, qtype.qmax + 1, (depth, columns)), params)


def spread(parameter, shape):
    for axis, size in enumerate(shape):
        parameter = np.repeat(parameter, size // parameter.shape[axis], axis)
    return parameter


def centred_and_scales(w):
    scale, zero_point = (spread(np.asarray(p), w.shape) for p in (w.scale, w.zero_point))
    return np.asarray(w.values, np.int64) - zero_point, scale


def reals(w):
    centred, scale = centred_and_scales(w)
    return np.float32(centred) * scale


def rounded(block):
    reach = np.abs(block).max(-1, keepdims=True)
    scale = np.where(reach < 2.0**-126, 1, np.maximum(reach / np.float32(127), 2.0**-125))
    return np.rint(block / scale), scale


class Blocks(NamedTuple):
    """Each array has an entry for each weight, as (depth, columns)."""

    integers: np.ndarray
    size: int | None
    scales: np.ndarray
    offsets: np.ndarray | None = None


def as_blocks(w, block_size):
    centred, scales = centred_and_scales(w)
    return Blocks(centred, block_size, scales)


def terms(x, blocks):
    """What each block adds without its outliers, and then what the outliers of each add."""
    x, depth = np.asarray(x, np.float32), len(blocks.integers)
    size = blocks.size or depth
    shared = max(size, 32)  # Two blocks of 16 are rounded together.
    ratio = 10 if shared >= depth else 20
    for takes_outliers in False, True:
        for first in range(0, depth, size):
            block = x[..., first - first % shared :][..., :shared]
            codes, scale = rounded(block)
            sizes = np.abs(codes).astype(np.int64)
            others = (np.abs(block) >= 2.0**-126).sum(-1, keepdims=True) - 1
            codes *= sizes * others > ratio * (sizes.sum(-1, keepdims=True) - 127)
            codes *= scale > 2.0**-125
            if not takes_outliers:
                codes, scale = rounded(block - codes * scale)
            codes = np.float64(codes[..., first % shared :][..., :size])
            sums = codes @ np.float64(blocks.integers[first : first + size])
            term = np.float32(sums) * (scale * blocks.scales[first])
            if blocks.offsets is not None:
                term += np.float32(codes.sum(-1, keepdims=True)) * scale * blocks.offsets[first]
            yield term


def product(x, w, block_size=None, bias=0, dtype=np.float32):
    return (sum(terms(x, as_blocks(w, block_size))) + np.asarray(bias, np.float32)).astype(dtype)


def assert_product(found, x, w, block_size=None, *rest, **options):
    assert_blocks(found, x, as_blocks(w, block_size), *rest, **options)


def assert_blocks(found, x, blocks, bias=0, dtype=np.float32, low=-np.inf):
    """Equality, but for the CUDA kernels, which get the bound that docs/numerics.md states."""
    if requested() == "jnp" or all(device.platform == "cpu" for device in found.devices()):
        total = sum(terms(x, blocks)) + np.asarray(bias, np.float32)
        return assert_same(found, np.maximum(total.astype(dtype), dtype(low)))
    x, scales, bias = np.float64(x), np.float64(blocks.scales), np.float64(bias)
    weights = blocks.integers * scales + (0 if blocks.offsets is None else blocks.offsets)
    sizes = abs(weights) + (0 if blocks.offsets is None else 64 * abs(scales))
    expected = np.maximum(x @ weights + bias, low)
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    tiny = 2.0**-126 * (len(weights) + sizes.sum(0) + abs(x).sum(-1, keepdims=True))
    bound = (2.0**-6 + len(weights) * 2.0**-22) * (abs(x) @ sizes) + tiny
    error = abs(np.float64(found) - expected) - np.float64(jnp.finfo(dtype).eps) * abs(expected)
    assert (error <= bound + 2.0**-23 * abs(bias)).all()
    # Three roundings of up to 2^-8 mostly cancel. Among a million results, some reach five times
    # their usual sum, but a depth that was misread would still stand out.
    if blocks.offsets is None and len(np.unique(x)) > 2:
        assert (error <= 2.0**-5 * np.sqrt(x**2 @ sizes**2) + tiny).all()
