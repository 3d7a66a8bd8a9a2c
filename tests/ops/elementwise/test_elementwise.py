import operator

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, centred, random_qarray, reals

import jaxquant as jq
from jaxquant import ops

IN_FLOAT = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}
ARITHMETIC = ("add", "subtract", "multiply")
# Ratios that put many results on ties, ones that put none there, and ones for the slower paths.
SCALES = [
    (0.5, 0.25, 1),
    (0.1, 0.1, 0.2),
    (0.0213, 0.0471, 0.0533),
    (3e-9, 7, 11),
    (1e30, 3e37, 1e36),
]


@np.errstate(all="ignore")
def expected(name, a, b, to, rounding, factor=1):
    scale, zero_point, qtype = samples.target(to)
    scale /= np.float32(factor)
    if rounding in oracle.FLOAT_MODES:
        return oracle.quantize(
            IN_FLOAT[name](reals(a), reals(b)), scale, zero_point, qtype, rounding
        )
    a_scale, b_scale = np.float64(a.scale), np.float64(b.scale)
    if name == "multiply":
        total, ratio = centred(a) * centred(b), a_scale * b_scale / scale
    else:
        twice, shift = 2 * np.maximum(a_scale, b_scale), 15 if a.qtype.bits > 8 else 20
        x, y = (
            oracle.rescale(centred(q) << shift, *oracle.quantize_multiplier(s / twice), rounding)
            for q, s in ((a, a_scale), (b, b_scale))
        )
        total, ratio = IN_FLOAT[name](x, y), twice / 2**shift / scale
    return oracle.output_stage(
        total, *oracle.quantize_multiplier(ratio), qtype, rounding, 0, zero_point
    )


def check_all_pairs(name, qtype, rounding):
    rng, codes = np.random.default_rng(0), samples.all_codes(qtype)
    for scales in SCALES:
        first, second, to = (jq.QParams(s, samples.zero_points(rng, qtype), qtype) for s in scales)
        a, b = map(jq.QArray, np.meshgrid(codes, codes), (first, second))
        found = getattr(ops, name)(a, b, to=to, rounding=rounding)
        assert_same(found.values, expected(name, a, b, to, rounding))


@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED], ids=repr)
@pytest.mark.parametrize("name", IN_FLOAT)
def test_all_pairs(backend, name, qtype):
    check_all_pairs(name, qtype, "half_even")


@pytest.mark.parametrize("rounding", oracle.MODES[1:])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_all_pairs_in_the_other_modes(backend, name, rounding):
    check_all_pairs(name, (jq.QSYMM8, jq.QASYMM8)[len(rounding + name) % 2], rounding)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["half_even", "double"])
def test_sums_next_to_ties(backend, rounding):
    """The kernels estimate a sum, and must know when that is not good enough."""
    rng, codes = np.random.default_rng(5), samples.all_codes(jq.QASYMM8)
    for _ in range(60):
        ratios = rng.integers(1, 55, 2) / 16 * (1 + rng.normal(0, 10 ** rng.uniform(-7, -4), 2))
        scales = np.append(ratios, 1) * samples.scales(rng)
        first, second, to = (jq.QParams(s, rng.choice([0, 99, 255]), jq.QASYMM8) for s in scales)
        a, b = map(jq.QArray, np.meshgrid(codes, codes), (first, second))
        for name in ("add", "subtract"):
            found = getattr(ops, name)(a, b, to=to, rounding=rounding)
            assert_same(found.values, expected(name, a, b, to, rounding))


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["half_even", "double", "single"])
def test_products_next_to_ties(backend, rounding):
    rng, codes = np.random.default_rng(6), samples.all_codes(jq.QASYMM8)
    for _ in range(60):
        ratio = rng.integers(1, 9) / 2 ** rng.integers(0, 12)
        ratio *= 1 + rng.normal(0, 10 ** rng.uniform(-8, -4))
        scales = *(pair := samples.scales(rng, 2)), pair.prod() / ratio
        first, second, to = (jq.QParams(s, rng.choice([0, 99, 255]), jq.QASYMM8) for s in scales)
        a, b = map(jq.QArray, np.meshgrid(codes, codes), (first, second))
        found = ops.multiply(a, b, to=to, rounding=rounding)
        assert_same(found.values, expected("multiply", a, b, to, rounding))


@pytest.mark.parametrize("rounding", ["half_even", "double"])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_16_bits_with_an_activation(backend, name, rounding):
    rng, to = np.random.default_rng(1), jq.QParams(0.001, 0, jq.QSYMM16)
    a, b = (random_qarray(rng, jq.QSYMM16, (9999,), scale=(1e-4, 3e-4)) for _ in range(2))
    found = getattr(ops, name)(a, b, to=to, activation=(-2, 6), rounding=rounding)
    assert_same(found.values, np.clip(expected(name, a, b, to, rounding), -2000, 6000))


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["n n", "n 1", "3n n", "n1 13"])
def test_multiply_rounds_alike_at_every_length(backend, shapes):
    rng, to = np.random.default_rng(2), jq.QParams(0.0617, 3)
    pairs = [
        [
            random_qarray(rng, jq.QASYMM8_SIGNED, [n if c == "n" else int(c) for c in shape])
            for shape in shapes.split()
        ]
        for n in (range(1, 67) if backend != "jnp" else (1, 2, 9, 33))
    ]
    found = jax.jit(lambda pairs: [ops.multiply(*pair, to=to, scale=1 / 3) for pair in pairs])(
        pairs
    )
    for q, pair in zip(found, pairs, strict=True):
        assert_same(q.values, expected("multiply", *pair, to, "half_even", 1 / 3))


@pytest.mark.parametrize("rounding", ["half_even", "single"])
def test_mixed_types_per_axis_under_vmap(backend, rounding):
    rng, to = np.random.default_rng(3), jq.QParams(0.1, 100, jq.QASYMM8)
    a, b = (
        random_qarray(rng, jq.QASYMM8, (5, 5, 40), 0),
        random_qarray(rng, jq.QSYMM8, (1, 1, 40), 2),
    )
    row = b[0]
    found = jax.vmap(lambda a: ops.subtract(a, row, to=to, rounding=rounding))(a)
    assert_same(found.values, expected("subtract", a, b, to, rounding))


def test_widths_that_differ():
    rng, to = np.random.default_rng(4), jq.QParams(0.01, 9, jq.QASYMM16)
    a, b = (
        random_qarray(rng, jq.QASYMM16, (999,), scale=(1e-3, 2e-3)),
        random_qarray(rng, jq.QASYMM8, (999,)),
    )
    for name in ARITHMETIC:
        assert_same(
            getattr(ops, name)(a, b, to=to, rounding="double").values,
            expected(name, a, b, to, "double"),
        )


def test_exact_16_bit_product():
    a = jq.QArray([-32768, 32767, 5], jq.QParams(0.5, 0, jq.QSYMM16))
    assert ops.multiply(a, a, to=jnp.int32).tolist() == [2**30, 32767**2, 25]


@np.errstate(all="ignore")
def test_power_and_comparisons_on_all_pairs():
    codes = samples.all_codes(jq.QASYMM8_SIGNED)
    a, b = jq.QArray(codes[:, None], jq.QParams(0.125, 3)), jq.QArray(codes, jq.QParams(1 / 32, -7))
    powers = np.float64(reals(a)) ** np.float64(reals(b))
    assert_same(
        ops.power(a, b, to=jq.QParams(0.3, 1)).values, oracle.quantize(powers, 0.3, 1, a.qtype)
    )
    for name in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"):
        assert_same(getattr(ops, name)(a, b), getattr(np, name)(reals(a), reals(b)))


@pytest.mark.native
@pytest.mark.thorough
@pytest.mark.parametrize("rounding", ["half_even", "half_away", "double", "double_up", "single"])
@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED])
def test_sums_at_ties(backend, rounding, qtype):
    """Ratios that are multiples of a power of two take a kernel of their own, if no step rounds."""
    rng, codes = np.random.default_rng(7), samples.all_codes(qtype)
    for index in range(40):
        factors = (
            rng.integers(1, 128, 2) if index % 4 > 1 else rng.permutation([64, rng.integers(1, 65)])
        )
        scale = samples.scales(rng) if index % 2 else 2.0 ** rng.integers(-9, 3)
        scales = np.append(factors / 2 ** rng.integers(0, 10), 1) * scale
        first, second, to = (
            jq.QParams(s, qtype.qmin + rng.choice([0, 99, 255]), qtype) for s in scales
        )
        a, b = map(jq.QArray, np.meshgrid(codes, codes), (first, second))
        for name in ("add", "subtract"):
            found = getattr(ops, name)(a, b, to=to, rounding=rounding)
            assert_same(found.values, expected(name, a, b, to, rounding))


@pytest.mark.native
@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED])
@pytest.mark.parametrize("result", [jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QType(5)])
@pytest.mark.parametrize(("name", "scale"), [("add", 0.1), ("subtract", 0.1), ("multiply", 0.02)])
def test_float_steps_decide_ties_of_decimal_scales(backend, name, scale, result, qtype):
    """So many results are near a tie that the kernel stops estimating after its first stretch."""
    # Each of the two rows has a scale of its own, and ends inside a register.
    codes = samples.all_codes(qtype)[2:-3]
    a, b = (
        jq.QArray(
            np.stack([grid.ravel()] * 2),
            jq.QParams([0.05, 0.1], qtype.qmin + zero_point, qtype, axis=0),
        )
        for grid, zero_point in zip(np.meshgrid(codes, codes), (137, 108), strict=True)
    )
    to = jq.QParams(scale, (result.qmin + result.qmax) // 2 + 3, result)
    low, high = oracle.quantize(np.float32([-2, 6]), *samples.target(to))
    found = getattr(ops, name)(a, b, to=to, activation=(-2, 6))
    assert_same(found.values, expected(name, a, b, to, "half_even").clip(low, high))
