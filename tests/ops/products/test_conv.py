import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import ops

# The shapes of x and w, and the options.
LAYERS = {
    "3x3": ((2, 9, 11, 20), (3, 3, 20, 37), {}),
    "first layer": ((1, 33, 30, 3), (3, 3, 3, 32), {"strides": (2, 2)}),
    "pointwise": ((3, 5, 7, 24), (1, 1, 24, 70), {}),
    "strided pointwise": ((1, 8, 8, 16), (1, 1, 16, 8), {"strides": (2, 3), "padding": "VALID"}),
    "dilated": ((1, 12, 13, 5), (3, 2, 5, 6), {"dilation": (2, 3), "strides": (1, 2)}),
    "wide padding": ((2, 4, 3, 2), (2, 5, 2, 3), {"padding": [(4, 0), (1, 7)]}),
    "grouped": ((2, 7, 6, 12), (3, 3, 4, 51), {"groups": 3}),
    "depthwise": ((2, 14, 101, 40), (3, 3, 1, 40), {"groups": 40}),
    "depthwise strided": ((1, 15, 14, 531), (3, 3, 1, 531), {"groups": 531, "strides": (2, 2)}),
    "depthwise dilated": ((1, 9, 9, 7), (3, 3, 1, 7), {"groups": 7, "dilation": (2, 2)}),
    "depthwise 5x4": ((2, 8, 9, 19), (5, 4, 1, 19), {"groups": 19, "padding": "VALID"}),
    "multiplier": ((2, 6, 7, 30), (3, 3, 1, 90), {"groups": 30, "strides": (1, 2)}),
}


@pytest.mark.products
@pytest.mark.parametrize("name", LAYERS)
def test_sums(backend, name):
    (x_shape, w_shape, options), index = LAYERS[name], list(LAYERS).index(name)
    rng = np.random.default_rng(index)
    x = random_qarray(rng, (jq.QASYMM8, jq.QASYMM8_SIGNED)[index % 2], x_shape, index % 3 and 0)
    w = random_qarray(rng, (jq.QSYMM8, jq.QASYMM8, jq.QASYMM8_SIGNED)[index % 3], w_shape, -1)
    layer = jax.jit(lambda x, *ws: [ops.conv(x, w, to=jnp.int32, **options) for w in ws])
    for sums in layer(x, w, ops.pack(w, options.get("groups", 1))):
        assert_same(sums, np.int32(oracle.conv_sums(centred(x), centred(w), **options)))


@pytest.mark.products
@pytest.mark.cuda
def test_depthwise_extremes(backend):
    x = jq.QArray(np.full((1, 5, 5, 33), 255), jq.QParams(1, 0, "uint8"))
    w = jq.QArray(np.full((3, 3, 1, 33), -128), jq.QParams(1, 127))
    found = ops.conv(x, w, to=jnp.int32, groups=33, padding="valid")
    assert_same(found, np.full((1, 3, 3, 33), -9 * 255**2, np.int32))


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
@pytest.mark.cuda
def test_one_dimension_with_any_batch(backend, batch, groups):
    rng, to = np.random.default_rng(0), jq.QParams(0.7, -3)
    x = random_qarray(rng, jq.QASYMM8, (*batch, 21, 6))
    w = random_qarray(rng, jq.QSYMM8, (4, 6 // groups, 12), -1)
    bias = np.int32(rng.integers(-999, 999, 12))
    found = ops.conv(x, w, to=to, bias=bias, strides=2, groups=groups, activation="relu")
    sums = oracle.conv_sums(
        centred(x).reshape(-1, 1, 21, 6), centred(w)[None], groups, strides=(1, 2)
    )
    scales = np.ravel(x.scale), np.ravel(w.scale)
    expected = oracle.product_codes(sums + bias, *scales, *samples.target(to), "double")
    assert_same(found.values, np.maximum(expected, -3).reshape(*batch, 11, 12))


@pytest.mark.parametrize("groups", [1, 4])
def test_vmap_over_images_and_weights(backend, groups):
    rng = np.random.default_rng(1)
    x = random_qarray(rng, jq.QASYMM8, (3, 2, 5, 5, 4), 0)
    w = random_qarray(rng, jq.QASYMM8_SIGNED, (2, 3, 3, 4 // groups, 4), 0)
    over_images = jax.vmap(lambda x, w: ops.conv(x, w, to=jnp.int32, groups=groups), (0, None))
    compiled = jax.jit(jax.vmap(over_images, (None, 0))).lower(x, w).compile()
    assert samples.kernel_calls(compiled.as_text()) == (backend != "jnp")
    expected = [[oracle.conv_sums(i, f, groups) for i in centred(x)] for f in centred(w)]
    assert_same(compiled(x, w), np.int32(expected))


def test_im2col_pads_with_each_examples_zero_point():
    x = random_qarray(np.random.default_rng(2), jq.QASYMM8, (2, 6, 7, 3), 0)
    found = ops.im2col(x, (3, 2), strides=2, dilation=(1, 2))
    taps = oracle.windows(centred(x), (3, 2), (2, 2), "SAME", (1, 2))
    assert_same(centred(found), np.moveaxis(taps, 3, -1).reshape(2, 3, 4, 18))
