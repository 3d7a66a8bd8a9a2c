"""The product of float rows and weights in blocks, as docs/numerics.md defines it, in NumPy."""

import numpy as np

import jaxquant as jq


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


def product(x, w, block_size=None, bias=0, dtype=np.float32):
    x, (centred, scales) = np.asarray(x, np.float32), centred_and_scales(w)
    total, size = np.zeros((*x.shape[:-1], w.shape[1]), np.float32), block_size or len(centred)
    for first in range(0, len(centred), size):
        block = x[..., first : first + size]
        reach = np.abs(block).max(-1, keepdims=True)
        scale = np.where(reach < 2.0**-126, 1, np.maximum(reach / np.float32(127), 2.0**-125))
        sums = np.int64(np.rint(block / scale)) @ centred[first : first + size]
        total = total + np.float32(sums) * (scale * scales[first])
    return (total + np.asarray(bias, np.float32)).astype(dtype)
