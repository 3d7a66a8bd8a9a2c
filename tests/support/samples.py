"""Inputs that find faults, and the comparisons that the tests share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jaxquant as jq

NAMED_TYPES = (jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QSYMM8, jq.QASYMM16, jq.QSYMM16)
STORAGE_TYPES = tuple(jq.QType(bits, signed) for bits in (8, 16) for signed in (True, False))
FLOAT_DTYPES = (np.float32, np.float16, jnp.bfloat16)
SPECIAL_VALUES = np.float32(
    [0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 3e9, -3e9, 2**31, 2**32, 3.4e38, -3.4e38, 1e-45]
)


def assert_same(actual, expected):
    """Equal in shape, dtype and value. NaN equals NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype == jnp.bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def scales(rng, shape=(), low=1e-3, high=10.0):
    return np.float32(np.exp(rng.uniform(np.log(low), np.log(high), shape)))


def codes(rng, qtype, shape=()):
    return rng.integers(*oracle.code_range(qtype), shape, endpoint=True).astype(qtype.dtype)


def zero_points(rng, qtype, shape=()):
    return codes(rng, qtype, shape).astype(np.int32) * (not qtype.symmetric)


def all_codes(qtype):
    low, high = oracle.code_range(qtype)
    return np.arange(low, high + 1).astype(qtype.dtype)


@np.errstate(over="ignore")
def near_ties(rng, scale, shape, reach=300):
    """Floats within 2 ulp of a whole or half multiple of `scale`, where roundings change."""
    x = np.float32(rng.integers(-2 * reach, 2 * reach, shape) / 2 * np.float64(scale))
    nudged = x.view(np.int32) + rng.integers(-2, 3, shape, dtype=np.int32)
    return np.where((x == 0) | np.isinf(x), x, nudged.view(np.float32))


def accumulators(rng, shape):
    """Int32s of every magnitude."""
    full = rng.integers(oracle.INT32_MIN, oracle.INT32_MAX, shape, endpoint=True)
    return np.int32(full >> rng.integers(0, 31, shape))


def spread(parameter, shape, axis, block_size=None):
    """A parameter as NumPy broadcasts it against data of `shape`."""
    if axis is None or np.ndim(parameter) == 0:
        return parameter
    if block_size is not None:
        return np.repeat(parameter, block_size, axis)
    return np.expand_dims(parameter, [i for i in range(len(shape)) if i != axis % len(shape)])


def random_params(rng, qtype, shape, axis=None, block_size=None):
    """A QParams, then its scale and zero point for the oracle."""
    held = () if axis is None else (shape[axis],)
    if block_size is not None:
        held = list(shape)
        held[axis] //= block_size
    scale, zero_point = scales(rng, held), zero_points(rng, qtype, held)
    params = jq.QParams(scale, zero_point, qtype, axis=axis, block_size=block_size)
    return params, *(spread(p, shape, axis, block_size) for p in (scale, zero_point))


def compiled_text(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


@contextlib.contextmanager
def dumped_programs(folder):
    """JAX writes each program that it compiles meanwhile into this folder."""
    folder.mkdir(exist_ok=True)
    jax.config.update("jax_dump_ir_to", str(folder))
    try:
        yield
    finally:
        jax.config.update("jax_dump_ir_to", "")


def kernel_calls(text):
    return text.count('custom_call_target="jaxquant_')


def random_qarray(rng, qtype, shape, axis=None, scale=(0.01, 0.1)):
    held = () if axis is None else (shape[axis],)
    params = jq.QParams(scales(rng, held, *scale), zero_points(rng, qtype, held), qtype, axis=axis)
    return jq.QArray(codes(rng, qtype, shape), params)


def centred(q):
    return np.asarray(q.values, np.int64) - np.asarray(q.zero_point)


def reals(q):
    return oracle.dequantize(q.values, np.asarray(q.scale), np.asarray(q.zero_point))


def target(params):
    """A per-tensor QParams as the oracle takes it."""
    return np.float32(params.scale), int(params.zero_point), params.qtype
