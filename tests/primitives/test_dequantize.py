import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
@pytest.mark.parametrize("qtype", samples.STORAGE_TYPES, ids=repr)
def test_every_code(backend, qtype, dtype):
    rng = np.random.default_rng(0)
    scale = np.float32([1, 0.1, 2**-25, 3e-9, 2**-125, 2**126, 1.00049, 257 / 256])[:, None]
    zero_point = samples.zero_points(rng, qtype, (8, 1))
    codes = np.tile(samples.all_codes(qtype), (8, 1))
    q = jq.QArray(codes, jq.QParams(scale, zero_point, qtype))
    assert_same(q.dequantize(dtype), oracle.dequantize(codes, scale, zero_point, dtype))


@pytest.mark.parametrize("traced", [False, True])
def test_the_result_is_rounded_before_what_follows(backend, traced):
    codes, scale, y = samples.all_codes(jq.QSYMM16), np.float32(0.1), np.float32(0.3)

    def consumers(codes, traced_scale):
        q = jq.QArray(codes, jq.QParams(traced_scale if traced else scale, 0, jq.QSYMM16))
        return q.dequantize() + y, q.dequantize() * y, q.dequantize(jnp.bfloat16).astype(np.float32)

    x = oracle.dequantize(codes, scale, 0)
    expected = (x + y, x * y, x.astype(jnp.bfloat16).astype(np.float32))
    for actual, wanted in zip(jax.jit(consumers)(codes, scale), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize(("axis", "block_size"), [(None, None), (0, None), (1, 4)])
@pytest.mark.slow
def test_gradient_in_the_scale(backend, axis, block_size):
    rng = np.random.default_rng(1)
    params, _, zero_point = samples.random_params(rng, jq.QASYMM8, (3, 8), axis, block_size)
    codes, weights = (
        samples.codes(rng, jq.QASYMM8, (3, 8)),
        np.float32(rng.integers(9, size=(3, 8))),
    )

    def loss(params):
        return (jq.QArray(codes, params).dequantize() * weights).sum()

    terms = np.float32((codes.astype(int) - zero_point) * weights)
    expected = terms.reshape(*params.scale.shape, -1).sum(-1)
    assert_same(jax.grad(loss)(params).scale, expected)
    assert_same(jax.jit(jax.jacfwd(loss))(params).scale, expected)


def test_second_derivative():
    def cube(scale):
        return jq.QArray(3, jq.QParams(scale, 1)).dequantize() ** 3

    assert jax.grad(jax.grad(cube))(0.5) == 6 * 2**3 * 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda v: jq.quantize(v, jq.QParams(0.5)),
        lambda v: jq.quantize(1.0, jq.QParams(v)),
        lambda v: jq.quantize(1.0, jq.QParams(0.5, v)),
        lambda v: jq.requantize(jq.QArray(1, jq.QParams(v)), jq.QParams(0.5)),
    ],
)
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_a_gradient_through_rounding_is_refused(function, transform):
    with pytest.raises(TypeError, match="fake_quantize.*stop_gradient"):
        transform(lambda v: function(v).dequantize())(1.0)


def test_stop_gradient_is_the_cure():
    def loss(x):
        return x * jq.quantize(jax.lax.stop_gradient(x), jq.QParams(0.5)).dequantize()

    assert jax.grad(loss)(1.1) == 1.0
