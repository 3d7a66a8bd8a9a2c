"""The one rounding of averages and sums, against exact fractions."""

from fractions import Fraction

import jax
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, random_qarray

import jaxquant as jq
from jaxquant import ops


@np.vectorize(otypes=[np.float64])
def rounded(total, count, above, below, rounding):
    x = Fraction(int(total), int(count)) * Fraction(float(above)) / Fraction(float(below))
    if rounding == "half_away":
        return int(x + Fraction(1 if x > 0 else -1, 2))
    return round(x) if rounding == "half_even" else int(x)


def expected(centred, count, q, to, rounding):
    """Rounds `centred / count`. The parameters are per tensor or along the last axis."""
    above, offset = (np.asarray(p).ravel() for p in (q.scale, q.zero_point))
    below, zero_point = above, offset
    if to is not None:
        below, zero_point = (np.asarray(p).ravel() for p in (to.scale, to.zero_point))
    if rounding in oracle.FIXED_POINT_MODES:
        multiplier, shift = oracle.quantize_multiplier(np.float64(above) / np.float64(below))
        extra = np.minimum(np.int64(np.log2(count)), 31 - shift)
        steps = oracle.rescale(centred, (multiplier << extra) // count, shift + extra, rounding)
    else:
        raw = offset * ((above == below) & (offset == zero_point))
        steps = rounded(centred + raw * np.int64(count), count, above, below, rounding) - raw
    return oracle.saturate(steps + zero_point, (to or q).qtype)


def run(backend, function, *arguments):
    """Fails unless the kernel finishes the sums."""
    compiled = jax.jit(lambda *given: function(*given).values).lower(*arguments).compile()
    assert ('target="jaxquant_round_sums_v1"' in compiled.as_text()) == (backend != "jnp")
    return compiled(*arguments)


def target(kind, q):
    scale, zero_point = (np.asarray(p).squeeze() for p in (q.scale, q.zero_point))
    axis = -1 if scale.ndim else None
    if kind == "mixed":  # Some channels keep their parameters, and the others do not.
        factors = np.resize(np.float32([1, 0.3, 2]), q.shape[-1])
        return jq.QParams(scale * factors, zero_point + 0 * np.int32(factors), q.qtype, axis=-1)
    return {
        "none": None,
        "equal": jq.QParams(scale, zero_point, q.qtype, axis=axis),
        "ties": jq.QParams(scale / 2, 3 + 0 * zero_point, jq.QType(16), axis=axis),
        "narrow": jq.QParams(scale.max() * 1.7, 9, jq.QType(4, False)),
    }[kind]


TARGETS = ("none", "equal", "ties", "narrow", "mixed")


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize(
    ("kind", "axis", "counts_padding"),
    [(kind, (None, -1)[i % 2], i % 3 == 0) for i, kind in enumerate(TARGETS * 2)],
)
def test_avg_pool(backend, rounding, kind, axis, counts_padding):
    qtype = jq.QASYMM8 if counts_padding else jq.QASYMM8_SIGNED
    q = random_qarray(np.random.default_rng(0), qtype, (2, 7, 6, 19 if axis else 3), axis)
    to, options = target(kind, q), {"window": (4, 3), "strides": (1, 2), "padding": "SAME"}
    sums, counts = (
        oracle.windows(a, **options).sum((4, 5))
        for a in (samples.centred(q), np.ones(q.shape, int))
    )
    options |= {"count_include_pad": counts_padding, "rounding": rounding}
    found = run(backend, lambda q, to: ops.avg_pool(q, to=to, **options), q, to)
    assert_same(found, expected(sums, 12 if counts_padding else counts, q, to, rounding))


@pytest.mark.parametrize("rounding", oracle.MODES)
@pytest.mark.parametrize(
    ("qtype", "count", "kind"),
    [
        (jq.QASYMM8_SIGNED, 2, "none"),
        (jq.QASYMM8_SIGNED, 98, "ties"),
        (jq.QASYMM8, 32896, "none"),  # This is the last count whose totals are below 2**23.
        (jq.QASYMM8, 70002, "none"),
        (jq.QASYMM16, 126, "equal"),
        (jq.QASYMM16, 2**15, "none"),
        (jq.QSYMM16, 1000, "ties"),
    ],
    ids=str,
)
def test_means_on_and_beside_every_boundary(backend, rounding, qtype, count, kind):
    rng = np.random.default_rng(1)
    halves = rng.integers(2 * qtype.qmin + 1, 2 * qtype.qmax, 45)
    totals = halves * count // 2 + np.resize([-1, 0, 1], 45)
    codes = (totals + np.arange(count)[:, None]) // count
    q = jq.QArray(codes, jq.QParams(0.037, samples.zero_points(rng, qtype), qtype))
    to = target(kind, q)
    found = run(backend, lambda q, to: ops.mean(q, 0, to=to, rounding=rounding), q, to)
    assert_same(found, expected(samples.centred(q).sum(0), count, q, to, rounding))


@pytest.mark.parametrize("rounding", oracle.MODES)
def test_sums_under_vmap_with_extreme_scales(backend, rounding):
    q = random_qarray(np.random.default_rng(2), jq.QASYMM8, (5, 4, 40), -1)
    scales = np.float32([2.0**-125, 1e-7, q.scale.ravel()[0] * 2, 0.3, 1e7, 2.0**126])

    def total(scale):
        return ops.sum(q, (0, 1), to=jq.QParams(scale, -7), rounding=rounding)

    sums = samples.centred(q).sum((0, 1))
    rows = [expected(sums, 1, q, jq.QParams(scale, -7), rounding) for scale in scales]
    assert_same(run(backend, jax.vmap(total), scales), np.stack(rows))


def test_each_shard_runs_the_kernel(backend):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    q = random_qarray(np.random.default_rng(3), jq.QASYMM8, (4, 6, 10), -1)
    to, sharding = target("mixed", q), jax.NamedSharding(mesh, jax.P("x"))

    def mean(codes):
        return ops.mean(q._replace(values=codes), 1, to=to)

    found = run(backend, mean, jax.device_put(q.values, sharding))
    assert found.sharding.spec[0] == "x"
    assert_same(found, expected(samples.centred(q).sum(1), 6, q, to, "half_even"))


def test_an_average_leaves_its_scale_differentiable():
    def total(scale):
        q = jq.QArray([[[2], [4]]], jq.QParams(scale))
        return ops.avg_pool(q, 2, padding=1, count_include_pad=True).scale.sum()

    assert jax.grad(total)(0.5) == 1
