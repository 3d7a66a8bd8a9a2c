"""One layer on the fused kernels, in a plan and in a single call, against the NumPy oracle."""

import litert
import numpy as np
import oracle
import pytest
import samples
from graphs import plan_counts
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import _native

pytestmark = [pytest.mark.products, pytest.mark.native, pytest.mark.thorough]

BOUNDS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6), (-1, 1): (-1, 1)}


def check(x, w, bias, to, stage, activation=None, **window):
    if w.ndim == 2:
        sums, rounding = centred(x) @ centred(w), "float64"
    else:
        sums, rounding = oracle.conv_sums(centred(x), centred(w), **window), "double"
    target = (*samples.target(to), rounding)
    codes = oracle.product_codes(sums + bias, x.scale, w.scale, *target)
    model = jq.tflite.load(litert.layer(x, w, bias, to, (), activation=activation, **window))
    expected = oracle.clamp_codes(codes, BOUNDS[activation], *target)
    with plan_counts() as counts:
        assert_same(model(x.values).values, expected)
    assert counts.keys() - {"copy", "link"} == {"plan", stage}
    if "groups" not in window:
        operator = jq.ops.matmul if w.ndim == 2 else jq.ops.conv
        options = {"bias": bias, "to": to, "activation": activation, "rounding": rounding} | window
        # The same numbers as uint8 take the other way to the kernels' own type.
        unsigned = jq.QArray(
            np.uint8(np.int32(x.values) + 128),
            jq.QParams(x.params.scale, x.params.zero_point + 128, jq.QASYMM8),
        )
        before = _native.fused_products()
        for given in (x, w), (unsigned, jq.ops.pack(w)):
            assert_same(operator(*given, **options).values, expected)
        is_fused = stage == "product" and expected.size >= 24 * w.shape[-1]
        assert _native.fused_products() - before == 2 * is_fused


def check_random(x_shape, w_shape, stage, **options):
    rng = np.random.default_rng([*x_shape, *w_shape])
    x = random_qarray(rng, jq.QASYMM8_SIGNED, x_shape)
    w = random_qarray(rng, jq.QSYMM8, w_shape, -1, scale=(0.001, 0.003))
    spread = 6000 * np.prod(w_shape[:-1]) ** 0.5
    to = jq.QParams(float(x.params.scale) * 0.002 * spread / 40, rng.integers(-40, 40))
    check(x, w, np.int32(rng.normal(0, spread, w_shape[-1])), to, stage, **options)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 301, 77),
        (2, 7, 16),
        (5, 129, 130),
        (23, 26, 48),
        (97, 35, 531),
        (37, 1091, 83),
    ],
    ids=str,
)
def test_dense(backend, shape):
    check_random(shape[:2], shape[1:], "product")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 33, 31, 3), (3, 3, 3, 32), {"strides": (2, 2), "activation": "relu6"}),
        ((1, 49, 10, 1), (10, 4, 1, 64), {"strides": (2, 2), "activation": "relu"}),
        ((3, 9, 11, 17), (3, 3, 17, 9), {"padding": "VALID"}),
        ((2, 12, 9, 40), (2, 3, 40, 70), {"dilation": (3, 2), "activation": (-1, 1)}),
        ((1, 14, 13, 64), (3, 3, 64, 100), {}),
        ((1, 2, 2, 130), (5, 5, 130, 24), {}),
        ((2, 15, 15, 6), (1, 1, 6, 33), {"strides": (2, 3)}),
        ((1, 40, 40, 8), (1, 1, 8, 5), {}),
        # Overlapping windows share their lines. With many rows, zero weights lengthen each line.
        ((2, 31, 29, 3), (3, 3, 3, 8), {}),
        ((1, 70, 67, 5), (2, 3, 5, 33), {"strides": (1, 2), "dilation": (3, 1)}),
        ((1, 40, 40, 7), (3, 5, 7, 8), {}),
        ((3, 1, 90, 3), (1, 5, 3, 4), {}),
        ((1, 41, 43, 13), (2, 4, 13, 3), {"padding": "VALID"}),
        ((9, 3, 2, 64), (5, 7, 64, 20), {}),
        ((50, 4, 1, 32), (3, 2, 32, 7), {"strides": (3, 1)}),
    ],
    ids=str,
)
def test_conv(backend, x_shape, w_shape, options):
    check_random(x_shape, w_shape, "product", **options)


# These paddings are so wide that many windows lie inside them. A .tflite file cannot hold them.
@pytest.mark.parametrize("seed", range(12))
def test_a_single_conv_with_any_padding(backend, seed):
    rng = np.random.default_rng(seed)
    channels, to = (3, 7, 16, 64)[seed % 4], jq.QParams(0.3, -5)
    x = random_qarray(rng, jq.QASYMM8_SIGNED, (3, *rng.integers(6, 30, 2), channels))
    w_shape = (*rng.integers(1, 6, 2), channels, 5)
    w = random_qarray(rng, jq.QSYMM8, w_shape, -1, scale=(0.001, 0.003))
    window = {
        "padding": [tuple(sides) for sides in rng.integers(3, (12, 120), (2, 2)).tolist()],
        "strides": tuple(rng.integers(1, 3, 2).tolist()),
    }
    sums = oracle.conv_sums(centred(x), centred(w), **window)
    expected = oracle.product_codes(sums, x.scale, w.scale, *samples.target(to), "double")
    before = _native.fused_products()
    assert_same(jq.ops.conv(x, w, to=to, **window).values, expected)
    assert _native.fused_products() == before + 1


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 7, 7, 200), {"activation": "relu6"}),
        ((2, 10, 41, 3), {}),
        ((1, 9, 6, 37), {"padding": "VALID"}),
        ((3, 1, 2, 16), {}),
        ((1, 30, 70, 96), {"activation": "relu"}),
    ],
    ids=str,
)
def test_depthwise(backend, window, stride, shape, options):
    w_shape, options = (window, window, 1, shape[-1]), options | {"strides": (stride, stride)}
    check_random(shape, w_shape, "depthwise", groups=shape[-1], **options)


@pytest.mark.parametrize(
    ("w_shape", "options"),
    [
        ((3, 3, 1, 12), {"groups": 6}),
        ((2, 4, 1, 6), {"groups": 6}),
        ((3, 3, 1, 6), {"groups": 6, "dilation": (2, 2)}),
        ((3, 3, 3, 8), {"groups": 2}),
    ],
    ids=str,
)
def test_other_windows_take_the_general_operator(backend, w_shape, options):
    check_random((2, 9, 8, 6), w_shape, "general", **options)


# The shifts of up to 15 have a faster rescaling on AVX-512, and a negative one is never fused.
@pytest.mark.parametrize("shifts", [(1, 15), (1, 29), (-2, 33)], ids=str)
@pytest.mark.parametrize("activation", [None, "relu6"])
@pytest.mark.parametrize("kind", ["dense", "conv", "depthwise"])
def test_ties_at_every_shift(backend, kind, activation, shifts):
    rng, columns = np.random.default_rng(0), 171
    shift = np.resize(np.arange(shifts[0], shifts[1] + 1), columns)
    ratio = np.where(np.arange(columns) % 4, 0.5, rng.uniform(0.5, 1, columns)) * 2.0**-shift
    # Each column's sums run through a tie.
    ties = (rng.integers(-80, 80, columns) + 0.5) / np.float32(ratio)
    bias = np.int32(np.clip(ties, 1 - 2**30, 2**30 - 1))
    codes, w, window = samples.all_codes(jq.QASYMM8_SIGNED)[:, None], np.ones((1, columns)), {}
    if kind != "dense":
        codes, w = codes.reshape(1, 16, 16, 1), w[None, None]
    if kind == "depthwise":
        codes, window = codes.repeat(columns, -1), {"groups": columns}
        w = np.pad(w, [(1, 1), (1, 1), (0, 0), (0, 0)])
    x = jq.QArray(codes, jq.QParams(1, 3))
    w = jq.QArray(np.int8(w), jq.QParams(ratio / 16, qtype=jq.QSYMM8, axis=-1))
    stage = (
        "general"
        if shifts[0] < 0 and kind != "dense"
        else "depthwise"
        if kind == "depthwise"
        else "product"
    )
    check(x, w, bias, jq.QParams(1 / 16, -38), stage, activation, **window)


@pytest.mark.parametrize(
    ("depth", "bias", "scale", "stage"),
    [
        (500, 0, 2**17, "product"),
        (30000, 0, 2**23.3, "product"),
        (64, 2**30 - 1, 3, "product"),
        (64, 2**31 - 9, 2**24, "general"),
    ],
)
def test_extreme_codes_and_biases(backend, depth, bias, scale, stage):
    x = jq.QArray(np.int8([[-128], [127], [0]] * 3).repeat(depth, 1), jq.QParams(1, 127))
    w = jq.QArray(np.int8([[-128, 127, 1, -1] * 5]).repeat(depth, 0), jq.QParams(1))
    check(x, w, np.int32([bias, -bias, -bias, bias] * 5), jq.QParams(scale, 5), stage)
