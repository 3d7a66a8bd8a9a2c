"""The product of float rows and weights in blocks, as docs/numerics.md defines it, in NumPy."""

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


def terms(x, w, block_size):
    """What each block adds without its outliers, and then what the outliers of each add."""
    x, (centred, scales) = np.asarray(x, np.float32), centred_and_scales(w)
    size = block_size or len(centred)
    ratio = 10 if size >= len(centred) else 20
    for takes_outliers in False, True:
        for first in range(0, len(centred), size):
            block = x[..., first : first + size]
            codes, scale = rounded(block)
            sizes = np.abs(codes).astype(np.int64)
            others = (np.abs(block) >= 2.0**-126).sum(-1, keepdims=True) - 1
            codes *= sizes * others > ratio * (sizes.sum(-1, keepdims=True) - 127)
            codes *= scale > 2.0**-125
            if not takes_outliers:
                codes, scale = rounded(block - codes * scale)
            sums = np.float64(codes) @ np.float64(centred[first : first + size])
            yield np.float32(sums) * (scale * scales[first])


def product(x, w, block_size=None, bias=0, dtype=np.float32):
    return (sum(terms(x, w, block_size)) + np.asarray(bias, np.float32)).astype(dtype)


def assert_product(found, x, w, block_size=None, bias=0, dtype=np.float32, low=-np.inf):
    """Equality, but for the CUDA kernels with several blocks, which get the stated bound."""
    expected = np.maximum(product(x, w, block_size, bias, dtype), dtype(low))
    is_on_gpu = any(device.platform == "gpu" for device in found.devices())
    if not (is_on_gpu and block_size and requested() != "jnp"):
        return assert_same(found, expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    sizes = [np.float64(np.abs(term)) for term in terms(x, w, block_size)]
    bound = (len(sizes) + 1) * 2.0**-23 * (sum(sizes) + np.abs(np.float64(bias)))
    last_rounding = (
        (dtype != np.float32) * np.float64(jnp.finfo(dtype).eps) * np.abs(np.float64(expected))
    )
    assert (np.abs(np.float64(found) - np.float64(expected)) <= bound + last_rounding).all()
