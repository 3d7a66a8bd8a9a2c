import jax
import numpy as np
import pytest
from samples import assert_same

import jaxquant as jq

PARAMS = jq.QParams(0.5, 3)
OPTIONS = {"rounding": "stochastic", "key": jax.random.key(0)}


def test_it_picks_a_neighbour_without_bias():
    steps, draws = np.float32([-7.9, -0.25, 0, 0.01, 2.5, 4]), 40000
    codes = np.asarray(jq.quantize(np.tile(steps / 2, (draws, 1)), PARAMS, **OPTIONS).values) - 3
    assert ((codes == np.floor(steps)) | (codes == np.ceil(steps))).all()
    fraction = steps % 1
    assert (abs(codes.mean(0) - steps) <= 4 * np.sqrt(fraction * (1 - fraction) / draws)).all()


@pytest.mark.parametrize("choice", jq.backends())
def test_the_key_alone_decides(choice):
    x = np.float32(np.random.default_rng(0).normal(0, 40, (9, 64)))
    x[0, :3] = np.nan, np.inf, -np.inf
    steps = np.nan_to_num(x * 2, posinf=999, neginf=-999)
    noise = np.asarray(jax.random.uniform(OPTIONS["key"], x.shape))
    expected = np.int8(np.clip(np.floor(steps) + (noise < steps - np.floor(steps)) + 3, -128, 127))
    with jq.use_backend(choice):
        q = jq.quantize(x, PARAMS, **OPTIONS)
        assert_same(q.values, expected)
        assert_same(jq.fake_quantize(x, PARAMS, **OPTIONS)[1:], q.dequantize()[1:])


def test_vmap_over_keys_of_either_style():
    x, keys = np.full(99, 0.25, np.float32), jax.random.split(jax.random.PRNGKey(1), 3)
    rows = jax.vmap(lambda key: jq.quantize(x, PARAMS, rounding="stochastic", key=key).values)(keys)
    typed = jax.random.wrap_key_data(keys[2])
    assert_same(rows[2], jq.quantize(x, PARAMS, rounding="stochastic", key=typed).values)
    assert (rows[0] != rows[1]).any()


def test_the_scales_gradient_uses_the_same_draw():
    x = np.linspace(-9, 9, 101, dtype=np.float32)
    y, backward = jax.vjp(lambda params: jq.fake_quantize(x, params, **OPTIONS), PARAMS)
    np.testing.assert_allclose(backward(x)[0].scale, ((y - x) * 2 * x).sum(), rtol=1e-4)


@pytest.mark.parametrize("function", [jq.quantize, jq.fake_quantize])
@pytest.mark.parametrize("key", [None, 7, np.float32([1, 2]), jax.random.split(OPTIONS["key"])])
def test_it_needs_one_key(function, key):
    with pytest.raises((TypeError, ValueError), match="key must be one key"):
        function(1.0, PARAMS, rounding="stochastic", key=key)
