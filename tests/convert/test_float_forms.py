"""Every kind of layer has a float form, which trains, reports, is stored, and runs on a target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_kind import (
    CASES,
    IDS,
    TOKENS,
    W,
)
from litert import TARGETS
from networks import (
    calibrate,
    conv,
    decibels,
    in_float,
    kernel,
    kinds,
    mlp,
    mlp_weights,
    normal,
    operator_names,
    reals,
    run_file,
)
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
RECIPES = {
    "dynamic": {"activations": "DYNAMIC"},
    "float": {"overrides": {"*": "float"}, "outputs": "float"},
}
# Sums of floats differ in their last bits. A dynamic product turns a few of those into whole steps.
NEAR = {"float": 100, "dynamic": 50}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", RECIPES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("on_cpu")
def test_a_file_runs_on_each_target_and_loads_again(name, form, target, tmp_path):
    fn, x = CASES[name]
    scales = calibrate(fn, W, x, recipe=jq.Recipe(**RECIPES[form]), target=target)
    model = jq.convert(fn, scales, W, x[:1])
    assert model.target == target
    assert not any(layer.holds_codes for layer in model.layers)
    assert decibels(found := model(x), fn(W, x)) > (100 if form == "float" else 30)
    theirs, content = run_file(model, x, tmp_path)
    assert decibels(theirs, found) > NEAR[form]
    assert "QUANTIZE" not in operator_names(content)
    loaded = jq.tflite.load(content, target=target)
    assert decibels(np.concatenate([loaded(each[None]) for each in x]), found) > NEAR[form]
    assert decibels(run_file(loaded, x[:1], tmp_path)[0], found[:1]) > NEAR[form]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mobile", "transformer"])
@pytest.mark.thorough
def test_a_dynamic_model_is_simulated_reported_and_stored(backend, name, tmp_path):
    fn, x = CASES[name]
    scales = calibrate(fn, W, x, recipe=jq.Recipe(activations="dynamic"))
    model = jq.convert(fn, scales, W, x[:1])
    found = model(x)
    assert decibels(jq.simulate(fn, scales)(W, x), found) > NEAR["dynamic"]
    rows = {row.name: row for row in jq.report(fn, model, W, x)}
    assert all(rows[name].in_float for name in in_float(model))
    assert list(rows.values())[-1].snr == pytest.approx(decibels(found, fn(W, x)), abs=0.5)
    jq.save((scales, model), tmp_path / "both.safetensors")
    stored, loaded = jq.load(tmp_path / "both.safetensors")
    assert_same(loaded(x), found)
    assert_same(jq.convert(fn, stored, W, x[:1])(x), found)
    assert decibels(jax.vmap(model)(x), found) > NEAR["dynamic"]


@pytest.mark.cuda
@pytest.mark.products
def test_a_dynamic_product_quantizes_each_row_over_its_own_range(backend):
    def fn(w, x):
        return x @ w["q"] + w["b"]

    x = TOKENS * np.float32([1e-3, 1, 5, 40, 1e3])[:, None]
    model = jq.convert(fn, calibrate(fn, W, x, recipe=jq.Recipe(activations="dynamic")), W, x)
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    step, weight_step = (high - low) / 255, abs(W["q"]).max(0) / 127
    zero_point = np.rint(-128 - low / step)
    codes = np.clip(np.rint(x / step) + zero_point, -128, 127) - zero_point
    expected = (codes @ np.rint(W["q"] / weight_step)) * (step * weight_step) + W["b"]
    # The sums are exact, and so only the three float operations after them round.
    np.testing.assert_allclose(model(x), expected, rtol=1e-6, atol=1e-6)


def test_a_dynamic_model_trains_and_shows_nan():
    w, x = mlp_weights(), normal(16, 12)
    simulated = jq.simulate(mlp, calibrate(mlp, w, x, recipe=jq.Recipe(activations="dynamic")))
    found, expected = (jax.grad(lambda w, f=f: jnp.sin(f(w, x)).sum())(w) for f in (simulated, mlp))
    assert min(jax.tree.leaves(jax.tree.map(decibels, found, expected))) > 15
    x[3, 0] = np.nan
    assert np.isnan(simulated(w, x)).all(1).tolist() == (np.arange(16) == 3).tolist()
    w["hidden"]["w"][0, 0] = np.nan
    assert np.isnan(simulated(w, x)).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "recipe",
    [
        {"overrides": {"hidden": "float"}},
        {"overrides": {"head": {"activations": "dynamic"}}},
        {"activations": "dynamic", "overrides": {"hidden": {"activations": 8}}},
        {"outputs": "float"},
        {"outputs": "float", "activations": 16},
    ],
    ids=str,
)
def test_forms_mix_in_a_file(recipe, target, tmp_path):
    w, x = mlp_weights(), normal(16, 12)
    model = jq.convert(
        mlp, calibrate(mlp, w, x, recipe=jq.Recipe(**recipe)), w, x[:1], target=target
    )
    assert kinds(model).count("dense") == 2
    assert decibels(found := reals(model(x)), mlp(w, x)) > 30
    assert decibels(run_file(model, x, tmp_path)[0], found) > NEAR["dynamic"]


def test_quantized_weights_take_a_byte_each(tmp_path):
    def fn(w, ids):
        h = jnp.asarray(w["table"])[ids][:, None]
        return conv(h, w["depthwise"], feature_group_count=256) @ w["head"]

    w = {"table": normal(500, 256), "depthwise": kernel(1, 255, 1, 256), "head": kernel(256, 256)}
    scales = calibrate(fn, w, IDS, recipe=jq.Recipe(activations="dynamic"))
    assert {"depthwise/float", "depthwise/weights", "head/dynamic", "head/weights"} < scales.keys()
    model, size = jq.convert(fn, scales, w, IDS), sum(x.nbytes for x in w.values())
    assert max(model.nbytes, len(run_file(model, IDS, tmp_path)[1])) < 0.28 * size


def test_attention_in_float_runs_on_its_kernel(backend, lenient):
    def fn(w, x):
        heads = (x["tokens"] * own for own in w)
        return jax.nn.dot_product_attention(*heads, mask=x["mask"][:, None, None])

    rng = np.random.default_rng(0)
    w = list(rng.normal(size=(3, 4, 8)).astype(np.float32))
    x = {"tokens": np.float32(rng.normal(size=(3, 12, 4, 8))), "mask": rng.random((3, 12)) > 0.3}
    scales = jq.calibrate(fn, w, [x], recipe=jq.Recipe(activations="dynamic"))
    model = jq.convert(fn, scales, w, x)
    text = jax.jit(model).lower(x).as_text()
    assert text.count("@jaxquant_attention") == (backend != "jnp")
    assert text.count("stablehlo.dot_general") == 2 * (backend == "jnp")
    assert decibels(model(x), fn(w, x)) > NEAR["float"]
