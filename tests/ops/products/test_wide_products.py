"""Products of 16-bit codes, products that round in float64, and transposed convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import ops


def expected_codes(sums, x, w, to, rounding):
    """`sums` are int64."""
    x_scale, w_scale = (np.asarray(q.scale) for q in (x, w))
    ratio = np.float64(x_scale) * np.float64(w_scale) / np.float64(to.scale)
    if rounding == "float64":
        steps = oracle.round_float(sums * ratio, "half_away")
    elif rounding == "double":  # whose multiplier has 15 bits for such sums
        multiplier, shift = oracle.quantize_multiplier(ratio)
        steps = (
            sums * np.minimum(multiplier + 2**15 >> 16, 2**15 - 1) + 2 ** (14 + shift) >> 15 + shift
        )
    else:
        steps = oracle.round_float(
            np.float32(sums) * (x_scale * w_scale / np.float32(to.scale)), rounding
        )
    return oracle.saturate(steps + int(to.zero_point), to.qtype)


def fitting(reals, qtype):
    return jq.choose_params(np.float32(reals) * np.float32(0.8), qtype)


@pytest.mark.products
@pytest.mark.parametrize("rounding", ["double", "float64", "half_even"])
@pytest.mark.parametrize("qtype", [jq.QSYMM16, jq.QASYMM8], ids=repr)
@pytest.mark.parametrize("shape", [(1, 301, 77), (5, 129, 130), (37, 1091, 83), (2, 7, 3)], ids=str)
def test_matmul(backend, shape, qtype, rounding):
    rng, (m, k, n) = np.random.default_rng(shape), shape
    a = random_qarray(rng, jq.QSYMM16, (m, k), axis=0 if m % 2 else None)
    b = random_qarray(rng, jq.QSYMM8 if k % 3 else jq.QASYMM8, (k, n), axis=1)
    bias = rng.integers(-(2**33), 2**33, n) >> rng.integers(0, 16, n)
    sums = centred(a) @ centred(b) + bias
    to = fitting(sums * np.asarray(a.scale) * np.asarray(b.scale), qtype)
    for w in b, ops.pack(b):
        found = ops.matmul(a, w, to=to, bias=bias, rounding=rounding)
        assert_same(found.values, expected_codes(sums, a, b, to, rounding))


@pytest.mark.products
def test_extreme_codes_at_the_greatest_depth(backend):
    a = jq.QArray(
        np.int16([[-(2**15)], [2**15 - 1], [255]]).repeat(2**16, 1), jq.QParams(1, 0, jq.QSYMM16)
    )
    b = jq.QArray(np.uint8([[255, 0]]).repeat(2**16, 0), jq.QParams(1, [0, 255], "uint8", axis=1))
    assert_same(ops.matmul(a, b, to=jnp.float32), np.float32(centred(a) @ centred(b)))


@pytest.mark.products
@pytest.mark.parametrize("shape", [(3, 700, 5), (1, 64, 257), (75, 257, 64), (9, 3, 1100)], ids=str)
def test_both_sides_may_have_16_bits(backend, shape):
    rng, (m, k, n) = np.random.default_rng(shape), shape
    a, b = (random_qarray(rng, jq.QSYMM16, shape) for shape in ((2, m, k), (2, k, n)))
    to = fitting(samples.reals(a) @ samples.reals(b), jq.QSYMM16)
    assert_same(
        ops.matmul(a, b, to=to).values, expected_codes(centred(a) @ centred(b), a, b, to, "double")
    )


@pytest.mark.products
def test_extreme_codes_of_16_bits_on_both_sides(backend):
    codes = np.int16([[-(2**15)], [2**15 - 1], [255], [-1]]).repeat(2**16, 1)
    a, b = (jq.QArray(x, jq.QParams(1, 0, jq.QSYMM16)) for x in (codes, codes.T))
    assert_same(ops.matmul(a, b, to=jnp.float32), np.float32(centred(a) @ centred(b)))


@pytest.mark.products
@pytest.mark.parametrize(
    ("depth", "groups", "columns"), [(19, 1, 35), (1, 19, 19), (1, 3, 6), (5, 2, 8)]
)
def test_conv(backend, depth, groups, columns):
    rng, window = np.random.default_rng(0), {"strides": (2, 1), "dilation": (1, 2)}
    x = random_qarray(rng, jq.QSYMM16, (2, 7, 9, depth * groups))
    w, bias = (
        random_qarray(rng, jq.QSYMM8, (3, 2, depth, columns), axis=3),
        rng.integers(-(2**23), 2**23, columns),
    )
    sums = oracle.conv_sums(centred(x), centred(w), groups, **window) + bias
    to = fitting(sums * np.asarray(x.scale) * np.asarray(w.scale), jq.QSYMM16)
    found = ops.conv(
        x, ops.pack(w, groups), to=to, bias=bias, groups=groups, activation="relu", **window
    )
    assert_same(found.values, np.maximum(expected_codes(sums, x, w, to, "double"), 0))


@pytest.mark.products
@pytest.mark.cuda
@pytest.mark.parametrize("scale", [2, 6, 10, 49.3, 0.5])
def test_bytes_in_float64_at_and_beside_ties(backend, scale):
    a = jq.QArray(np.int8(np.eye(40, 64) * np.arange(-20, 20)[:, None]), jq.QParams(1))
    b = jq.QArray(
        samples.codes(np.random.default_rng(0), jq.QSYMM8, (64, 48)) // 3,
        jq.QParams(1, 0, jq.QSYMM8),
    )
    to = jq.QParams(scale, 3)
    found = ops.matmul(a, ops.pack(b), to=to, rounding="float64")
    assert_same(found.values, expected_codes(centred(a) @ centred(b), a, b, to, "float64"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((3, 3), {"strides": (2, 2), "padding": "SAME"}),
        ((2, 5), {"strides": (3, 2), "padding": "VALID"}),
        ((4, 1), {"strides": (1, 3), "padding": ((-1, 6), (2, 0)), "dilation": (2, 1)}),
        ((3,), {"strides": (2,), "padding": "SAME"}),
    ],
    ids=range(4),
)
def test_conv_transpose(backend, window, options):
    rng = np.random.default_rng(0)
    x = random_qarray(rng, jq.QASYMM8, (2, *(5, 4)[: len(window)], 16))
    w, bias = (
        random_qarray(rng, jq.QASYMM8_SIGNED, (*window, 16, 8), axis=-1),
        np.arange(8, dtype=np.int32),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        operands = (np.float32(centred(q)) for q in (x, w))
        sums = jax.lax.conv_transpose(
            *operands, options["strides"], options["padding"], options.get("dilation")
        )
    found = jax.jit(lambda x, w: ops.conv_transpose(x, w, to=jnp.int32, bias=bias, **options))(x, w)
    assert_same(found, np.int32(sums) + bias)


def test_a_bias_past_int32():
    x, w = jq.QParams(2.0**-20, 0, jq.QSYMM16), jq.QParams(2.0**-15, 0, jq.QSYMM8)
    assert ops.quantize_bias([1, -3], x, w).tolist() == [2**35, -3 * 2**35]
    with pytest.raises(ValueError, match="within 48 bits"):
        ops.quantize_bias([2**13], x, w)
