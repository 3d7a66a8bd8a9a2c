import jax
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray, reals

import jaxquant as jq
from jaxquant import ops

POOLS = {
    "2x2": ((2, 8, 10, 70), (2, 2), (2, 2), "VALID"),
    "3x3 overlapping": ((1, 13, 112, 64), (3, 3), (1, 1), "SAME"),
    "few channels": ((3, 9, 7, 3), (4, 3), (3, 2), [(3, 1), (0, 2)]),
    "many channels": ((1, 5, 5, 600), (3, 3), (2, 2), "SAME"),
}


def pooling(name):
    shape, window, strides, padding = POOLS[name]
    q = random_qarray(
        np.random.default_rng(0), (jq.QASYMM8, jq.QASYMM8_SIGNED)[len(name) % 2], shape
    )
    taps = oracle.windows(np.float64(q.values), window, strides, padding, fill=np.nan)
    return q, taps, {"window": window, "strides": strides, "padding": padding}


@pytest.mark.parametrize("name", POOLS)
def test_max_pool(backend, name):
    q, taps, options = pooling(name)
    assert_same(ops.max_pool(q, **options).values, np.nanmax(taps, (4, 5)).astype(q.qtype.dtype))


@pytest.mark.parametrize("name", POOLS)
def test_avg_pool(backend, name):
    q, taps, options = pooling(name)
    means = oracle.round_float(np.nanmean(taps, (4, 5)), "half_away")
    assert_same(ops.avg_pool(q, **options).values, means.astype(q.qtype.dtype))


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
def test_counted_padding_and_other_parameters(rounding):
    q, taps, options = pooling("few channels")
    zero_point, to = q.zero_point.item(), jq.QParams(q.scale.item() / 2, 7)
    sums = np.nansum(taps - zero_point, (4, 5))
    options |= {"count_include_pad": True, "rounding": rounding}
    raw = oracle.round_float(sums / 12 + zero_point, rounding)
    assert_same(ops.avg_pool(q, to=q.params, **options).values, raw.astype(q.qtype.dtype))
    expected = oracle.saturate(oracle.round_float(sums / 6, rounding) + 7, to.qtype)
    assert_same(ops.avg_pool(q, to=to, **options).values, expected)


@pytest.mark.slow
def test_global_pools_in_one_dimension_under_vmap(backend):
    q, to = random_qarray(np.random.default_rng(1), jq.QASYMM8, (2, 3, 31, 20), -1), jq.QParams(0.1)
    greatest, mean = jax.vmap(lambda q: (ops.max_pool(q, to=to), ops.avg_pool(q)), (q.in_axes(0),))(
        q
    )
    assert_same(
        greatest.values, oracle.quantize(reals(q).max(2, keepdims=True), *samples.target(to))
    )
    assert_same(mean.values, np.uint8(np.asarray(q.values).mean(2, keepdims=True) + 0.5))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 7, 7, 1100), (1, 2)),
        ((5, 1003), -1),
        ((300, 301, 3), (0, 1)),
        ((4, 6, 37), 1),
        ((3, 4, 5, 6), (0, 2)),
        ((1, 127, 129, 67), (1, 2)),
    ],
    ids=str,
)
def test_sum_and_mean(backend, shape, axis):
    q = random_qarray(
        np.random.default_rng(2), (jq.QASYMM8, jq.QASYMM8_SIGNED)[shape[0] % 2], shape
    )
    to = jq.QParams(q.scale.item() * 64, 5, jq.QType(16))
    mean, total = jax.jit(lambda q: (ops.mean(q, axis), ops.sum(q, axis, to=to, keepdims=True)))(q)
    assert_same(mean.values, np.rint(np.asarray(q.values).mean(axis)).astype(q.qtype.dtype))
    assert_same(
        total.values,
        oracle.saturate(np.rint(centred(q).sum(axis, keepdims=True) / 64) + 5, to.qtype),
    )


def test_a_mean_whose_sum_passes_int32():
    codes = np.full(2**24, 255, np.uint8)
    codes[: 2**23 + 1] = 254
    assert ops.mean(jq.QArray(codes, jq.QParams(1, 0, "uint8")), rounding="half_away").values == 254


def test_the_other_reductions_follow_per_axis_parameters():
    q, to = (
        random_qarray(np.random.default_rng(3), jq.QASYMM8_SIGNED, (6, 5), 0),
        jq.QParams(9, 0, jq.QSYMM16),
    )
    for name in ("min", "max"):
        assert_same(getattr(ops, name)(q, 1).dequantize(), getattr(np, name)(reals(q), 1))
        assert_same(
            getattr(ops, f"arg{name}")(q, 1), np.int32(getattr(np, f"arg{name}")(reals(q), 1))
        )
    assert_same(
        ops.prod(q, 1, to=to).values,
        oracle.quantize(np.float64(reals(q)).prod(1), *samples.target(to)),
    )


def test_a_product_whose_parts_overflow():
    q = jq.QArray(np.int8([64, 1] * 512), jq.QParams(1 / 8))
    assert ops.prod(q, to=jq.QParams(0.5)).values == 2


def bilinear(images, size, align_corners=False, half_pixel_centers=True):
    for axis, count in zip((1, 2), size, strict=True):
        n, half = images.shape[axis], half_pixel_centers / 2
        places = (
            np.linspace(0, n - 1, count)
            if align_corners
            else (np.arange(count) + half) * n / count - half
        )
        weights = np.stack([np.interp(places, range(n), row) for row in np.eye(n)])
        images = np.moveaxis(np.tensordot(images, weights, (axis, 0)), -1, axis)
    return images


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
def test_doubling_is_exact(backend, rounding):
    q = random_qarray(np.random.default_rng(4), jq.QASYMM8_SIGNED, (2, 9, 7, 35))
    expected = oracle.round_float(bilinear(np.float64(q.values), (18, 14)), rounding)
    assert_same(ops.resize(q, (18, 14), rounding=rounding).values, np.int8(expected))


@pytest.mark.parametrize(
    "options", [{}, {"align_corners": True}, {"half_pixel_centers": False}], ids=str
)
def test_any_size_is_near_the_nearest_code(backend, options):
    q = random_qarray(np.random.default_rng(5), jq.QASYMM8, (2, 23, 7, 3))
    found = ops.resize(q, (5, 19), **options).values
    assert abs(np.asarray(found) - bilinear(np.float64(q.values), (5, 19), **options)).max() < 0.63


def test_resize_to_other_parameters_rounds_once():
    q = jq.QArray([[[[0], [1]]]], jq.QParams(1, 1))
    assert ops.resize(q, (1, 4), to=jq.QParams(0.25)).values.ravel().tolist() == [-4, -3, -1, 0]
