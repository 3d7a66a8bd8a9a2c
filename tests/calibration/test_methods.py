import jax
import numpy as np
import oracle
import pytest
from samples import assert_same

import jaxquant as jq

every_method = pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "entropy"])
HEAVY_TAILS = np.float32(np.random.default_rng(0).standard_t(4, 50000) + 1)


def squared_error(x, scale, zero_point, qtype):
    return ((oracle.fake_quantize(x, np.float32(scale), int(zero_point), qtype) - x) ** 2).mean()


def test_percentile_equals_numpys():
    low, high = np.percentile(HEAVY_TAILS, [1, 99])
    params = jq.choose_params(HEAVY_TAILS, jq.QASYMM8, method="Percentile", percentile=99)
    np.testing.assert_allclose(params.scale, (high - low) / 255, rtol=1e-4)
    assert params.zero_point == round(-low / (high - low) * 255)
    params = jq.choose_params(HEAVY_TAILS, jq.QSYMM8, method="percentile", percentile=99)
    np.testing.assert_allclose(params.scale * 127, np.percentile(abs(HEAVY_TAILS), 99), rtol=1e-4)


@pytest.mark.parametrize("qtype", [jq.QType(3), jq.QType(4, symmetric=True)], ids=repr)
def test_mse_is_as_good_as_trying_everything(qtype):
    x = HEAVY_TAILS[:3000]
    zero_points = [0] if qtype.symmetric else range(qtype.qmin, qtype.qmax + 1)
    best = min(squared_error(x, s, z, qtype) for s in np.geomspace(0.1, 5, 99) for z in zero_points)
    params = jq.choose_params(x, qtype, method="mse")
    assert squared_error(x, params.scale, params.zero_point, qtype) < 1.03 * best


def test_entropy_drops_an_outlier_and_keeps_a_flat_distribution():
    rng = np.random.default_rng(1)
    bell = np.float32(np.r_[rng.normal(size=50000), 40])
    assert 2.5 < jq.choose_params(bell, jq.QSYMM8, method="entropy").scale * 127 < 8
    flat = np.float32(rng.uniform(-1, 1, 50000))
    assert jq.choose_params(flat, jq.QSYMM8, method="entropy").scale * 127 > 0.95


@every_method
@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QSYMM8], ids=repr)
def test_awkward_data_gets_usable_parameters(method, qtype):
    ramp = np.linspace(-1, 1, 200)
    rows = {
        "zeros": 0 * ramp,
        "nothing finite": np.nan * ramp,
        "constant": 0 * ramp + 3,
        "negative constant": 0 * ramp - 3,
        "tiny": 1e-30 * ramp,
        "huge": 3e38 * ramp,
        "sparse": np.r_[np.zeros(199), 2],
        "partly finite": np.r_[np.inf, np.nan, -np.inf, ramp[3:]],
    }
    x = np.float32(list(rows.values()))
    params = jq.choose_params(x, qtype, axis=0, method=method)
    assert params.scale[:2].tolist() == [1, 1]
    assert (jq.fake_quantize(np.zeros_like(x), params) == 0).all()
    restored = np.asarray(jq.fake_quantize(x, params), np.float64)
    for name, row, found in zip(rows, x, restored, strict=True):
        finite = np.isfinite(row)
        error = abs(found[finite] - row[finite]).max(initial=0)
        assert error <= 0.05 * abs(row[finite]).max(initial=0), name


@pytest.mark.thorough
@every_method
def test_axes_blocks_and_vmap_agree_with_each_group_alone(method):
    def choose(x, **granularity):
        return jq.choose_params(x, jq.QType(4), method=method, **granularity)

    x = HEAVY_TAILS[:512].reshape(4, 128)
    alone = np.float32([jax.tree.leaves(choose(row)) for row in x]).T
    for params in (
        choose(x.T, axis=-1),
        choose(x.reshape(2, 256), axis=1, block_size=128),
        jax.jit(jax.vmap(choose))(x),
    ):
        assert_same(np.reshape(jax.tree.leaves(params), (2, 4)), alone)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "best"}, "method must be one of 'minmax', .* got 'best'"),
        ({"percentile": 0}, "percentile must be above 0 and at most 100, got 0"),
        ({"percentile": 100.5}, "percentile must be above 0"),
        ({"percentile": np.nan}, "percentile must be above 0"),
        ({"x": np.zeros((0, 3))}, r"x must hold at least one value, got shape \(0, 3\)"),
        ({"axis": 1}, "axis must be from -1 to 0"),
        ({"axis": 0, "block_size": 2}, "block_size must divide the size 3"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jq.choose_params(**{"x": [1.0, 2.0, 3.0]} | arguments)
