import numpy as np
import oracle
import pytest
import samples
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda

# Pairs of scales: ratios full of ties, ordinary ones, and those past the multiplier's range.
SHRINKING = [(0.05, 0.1), (0.3, 1.2), (0.0123, 0.0456), (1, 300), (1e-12, 1)]
GROWING = [(1, 1), (0.3, 0.2), (0.7, 0.003), (1, 1e-9), (1, 1e-12)]
EXTREME = [(2**126, 2**125), (2**-125, 3 * 2**-125), (2**126, 2**-125), (2**-125, 2**126), (1, 3)]


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize("target", [jq.QASYMM8, jq.QSYMM16], ids=repr)
@pytest.mark.parametrize("source", samples.STORAGE_TYPES, ids=repr)
def test_every_code(backend, source, target, rounding):
    rng = np.random.default_rng(0)
    codes = np.tile(samples.all_codes(source), (5, 1))
    for pairs in (SHRINKING, GROWING, EXTREME):
        given, wanted = np.float32(pairs).T[..., None]
        old = (given, samples.zero_points(rng, source, (5, 1)))
        new = (wanted, samples.zero_points(rng, target, (5, 1)), target)
        q = jq.QArray(codes, jq.QParams(*old, source))
        result = jq.requantize(q, jq.QParams(*new), rounding=rounding)
        assert_same(result.values, oracle.requantize(codes, *old, *new, rounding))


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize(
    ("source", "target"),
    [(jq.QASYMM8, jq.QASYMM8_SIGNED), (jq.QASYMM8_SIGNED, jq.QASYMM8)],
    ids=repr,
)
def test_many_bytes_with_one_scale_go_through_a_table(backend, source, target, rounding):
    rng = np.random.default_rng(3)
    codes = samples.codes(rng, source, 2**17 + 77)
    for given, wanted in SHRINKING + GROWING + EXTREME:
        old = (given, samples.zero_points(rng, source))
        new = (wanted, samples.zero_points(rng, target), target)
        q = jq.QArray(codes, jq.QParams(*old, source))
        result = jq.requantize(q, jq.QParams(*new), rounding=rounding)
        assert_same(result.values, oracle.requantize(codes, *old, *new, rounding))


@pytest.mark.parametrize("target", [*samples.NAMED_TYPES, jq.QType(3, narrow=True)], ids=repr)
@pytest.mark.parametrize("source", samples.NAMED_TYPES, ids=repr)
def test_any_type_to_any_type(backend, source, target):
    rng = np.random.default_rng(1)
    codes = samples.codes(rng, source, 300)
    old = (0.3, samples.zero_points(rng, source))
    new = (0.4 * 2.0 ** (source.bits - target.bits), samples.zero_points(rng, target), target)
    result = jq.requantize(jq.QArray(codes, jq.QParams(*old, source)), jq.QParams(*new))
    assert result.qtype == target
    assert_same(result.values, oracle.requantize(codes, *old, *new, "half_even"))


@pytest.mark.parametrize("rounding", ["half_even", "double"])
@pytest.mark.parametrize(
    ("old_layout", "new_layout"),
    [((0,), (1,)), ((1, 32), (1, 48)), ((1, 8), (1,)), ((0, 2), (1, 32)), ((1, 32), ())],
)
@pytest.mark.slow
def test_between_granularities(backend, old_layout, new_layout, rounding):
    rng, shape = np.random.default_rng(2), (6, 96)
    codes = samples.codes(rng, jq.QASYMM8, shape)
    source, *old = samples.random_params(rng, jq.QASYMM8, shape, *old_layout)
    target, *new = samples.random_params(rng, jq.QASYMM16, shape, *new_layout)
    result = jq.requantize(jq.QArray(codes, source), target, rounding=rounding)
    assert_same(result.values, oracle.requantize(codes, *old, *new, jq.QASYMM16, rounding))
