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
@pytest.mark.parametrize("qtype", samples.NAMED_TYPES, ids=repr)
def test_near_ties(backend, qtype, rounding):
    rng = np.random.default_rng(0)
    params, scale, zero_point = samples.random_params(rng, qtype, (200, 500), axis=0)
    x = samples.near_ties(rng, scale, (200, 500), reach=2**qtype.bits)
    expected = oracle.quantize(x, scale, zero_point, qtype, rounding)
    assert_same(jq.quantize(x, params, rounding=rounding).values, expected)


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
@pytest.mark.parametrize("exponent", [-125, -100, -65, -64, 0, 63, 64, 110, 125])
def test_scales_at_the_limits_and_special_values(backend, exponent, rounding):
    rng = np.random.default_rng(1)
    scale = np.float32(2.0**exponent * np.r_[1, 2, 2 - 2**-23, rng.uniform(1, 2, 29)])[:, None]
    if exponent == 63:
        assert scale.max() == 2.0**64  # the last that the division-free path takes
    x = samples.near_ties(rng, scale, (32, 2000), reach=2**16)
    x[:, :13] = samples.SPECIAL_VALUES
    x[:, 13:500] = samples.near_ties(rng, scale, (32, 487), reach=3)
    q = jq.quantize(x, jq.QParams(scale, 30000, jq.QASYMM16), rounding=rounding)
    assert_same(q.values, oracle.quantize(x, scale, 30000, jq.QASYMM16, rounding))


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QSYMM16], ids=repr)
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_float(backend, dtype, qtype, rounding):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    zero_point = 0 if qtype.symmetric else 101
    for scale in (1.0, 0.37, 3e-8):
        q = jq.quantize(x, jq.QParams(scale, zero_point, qtype), rounding=rounding)
        assert_same(q.values, oracle.quantize(x, scale, zero_point, qtype, rounding))


@pytest.mark.parametrize("bits", range(2, 17))
def test_every_width_saturates_at_its_own_range(backend, bits):
    x = np.float32(np.r_[-(2**17), -(2**bits) : 2**bits : 257j, 2**17])
    qtypes = [jq.QType(bits), jq.QType(bits, False, narrow=True), jq.QType(bits, narrow=True)]
    results = jax.jit(lambda x: [jq.quantize(x, jq.QParams(1.0, 1, t)).values for t in qtypes])(x)
    for qtype, result in zip(qtypes, results, strict=True):
        assert_same(result, oracle.quantize(x, 1.0, 1, qtype))


def test_an_earlier_rounding_to_bfloat16_is_kept(backend):
    x = np.random.default_rng(2).uniform(-30000, 30000, 1000).astype(np.float32)
    params = jq.QParams(1.0, 0, jq.QSYMM16)
    result = jax.jit(lambda x: jq.quantize(x.astype(jnp.bfloat16), params).values)(x)
    assert_same(result, oracle.quantize(x.astype(jnp.bfloat16), 1.0, 0, jq.QSYMM16))


def test_a_float_zero_point_is_rounded_to_a_code(backend):
    q = jq.quantize([0.0, 0.0, 0.0], jq.QParams(1.0, [2.5, 3.5, -0.6], axis=0))
    assert q.values.tolist() == q.zero_point.tolist() == [2, 4, -1]


@pytest.mark.parametrize(
    "x", [[1.2, -2.0], (1, -2), np.float64([1.2, -2]), [jnp.float32(1.2), -2.0]], ids=repr
)
def test_input_as_users_bring_it(x):
    assert jq.quantize(x, jq.QParams(1), rounding="HALF_EVEN").values.tolist() == [1, -2]


def test_python_scalars_and_huge_float64():
    assert jq.quantize(3, jq.QParams(0.5)).values == 6
    assert jax.jit(jq.quantize)(3, jq.QParams(0.5)).values == 6
    assert jq.quantize(np.float64([1e300, -1e300]), jq.QParams(1)).values.tolist() == [127, -128]
