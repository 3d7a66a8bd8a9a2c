import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import ops

BYTES = (jq.QASYMM8, jq.QASYMM8_SIGNED)
RAGGED = [(1, 1, 1), (1, 301, 77), (2, 7, 16), (3, 64, 33), (5, 129, 130), (7, 25, 48)]
RAGGED += [(11, 67, 5), (17, 200, 65), (36, 128, 64), (97, 35, 531), (203, 96, 24)]
RAGGED += [
    (9, 1024, 20),
    (2, 1025, 7),
    (37, 1091, 83),
    (1, 2111, 1101),
    (8, 515, 700),
    (4, 3, 4200),
]


def both_ways(a, b):
    return jax.jit(lambda a, *bs: [ops.matmul(a, b, to=jnp.int32) for b in bs])(a, b, ops.pack(b))


@pytest.mark.products
@pytest.mark.parametrize("shape", RAGGED, ids=str)
@pytest.mark.cuda
def test_ragged_shapes(backend, shape):
    rng, (m, k, n) = np.random.default_rng(shape), shape
    a = random_qarray(rng, BYTES[k % 2], (m, k), axis=0 if n % 2 else None)
    b = random_qarray(rng, (*BYTES, jq.QSYMM8)[m % 3], (k, n), axis=1)
    for sums in both_ways(a, b):
        assert_same(sums, np.int32(centred(a) @ centred(b)))


@pytest.mark.products
@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(BYTES, BYTES)), ids=repr)
@pytest.mark.cuda
def test_extreme_values_at_the_greatest_depth(backend, a_type, b_type):
    depth = (2**31 - 1) // 255**2

    def extremes(qtype, count):
        """Rows of either extreme code, with either as their zero point."""
        low, high = oracle.code_range(qtype)
        codes = np.resize([low, high, low, high], count)[:, None].repeat(depth, 1)
        return codes.astype(qtype.dtype), np.resize([high, low, low, high], count)

    (a, a_zero), (b, b_zero) = extremes(a_type, 6), extremes(b_type, 5)
    a = jq.QArray(a, jq.QParams(1, a_zero, a_type, axis=0))
    b = jq.QArray(b.T, jq.QParams(1, b_zero, b_type, axis=1))
    for sums in both_ways(a, b):
        assert_same(np.int64(sums), centred(a) @ centred(b))


@pytest.mark.products
@pytest.mark.cuda
def test_known_faults(backend):
    def dot(a, a_zero, b, b_zero):
        a, b = jq.QArray(a, jq.QParams(1, a_zero, "uint8")), jq.QArray(b, jq.QParams(1, b_zero))
        return ops.matmul(a, b, to="int32")

    assert dot([255, 255], 0, [127, 127], 0) == 64770
    assert dot([130], 128, [3], 1) == 4


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((9,), (9, 4)),
        ((3, 9), (9,)),
        ((9,), (2, 9, 4)),
        ((2, 3, 9), (9,)),
        ((2, 1, 3, 9), (5, 9, 4)),
        ((3, 9), (2, 9, 4)),
        ((0, 9), (9, 4)),
        ((3, 0), (0, 4)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(backend, a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b = (random_qarray(rng, jq.QASYMM8, shape) for shape in (a_shape, b_shape))
    assert_same(ops.matmul(a, b, to=jnp.int32), np.int32(centred(a) @ centred(b)))
    assert ops.matmul(*[random_qarray(rng, jq.QASYMM8, (9,))] * 2, to=jnp.int32).shape == ()


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize(
    ("qtype", "axis", "activation", "bounds"),
    [
        (jq.QASYMM8_SIGNED, None, "relu6", (0, 6)),
        (jq.QASYMM8, 0, (-1.5, None), (-1.5, np.inf)),
        (jq.QSYMM16, None, None, (-np.inf, np.inf)),
    ],
    ids=["int8", "uint8 by row", "int16"],
)
def test_output_stage(backend, rounding, qtype, axis, activation, bounds):
    rng = np.random.default_rng(1)
    a = random_qarray(rng, jq.QASYMM8_SIGNED, (37, 50), axis, scale=(0.002, 0.02))
    b = random_qarray(rng, jq.QSYMM8, (50, 83), 1, scale=(0.002, 0.02))
    bias = samples.accumulators(rng, 83) >> rng.choice([0, 16, 16, 16], 83).astype(np.int32)
    to = jq.QParams(0.05 / 2 ** (qtype.bits - 8), samples.zero_points(rng, qtype), qtype)
    found = ops.matmul(a, b, to=to, bias=bias, activation=activation, rounding=rounding)
    sums = centred(a) @ centred(b) + bias
    codes = oracle.product_codes(sums, a.scale, b.scale, *samples.target(to), rounding)
    assert_same(found.values, oracle.clamp_codes(codes, bounds, *samples.target(to), rounding))


@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
def test_float_results(backend, dtype):
    rng = np.random.default_rng(2)
    a, b = random_qarray(rng, jq.QASYMM8, (21, 40), 0), random_qarray(rng, jq.QSYMM8, (40, 19), 1)
    bias = ops.quantize_bias(rng.normal(0, 9, 19), a, b)
    sums = np.float32(centred(a) @ centred(b) + np.asarray(bias))
    expected = np.maximum(sums * (np.asarray(a.scale) * np.asarray(b.scale)), 0).astype(dtype)
    assert_same(ops.matmul(a, b, to=dtype, bias=bias, activation="ReLU"), expected)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0), (1, None)], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_vmap_is_one_call(backend, in_axes, packed):
    rng, to = np.random.default_rng(3), jq.QParams(2.0, 5)
    pairs = [
        (random_qarray(rng, jq.QASYMM8, (4, 20)), random_qarray(rng, jq.QSYMM8, (20, 4), 1))
        for _ in range(4)
    ]
    a, b = (
        column[0] if axis is None else jax.tree.map(lambda *x, i=axis: np.stack(x, i), *column)
        for column, axis in zip(zip(*pairs, strict=True), in_axes, strict=True)
    )
    layer = jax.vmap(lambda a, b: ops.matmul(a, ops.pack(b) if packed else b, to=to), in_axes)
    compiled = jax.jit(layer).lower(a, b).compile()
    assert samples.kernel_calls(compiled.as_text()) == (backend != "jnp")
    for i, found in enumerate(np.asarray(compiled(a, b).values)):
        x, w = (pairs[0 if axis is None else i][j] for j, axis in enumerate(in_axes))
        sums = centred(x) @ centred(w)
        expected = oracle.product_codes(sums, x.scale, w.scale, *samples.target(to), "double")
        assert_same(found, expected)


def test_no_int32_array_is_stored(on_cpu):
    rng = np.random.default_rng(4)
    a, b = (random_qarray(rng, jq.QASYMM8, (256, 256)) for _ in range(2))
    layer = jax.jit(lambda a, b: ops.matmul(a, b, to=jq.QParams(1)))
    with jq.use_backend("auto"):
        assert layer.lower(a, b).compile().memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
@pytest.mark.parametrize("activation", [None, "relu6"])
@pytest.mark.parametrize("shifts", [(1, 30), (-2, 33)], ids=str)
@pytest.mark.cuda
def test_ties_at_every_shift(backend, rounding, activation, shifts):
    rng, to = np.random.default_rng(0), jq.QParams(1 / 16, 90, jq.QASYMM8)
    shift = np.resize(np.arange(shifts[0], shifts[1] + 1), 171)
    ratio = np.float32(np.where(np.arange(171) % 3, 0.5, rng.uniform(0.5, 1, 171)) * 2.0**-shift)
    # Each column's sums run through a tie.
    ties = (rng.integers(-80, 80, 171) + 0.5) / np.float64(ratio)
    bias = np.int32(np.where(abs(ties) < 2**30, ties, np.sign(ties) * 2**30))
    a = jq.QArray(samples.all_codes(jq.QSYMM8)[1:, None], jq.QParams(1, 3))
    b = jq.QArray(np.ones((1, 171), np.int8), jq.QParams(ratio / 16, axis=1))
    found = ops.matmul(a, b, to=to, bias=bias, activation=activation, rounding=rounding)
    target = (*samples.target(to), rounding)
    expected = oracle.product_codes(centred(a) + bias, 1, ratio / 16, *target)
    assert_same(
        found.values, oracle.clamp_codes(expected, (0, 6), *target) if activation else expected
    )
