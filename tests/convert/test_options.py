"""The options of a calibration travel with the scales, and are no entries of them."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from networks import calibrate, decibels, in_float, kernel, kinds, mlp, mlp_weights, normal, reals
from samples import assert_same

import jaxquant as jq
from jaxquant._convert.match import matching

pytestmark = pytest.mark.usefixtures("lenient")
W, X = mlp_weights(), normal(8, 12)


def with_float_outputs():
    return calibrate(mlp, W, X, recipe=jq.Recipe(outputs="float"))


def test_they_outlast_copies_edits_and_training(tmp_path):
    scales = with_float_outputs()
    assert all(key.startswith(("input", "hidden", "head")) for key in scales)
    expected = jq.convert(mlp, scales, W, X)(X)
    assert isinstance(expected, jax.Array)

    jq.save(scales, tmp_path / "scales.safetensors")
    gradients = jax.grad(lambda s: jq.simulate(mlp, s)(W, X).sum())(scales)
    updates, _ = (still := optax.adam(0.0)).update(gradients, still.init(scales))
    edited = scales | {"input": jq.QParams(scales["input"].scale, scales["input"].zero_point)}
    for same in (
        dict(scales),
        copy.deepcopy(scales),
        pickle.loads(pickle.dumps(scales)),
        jq.load(tmp_path / "scales.safetensors"),
        optax.apply_updates(scales, updates),
        edited,
    ):
        assert_same(jq.convert(mlp, same, W, X)(X), expected)


@pytest.mark.parametrize("name", ["float_outputs", "exact_activations", "first_kinds"])
@pytest.mark.parametrize("is_product", [True, False])
def test_a_weight_may_have_the_name_of_an_option(name, is_product):
    def fn(w, x):
        (array,) = w.values()
        return x @ array if is_product else jnp.asarray(array)[(x[:, 0] > 0).astype(np.int32)]

    results = []
    for w in {name: kernel(12, 5)}, {"other": kernel(12, 5)}:
        results.append(jq.convert(fn, calibrate(fn, w, X), w, X)(X))
    jax.tree.map(assert_same, *results)


def test_a_report_reads_the_function_once(monkeypatch):
    model = pickle.loads(pickle.dumps(jq.convert(mlp, with_float_outputs(), W, X)))
    calls, apply = [], matching.apply_patterns
    monkeypatch.setattr(matching, "apply_patterns", lambda *a: calls.append(1) or apply(*a))
    assert jq.report(mlp, model, W, X)[-1].snr > 30
    assert len(calls) == 1


def test_a_scan_in_float_leaves_the_other_layers_as_they_are():
    def fn(w, x):
        def step(h, x):
            return (h := jnp.tanh(x + h @ w["loop"])), h

        h = jax.nn.standardize(x) @ w["first"]
        return jax.nn.gelu(lax.scan(step, jnp.zeros((len(x), 8)), h.swapaxes(0, 1))[0]) @ w["first"]

    w, x = {"first": kernel(8, 8), "loop": kernel(8, 8, seed=1)}, normal(16, 5, 8)
    scales = calibrate(fn, w, x, recipe=jq.Recipe(overrides={"scan_0": "float"}))
    model = jq.convert(fn, dict(scales), w, x)
    assert in_float(model) == ["scan_0"]
    assert {"layer_norm", "dense"} <= set(kinds(model))
    assert_same(jq.simulate(fn, scales)(w, x), reals(model(x)))
    assert decibels(reals(model(x)), fn(w, x)) > 25
