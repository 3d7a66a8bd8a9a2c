import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
@pytest.mark.parametrize("qtype", [jq.QType(3), jq.QASYMM8, jq.QSYMM16], ids=repr)
def test_it_is_quantize_then_dequantize_bit_for_bit(backend, qtype, dtype, rounding):
    rng = np.random.default_rng(0)
    params, scale, zero_point = samples.random_params(rng, qtype, (40, 300), axis=0)
    x = samples.near_ties(rng, scale, (40, 300), reach=2**qtype.bits)
    x[:, :11] = samples.SPECIAL_VALUES[~np.isnan(samples.SPECIAL_VALUES)]
    with np.errstate(over="ignore"):
        x = x.astype(dtype)
    result = np.asarray(jq.fake_quantize(x, params, rounding=rounding))
    assert_same(result, oracle.fake_quantize(x, scale, zero_point, qtype, rounding))
    in_two_steps = jq.quantize(x, params, rounding=rounding).dequantize(dtype)
    assert result.tobytes() == np.asarray(in_two_steps).tobytes()


@pytest.mark.parametrize("scale", [2.0**-125, 0.5, 2.0**100])
def test_nan_stays_and_spoils_nothing_else(backend, scale):
    x = np.float32([np.nan, 1.2, -np.inf, 500] * 9) * np.float32(scale)
    assert_same(
        jq.fake_quantize(x, jq.QParams(scale)), np.float32([np.nan, 1, -128, 127] * 9) * scale
    )


def test_per_block(backend):
    rng, qtype = np.random.default_rng(1), jq.QType(4)
    params, scale, zero_point = samples.random_params(rng, qtype, (5, 64), 1, 16)
    x = samples.near_ties(rng, scale, (5, 64), reach=12)
    assert_same(jq.fake_quantize(x, params), oracle.fake_quantize(x, scale, zero_point, qtype))


def test_float64_stays_float64_in_x64_mode():
    with jax.enable_x64(True):
        assert_same(jq.fake_quantize(jnp.float64([1.2]), jq.QParams(0.5)), np.float64([1.0]))
