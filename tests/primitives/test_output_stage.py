import itertools

import jax
import numpy as np
import oracle
import pytest
import samples
from oracle import INT32_MAX, INT32_MIN
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize("qtype", samples.STORAGE_TYPES, ids=repr)
def test_every_shift(backend, qtype, rounding):
    rng, channels = np.random.default_rng(0), 31 * 8
    for shifts in (np.arange(1, 32), np.arange(-30, 1), rng.integers(-30, 32, 31)):
        shift = np.tile(shifts, 8)
        multiplier = rng.integers(2**30, 2**31, channels)
        multiplier[:124] = np.repeat([0, 2**30, INT32_MAX, 1], 31)
        multiplier[124:186] >>= rng.integers(1, 31, 62)
        acc, bias = samples.accumulators(rng, (300, channels)), samples.accumulators(rng, channels)
        acc[:5] = np.int32([[INT32_MIN], [INT32_MAX], [0], [1], [-1]])
        zero_point = samples.zero_points(rng, qtype)
        for options in ({"bias": bias}, {"bias": 0 * bias}):
            options |= {"zero_point": zero_point, "qtype": qtype, "rounding": rounding}
            expected = oracle.output_stage(acc, multiplier, shift, **options)
            assert_same(jq.output_stage(acc, multiplier, shift, **options), expected)


@pytest.mark.parametrize("rounding", oracle.FIXED_POINT_MODES)
@pytest.mark.parametrize("qtype", samples.STORAGE_TYPES, ids=repr)
def test_ordinary_multipliers(backend, qtype, rounding):
    """A call with only ordinary parameters takes a shorter path, so each shift gets its own."""
    rng, shape = np.random.default_rng(2), (40, 67)

    @jax.jit
    def stage(acc, multiplier, shift, bias, zero_point, low, high):
        options = {"bias": bias, "zero_point": zero_point, "min": low, "max": high}
        return jq.output_stage(acc, multiplier, shift, qtype=qtype, rounding=rounding, **options)

    for shift, held in itertools.product(range(32), [(), shape[1:]]):
        multiplier = np.int32(rng.integers(2**30, 2**31, held) & -(1 << rng.choice([0, 29])))
        bias = np.int32(rng.integers(-(2**30), 2**30, held) >> rng.integers(0, 25))
        acc = rng.integers(-(2**qtype.bits), 2**qtype.bits, shape) << shift
        acc += (rng.integers(-2, 3, shape) << shift >> 1) + rng.integers(-2, 3, shape) - bias
        acc[:2] = [[INT32_MIN], [INT32_MAX]]
        acc, zero_point = np.int32(acc.clip(INT32_MIN, INT32_MAX)), samples.zero_points(rng, qtype)
        unbounded = oracle.output_stage(acc, multiplier, shift, qtype, rounding, bias, zero_point)
        for bounds in (oracle.code_range(qtype), sorted(samples.codes(rng, qtype, 2).tolist())):
            result = stage(acc, multiplier, shift, bias, zero_point, *bounds)
            assert_same(result, unbounded.clip(*bounds))


@pytest.mark.parametrize("rounding", oracle.MODES)
def test_ties(backend, rounding):
    acc = np.arange(-(2**15), 2**15, dtype=np.int32)
    for multiplier, shift in [(2**30, 0), (2**30, 1), (3 * 2**29, 4), (2**30 + 1, 3), (2**27, -2)]:
        result = jq.output_stage(acc, multiplier, shift, qtype=np.int16, rounding=rounding)
        assert_same(result, oracle.output_stage(acc, multiplier, shift, jq.QSYMM16, rounding))


@pytest.mark.parametrize("rounding", ["double", "half_even"])
@pytest.mark.parametrize(
    ("low", "high"), [(None, None), (0, None), (None, 0), (0, 0), (-7, 9), (-1000, 1000)]
)
def test_bounds(backend, low, high, rounding):
    acc = np.arange(-600, 600, dtype=np.int32)

    def stage(low, high):
        return jq.output_stage(acc, 2**30, 0, zero_point=3, min=low, max=high, rounding=rounding)

    unbounded = oracle.output_stage(acc, 2**30, 0, jq.QASYMM8_SIGNED, rounding, zero_point=3)
    expected = np.clip(unbounded.astype(int), low, high).astype(np.int8)
    assert_same(stage(low, high), expected)
    assert_same(jax.jit(stage)(low, high), expected)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_channels_on_any_axis(backend, axis):
    rng, shape = np.random.default_rng(1), (3, 5, 40)
    acc = rng.integers(-5000, 5000, shape)
    multiplier = rng.integers(2**30, 2**31, shape[axis])
    bias = rng.integers(-999, 999, shape[axis])
    result = jq.output_stage(acc, multiplier, 5, bias=bias, axis=axis)
    multiplier, bias = (samples.spread(p, shape, axis) for p in (multiplier, bias))
    assert_same(result, oracle.output_stage(acc, multiplier, 5, jq.QASYMM8_SIGNED, bias=bias))


def test_takes_the_zero_point_of_a_qparams():
    to = jq.QParams(0.1, 7, jq.QASYMM8)
    assert jq.output_stage(8, 2**30, 0, zero_point=to.zero_point, qtype=to.qtype) == 11
