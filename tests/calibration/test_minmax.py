"""choose_params by its default method, and quantize_dynamic, which fuses it with quantize."""

import jax
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda

TYPES = [*samples.NAMED_TYPES, jq.QType(2), jq.QType(4, False, True), jq.QType(8, narrow=True)]


def check(x, qtype, axes, reshaped=None, **granularity):
    @jax.jit
    def both(x):
        return jq.quantize_dynamic(x, qtype, **granularity), jq.choose_params(
            x, qtype, **granularity
        )

    q, params = both(x)
    grouped = x.reshape(reshaped or x.shape)
    scale, zero_point = oracle.minmax_params(grouped, qtype, axes)
    assert_same(q.values, oracle.quantize(grouped, scale, zero_point, qtype).reshape(x.shape))
    for found in (q, params):
        assert_same(found.scale.ravel(), scale.ravel())
        assert (np.ravel(found.zero_point) == zero_point.ravel()).all()
    assert_same(q.dequantize(), jq.QArray(q.values, params).dequantize())


@pytest.mark.parametrize("qtype", TYPES, ids=repr)
def test_every_type(backend, qtype):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(rng.normal(0, 2, (70, 1)), 1, (70, 45))) * samples.scales(
        rng, (70, 1)
    )
    x[0], x[1], x[2], x[3] = 0, 5, -5, np.nan
    x[4, :3] = np.inf, -np.inf, np.nan
    check(x, qtype, 1, axis=0)


@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((200001,), None),
        ((50001, 3), 1),
        ((9001, 20), 0),
        ((131, 1031), -1),
        ((5, 16384), 0),
        ((37, 1008), 0),
        ((7, 2064), 0),
    ],
    ids=str,
)
def test_every_layout(backend, dtype, shape, axis):
    x = np.random.default_rng(1).normal(1, 3, shape).astype(dtype)
    axes = None if axis is None else 1 - axis % 2
    check(x, jq.QASYMM8, axes, axis=axis)


@pytest.mark.parametrize(("axis", "reshaped"), [(0, (2, 32, 96)), (1, (64, 3, 32))])
def test_per_block(backend, axis, reshaped):
    x = np.float32(np.random.default_rng(2).normal(0, 3, (64, 96)))
    check(x, jq.QType(4), axis + 1, reshaped, axis=axis, block_size=32)


@pytest.mark.parametrize("qtype", [jq.QType(2), jq.QASYMM8, jq.QSYMM16], ids=repr)
def test_the_kernel_agrees_with_choose_params_at_every_magnitude(backend, qtype):
    rng = np.random.default_rng(3)
    exponents = np.r_[-149:128, [127] * 99][:, None]
    x = np.float32(rng.uniform(-1.99, 1.99, (len(exponents), 16)) * 2.0**exponents)
    q, params = jq.quantize_dynamic(x, qtype, axis=0), jq.choose_params(x, qtype, axis=0)
    assert_same(q.scale[:, 0], params.scale)
    assert_same(q.values, jq.quantize(x, params).values)
    assert np.isfinite(q.dequantize()).all()


@pytest.mark.slow
def test_vmap_is_one_call(backend):
    x = np.float32(np.random.default_rng(4).normal(0, 3, (5, 6, 7)))
    function = jax.vmap(lambda x: jq.quantize_dynamic(x, axis=0), 1, 1)
    scale, zero_point = oracle.minmax_params(x, jq.QASYMM8_SIGNED, 2)
    assert_same(function(x).values, oracle.quantize(x, scale, zero_point, jq.QASYMM8_SIGNED))
    assert samples.kernel_calls(samples.compiled_text(function, x)) == (backend != "jnp")
