"""A scan becomes a loop of integer layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from litert import TARGETS
from networks import (
    calibrate,
    check_everywhere,
    converted,
    decibels,
    in_float,
    kernel,
    kinds,
    normal,
)
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W = {"in": kernel(4, 24), "again": kernel(8, 24), "joined": kernel(12, 8), "stack": kernel(3, 4, 4)}
X = normal(16, 5, 4)


def gru_cell(w, h, x):
    (a, b, c), (d, e, f) = (jnp.split(y, 3, -1) for y in (x @ w["in"], h @ w["again"]))
    kept = nn.sigmoid(b + e)
    return (1 - kept) * jnp.tanh(c + nn.sigmoid(a + d) * f) + kept * h


def over_time(cell, x, units=8, first=None, **options):
    first = jnp.zeros((len(x), units)) if first is None else first
    last, ys = lax.scan(lambda h, x: (cell(h, x),) * 2, first, x.swapaxes(0, 1), **options)
    return last, ys.swapaxes(0, 1)


def gru(w, x, **options):
    return over_time(lambda h, x: gru_cell(w, h, x), x, len(w["again"]), **options)


def masked(w, x):
    def step(h, pair):
        return jnp.where(pair[1], gru_cell(w, h, pair[0]), h), None

    steps = x.swapaxes(0, 1)
    return lax.scan(step, jnp.zeros((len(x), 8)), (steps, steps[..., :1] > -99))[0]


LOOPS = {
    "all steps": lambda w, x: gru(w, x)[1],
    "in reverse, from a state": lambda w, x: gru(w, x, first=x[:, :2].reshape(-1, 8), reverse=True)[
        0
    ],
    "two layers": lambda w, x: gru(w, gru(w, x)[1][..., :4])[0],
    "joined": lambda w, x: over_time(
        lambda h, x: jnp.tanh(jnp.concatenate([x, h], 1) @ w["joined"]), x
    )[1],
    "masked": masked,
    "counted": lambda w, x: lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w["stack"][0]) + x, x),
}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop(name, target, tmp_path):
    model = check_everywhere(LOOPS[name], W, X, tmp_path, target, least_decibels=24)
    assert kinds(model).count("loop") == 1 + (name == "two layers")


@pytest.mark.thorough
def test_a_loop_in_16_bits(tmp_path):
    check_everywhere(LOOPS["all steps"], W, X, tmp_path, least_decibels=38, activations=16)


@pytest.mark.thorough
def test_a_scan_over_weights_gives_each_step_its_layers(tmp_path):
    def fn(w, x):
        return lax.scan(lambda h, m: (h + nn.relu(h @ m), h.mean(1)), x, w["stack"])[1].swapaxes(
            0, 1
        )

    assert kinds(check_everywhere(fn, W, X, tmp_path)).count("dense") == 2


@pytest.mark.thorough
def test_the_weights_are_held_once(tmp_path):
    w, x = {"in": kernel(16, 192), "again": kernel(64, 192)}, normal(4, 32, 16)
    model = check_everywhere(LOOPS["all steps"], w, x, tmp_path)
    assert model.nbytes < 21_000
    assert (tmp_path / "model.tflite").stat().st_size < 4 * sum(map(np.size, w.values()))


@pytest.mark.thorough
def test_a_loop_composes(backend, tmp_path):
    fn = LOOPS["all steps"]
    model, found = converted(fn, W, X)
    jq.save(model, tmp_path / "model.safetensors")
    loaded = jq.load(tmp_path / "model.safetensors")
    assert_same(jax.jit(lambda m: jax.vmap(m)(X[:3]))(loaded).dequantize(), found[:3])
    assert model.intermediates(X)["again"].shape == (16, 5, 24)


@pytest.mark.thorough
def test_a_loop_is_reported_and_trains():
    fn = LOOPS["two layers"]
    scales = calibrate(fn, W, X)
    rows = jq.report(fn, jq.convert(fn, scales, W, X), W, X)
    assert {"again", "again_1"} < {row.name for row in rows}
    assert all(20 < row.snr < 60 for row in rows)
    simulated = jq.simulate(fn, scales)
    found, expected = (jax.grad(lambda w, f=f: jnp.sin(f(w, X)).sum())(W) for f in (simulated, fn))
    assert min(decibels(found[name], expected[name]) for name in ("in", "again")) > 18
    assert np.isnan(simulated(W | {"again": W["again"] * np.nan}, X)).all()


@pytest.mark.thorough
def test_a_loop_may_hold_floats():
    def fn(w, x):
        return over_time(lambda h, x: jnp.sort(gru_cell(w, h, x)), x)[1]

    model, found = converted(fn, W, X)
    assert in_float(model) == ["sort_0"]
    assert decibels(found, fn(W, X)) > 20
    scales = calibrate(fn, W, X, recipe=jq.Recipe(overrides={"*": "float"}, outputs="float"))
    for found in jq.convert(fn, scales, W, X)(X), jq.simulate(fn, scales)(W, X):
        np.testing.assert_allclose(found, fn(W, X), atol=2e-3)  # as near as a GPU multiplies
    assert in_float(converted(fn, W, X, overrides={"scan_0": "float"})[0]) == ["scan_0"]


@pytest.mark.thorough
@pytest.mark.usefixtures("on_cpu")
def test_tokens_and_a_loop_run_on_an_explicit_mesh():
    def fn(w, ids):
        token = jnp.tile(w["stack"][:1, :1], (len(ids), 1, 1))
        return gru(w, jnp.concatenate([token, jnp.asarray(w["in"].T)[ids]], 1))[0]

    ids = np.int32(abs(X[..., 0]) * 6)
    model, expected = converted(fn, W, ids)
    mesh = jax.make_mesh(
        (4,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        assert_same(jax.jit(model)(jax.device_put(ids, jax.P("data"))).dequantize(), expected)


def test_integer_carries_that_start_from_constants():
    def fn(_, x):
        return jnp.interp(x, np.float32([-1, 0, 1, 2]), np.float32([1, 0, 1, 4])) * x[:, :1]

    x = normal(64, 4)
    assert decibels(jq.convert(fn, calibrate(fn, (), x), (), x)(x).dequantize(), fn((), x)) > 20
