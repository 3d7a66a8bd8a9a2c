import jax
import numpy as np
import oracle
import pytest
from samples import assert_same

import jaxquant as jq

EDGES = [0, 1, 0.25, 1.5, 1 - 2**-32, 1 - 2**-31, 0.5 + 2**-32, 1e-300, 1e300, 5e-324]
EDGES += [2.0**e * f for e in (-33, -32, -31, 29, 30, 31) for f in (1, 1 - 2**-40, 1 - 2**-24)]
REALS = np.r_[EDGES, 2 ** np.random.default_rng(0).uniform(-40, 40, 2000)]


def assert_splits(actual, reals):
    for part, expected in zip(actual, oracle.quantize_multiplier(reals), strict=True):
        assert_same(part, np.int32(expected))


def test_concrete_values_keep_float64_precision():
    assert_splits(jq.quantize_multiplier(REALS), REALS)
    assert_splits(jax.jit(lambda: jq.quantize_multiplier(0.1))(), 0.1)
    assert_splits(jq.quantize_multiplier([1, 3]), [1.0, 3.0])


def test_traced_float32():
    reals = np.float32(REALS[REALS < 1e38])
    assert_splits(jax.jit(jq.quantize_multiplier)(reals), np.float64(reals))
    assert_splits(jax.vmap(jq.quantize_multiplier)(reals), np.float64(reals))


def test_traced_float64():
    with jax.enable_x64(True):
        assert_splits(jax.jit(jq.quantize_multiplier)(REALS), REALS)


@pytest.mark.parametrize("real", [-0.5, np.nan, np.inf])
def test_bad_values(real):
    with pytest.raises(ValueError, match="real must be finite and not negative, got"):
        jq.quantize_multiplier(real)
    expected = (oracle.INT32_MAX, -30) if real == np.inf else (0, 0)
    assert jax.jit(jq.quantize_multiplier)(real) == expected
