"""Shapes that take each of the GPU's tiles, and that leave each of them ragged."""

import block_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import ops

pytestmark = [pytest.mark.cuda, pytest.mark.native, pytest.mark.slow, pytest.mark.thorough]

# The shapes of x and w, and the options.
LAYERS = {
    "wide": ((5, 61, 57, 32), (3, 3, 32, 250), {}),
    "narrow": ((3, 60, 61, 48), (3, 2, 48, 62), {"dilation": (1, 2)}),
    "small": ((2, 7, 7, 144), (3, 3, 144, 70), {"strides": (2, 1)}),
    "stem": ((4, 190, 200, 3), (7, 7, 3, 64), {"strides": (4, 4)}),
    "odd channels, wide": ((3, 80, 80, 21), (1, 1, 21, 127), {}),
    "odd channels, small": ((2, 9, 11, 20), (3, 3, 20, 37), {"padding": [(4, 0), (1, 7)]}),
    "shallow": ((3, 80, 87, 24), (1, 1, 24, 136), {}),
    "shallow, in several steps": ((2, 50, 51, 144), (1, 1, 144, 24), {}),
    "depthwise": ((2, 19, 31, 72), (3, 3, 1, 72), {"groups": 72, "strides": (2, 1)}),
    "depthwise, tall": ((3, 45, 9, 8), (3, 3, 1, 8), {"groups": 8, "padding": [(3, 0), (1, 2)]}),
    "depthwise, many": ((40, 14, 14, 960), (3, 3, 1, 960), {"groups": 960, "strides": (1, 2)}),
    "depthwise, odd": ((2, 9, 9, 7), (5, 4, 1, 21), {"groups": 7, "dilation": (2, 2)}),
}


def exact_sums(x, w, **options):
    return np.int64(oracle.conv_sums(np.float64(centred(x)), np.float64(centred(w)), **options))


@pytest.mark.parametrize("name", LAYERS)
def test_zero_points_of_each_image_and_column(backend, name):
    (x_shape, w_shape, options), rng = LAYERS[name], np.random.default_rng(0)
    x, w = random_qarray(rng, jq.QASYMM8, x_shape, 0), random_qarray(rng, jq.QASYMM8, w_shape, -1)
    layer = jax.jit(lambda x, *ws: [ops.conv(x, w, to=np.int32, **options) for w in ws])
    expected = np.int32(exact_sums(x, w, **options))
    for sums in layer(x, w, ops.pack(w, options.get("groups", 1))):
        assert_same(sums, expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize("qtype", [jq.QASYMM8_SIGNED, jq.QASYMM8, jq.QSYMM16], ids=repr)
def test_codes(backend, name, rounding, qtype):
    (x_shape, w_shape, options), rng = LAYERS[name], np.random.default_rng(1)
    x = random_qarray(rng, jq.QASYMM8_SIGNED, x_shape, scale=(0.002, 0.02))
    w = random_qarray(rng, jq.QSYMM8, w_shape, -1, scale=(0.002, 0.02))
    bias = np.int32(rng.integers(-9999, 9999, w_shape[-1]))
    to = jq.QParams(0.1 / 2 ** (qtype.bits - 8), samples.zero_points(rng, qtype), qtype)
    packed, bounds = ops.pack(w, options.get("groups", 1)), (-7, 6)
    found = ops.conv(x, packed, to=to, bias=bias, activation=bounds, rounding=rounding, **options)
    target = (*samples.target(to), rounding)
    codes = oracle.product_codes(exact_sums(x, w, **options) + bias, x.scale, w.scale, *target)
    assert_same(found.values, oracle.clamp_codes(codes, bounds, *target))


@pytest.mark.parametrize("name", ["shallow", "shallow, in several steps", "depthwise"])
def test_codes_from_weights_with_zero_points(backend, name):
    (x_shape, w_shape, options), rng = LAYERS[name], np.random.default_rng(5)
    x = random_qarray(rng, jq.QASYMM8, x_shape, scale=(0.002, 0.02))
    w = random_qarray(rng, jq.QASYMM8, w_shape, -1, scale=(0.002, 0.02))
    to, sums = jq.QParams(0.1, 100, jq.QASYMM8), exact_sums(x, w, **options)
    codes = oracle.product_codes(sums, x.scale, w.scale, *samples.target(to), "double")
    assert_same(ops.conv(x, w, to=to, **options).values, codes)


@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
def test_float_results_with_a_scale_for_each_row(backend, dtype):
    rng = np.random.default_rng(3)
    a, b = random_qarray(rng, jq.QASYMM8, (99, 48), 0), random_qarray(rng, jq.QSYMM8, (48, 70), 1)
    sums = np.float32(centred(a) @ centred(b) + np.arange(70))
    expected = np.maximum(sums * (np.asarray(a.scale) * np.asarray(b.scale)), 0).astype(dtype)
    assert_same(ops.matmul(a, b, to=dtype, bias=np.arange(70), activation="relu"), expected)


ROWS = [(3, 2304, 1000), (11, 1152, 500), (50, 1152, 4301), (200, 768, 70), (601, 1536, 1990)]


@pytest.mark.parametrize("shape", ROWS, ids=str)
@pytest.mark.parametrize("qtype", [jq.QType(4, False), jq.QSYMM8, jq.QASYMM8], ids=repr)
@pytest.mark.parametrize("block_size", [None, 32, 96, 128, 384])
def test_float_rows(backend, shape, qtype, block_size):
    rng, (count, depth, columns) = np.random.default_rng(2), shape
    w = block_oracle.random_weights(rng, depth, columns, qtype, block_size)
    x, bias = np.float32(rng.normal(size=(count, depth))), np.float32(rng.normal(size=columns))
    packed = ops.pack(w, format="block panels")
    first, again = (ops.matmul(x, packed, bias=bias, to=np.float32) for _ in range(2))
    block_oracle.assert_product(first, x, w, block_size, bias)
    assert_same(again, np.asarray(first))


@pytest.mark.parametrize("count", [2, 13, 387])
@pytest.mark.parametrize("is_joint", [False, True])
def test_float_rows_by_a_stack_with_short_parameters(backend, count, is_joint):
    rng, shape = np.random.default_rng(4), (6, 1001)
    ws = [
        jq.QArray(
            rng.integers(-8, 8, (768, 1001)),
            jq.QParams(
                rng.integers(32, 64, shape) / 512,
                rng.integers(-4, 4, shape),
                "int4",
                axis=0,
                block_size=128,
            ),
        )
        for _ in range(3)
    ]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *map(ops.pack, ws))
    values, scale, zero_point = jax.tree.leaves(stack)
    joint = np.uint16((scale.view(np.int32) >> 18 << 3) + zero_point + 4), None
    parameters = joint if is_joint else (scale.astype(jnp.bfloat16), zero_point)
    short = jax.tree.structure(stack).unflatten([values, *parameters])
    xs = np.float32(rng.normal(size=(3, count, 768)))
    found = jax.vmap(lambda x, w: ops.matmul(x, w, to=np.float32))(xs, short)
    for y, x, w in zip(found, xs, ws, strict=True):
        block_oracle.assert_product(y, x, w, 128)


@pytest.mark.parametrize("qtype", [jq.QASYMM8_SIGNED, jq.QASYMM8], ids=repr)
@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
@pytest.mark.parametrize("scales", [(0.02, 0.03, 0.04), (0.5, 0.5, 1), (1, 2.0**-30, 0.3)], ids=str)
def test_a_residual_sum_of_every_pair_of_codes(backend, qtype, rounding, scales):
    codes = np.resize(np.indices((256, 256)).reshape(2, -1).T, (2_300_007, 2)).T + qtype.qmin
    params = [
        jq.QParams(s, qtype.qmin + z, qtype) for s, z in zip(scales, (3, 200, 90), strict=True)
    ]
    a, b = map(jq.QArray, codes, params)
    options = {"to": params[2], "rounding": rounding, "activation": (-2, None)}
    with jq.use_backend("jnp"):  # test_elementwise.py compares this with NumPy.
        expected = ops.add(a, b, **options).values
    assert_same(ops.add(a, b, **options).values, np.asarray(expected))
