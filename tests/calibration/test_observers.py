import functools

import jax
import numpy as np
import oracle
import pytest
from jax.sharding import PartitionSpec as P
from samples import assert_same

import jaxquant as jq

KINDS = [jq.MinMaxObserver, jq.MovingAverageObserver, jq.HistogramObserver]
every_kind = pytest.mark.parametrize("kind", KINDS)
# Later batches are wider, so that a histogram has to grow.
BATCHES = np.float32(np.random.default_rng(0).laplace(1, 1, (4, 3000, 3)))
BATCHES *= np.float32([1, 0.1, 3, 5])[:, None, None]


def observe(observer, batches):
    return functools.reduce(type(observer).update, batches, observer)


def assert_alike(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), a, b)


@pytest.mark.parametrize("kind", [jq.MinMaxObserver, jq.HistogramObserver])
@pytest.mark.parametrize("channels", [None, 3])
def test_minmax_is_that_of_all_the_finite_data(kind, channels):
    batches = BATCHES.copy()
    batches[1, :3, 0] = np.nan, np.inf, -np.inf
    params = observe(kind(channels), batches).choose_params(jq.QASYMM8)
    scale, zero_point = oracle.minmax_params(batches, jq.QASYMM8, channels and (0, 1))
    assert_same(params.scale, scale.squeeze())
    assert_same(params.zero_point, np.float32(zero_point.squeeze()))
    assert params.axis == (channels and -1)


def test_moving_average():
    observer = observe(jq.MovingAverageObserver(momentum=0.75), [[-8, 4], [0, 0], [-4, 248]])
    params = observer.choose_params(jq.QType(2, signed=False))
    assert params.scale == ((0.75 * 8 + 0.25 * 4) + (0.75 * 4 + 0.25 * 248)) / 3


def test_a_histogram_counts_as_numpy_does_in_any_order():
    observer = observe(jq.HistogramObserver(), BATCHES)
    assert_same(observer.counts, np.float32(np.histogram(BATCHES, 4096, (-64, 64))[0]))
    assert_same(observe(jq.HistogramObserver(), BATCHES[::-1]).counts, observer.counts)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["percentile", "mse", "entropy"])
def test_a_histogram_serves_every_method(method):
    options = {"qtype": jq.QType(5), "method": method, "percentile": 99}
    streamed = observe(jq.HistogramObserver(3), BATCHES).choose_params(**options)
    whole = jq.choose_params(BATCHES, axis=-1, **options)
    np.testing.assert_allclose(streamed.scale, whole.scale, rtol=0.04)


@every_kind
def test_as_a_scan_carry(kind):
    scanned, _ = jax.lax.scan(lambda observer, x: (observer.update(x), None), kind(3), BATCHES)
    assert_alike(scanned, observe(kind(3), BATCHES))


@every_kind
def test_merging_across_devices(kind, on_cpu):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P())
    def on_each_device(x):
        return kind(3).update(x).merge_across("data")

    merged = jax.jit(on_each_device)(BATCHES)
    assert_alike(merged, functools.reduce(kind.merge, map(kind(3).update, BATCHES), kind(3)))
    if kind is jq.MovingAverageObserver:
        assert_alike(merged.above, BATCHES.max(1).mean(0))
    else:
        assert_alike(merged, observe(kind(3), BATCHES))


@every_kind
def test_bad_input(kind):
    with pytest.raises(ValueError, match="batches that update.. has seen must be at least 1"):
        kind().choose_params()
    with pytest.raises(ValueError, match="x must hold at least one value"):
        kind().update([])
    with pytest.raises(ValueError, match="x must have 2 channels on axis -1"):
        kind(2).update(BATCHES)
    with pytest.raises(ValueError, match="other must have the channels"):
        kind(2).merge(kind(3))
    with pytest.raises(ValueError, match="axis=0 needs channels"):
        kind(axis=0)
