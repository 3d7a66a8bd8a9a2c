import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from networks import (
    calibrate,
    check_conversion,
    decibels,
    in_float,
    mlp,
    mlp_weights,
    normal,
)
from samples import assert_same

import jaxquant as jq

WEIGHTS, X = mlp_weights(), normal(65, 12)


def test_progress_is_shown_on_a_terminal_alone(capsys, monkeypatch):
    jq.calibrate(mlp, WEIGHTS, [X, X])
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jq.calibrate(mlp, WEIGHTS, [X, X])
    assert "2/2" in capsys.readouterr().err


@pytest.mark.usefixtures("quick_collections")
def test_scales_span_all_batches_and_keep_none():
    held = []

    def batches():
        for start in range(0, 65, 16):
            gc.collect()
            assert sum(batch() is not None for batch in held) <= 1
            held.append(weakref.ref(batch := np.float64(X[start : start + 16])))
            yield batch

    scales = jq.calibrate(mlp, WEIGHTS, batches())
    assert list(scales) == ["input", "hidden", "hidden/weights", "head", "head/weights"]
    hidden = np.maximum(X @ WEIGHTS["hidden"]["w"] + WEIGHTS["hidden"]["b"], 0)
    assert scales["input"].scale == pytest.approx(np.ptp(X) / 255)
    assert scales["hidden"].scale == pytest.approx(hidden.max() / 255, rel=1e-3)
    assert scales["hidden"].zero_point == -128
    np.testing.assert_allclose(
        scales["head/weights"].scale, abs(WEIGHTS["head"]["w"]).max(0) / 127, rtol=1e-6
    )
    assert oracle.code_range(scales["head/weights"].qtype) == (-127, 127)


def test_a_recipe_and_its_overrides():
    recipe = jq.Recipe(
        activations=8,
        weights=4,
        method="PERCENTILE",
        percentile=90,
        overrides={"H*": {"per_channel": False}, "head": {"weights": 6, "activations": "uint8"}},
    )
    with pytest.warns(match="costs the most is 'hidden'"):
        scales = calibrate(mlp, WEIGHTS, X, recipe=recipe)
    whole = calibrate(mlp, WEIGHTS, X)
    assert scales["input"].scale < 0.7 * whole["input"].scale
    assert [scales[f"{name}/weights"].qtype.bits for name in ("hidden", "head")] == [4, 6]
    assert scales["hidden/weights"].scale.shape == ()
    assert (scales["hidden"].qtype, scales["head"].qtype) == (jq.QASYMM8_SIGNED, jq.QASYMM8)


@pytest.mark.parametrize(
    "recipe",
    [jq.Recipe(weights=5), jq.Recipe(activations="uint8", weights="uint8", per_channel=False)],
    ids=["5-bit weights", "uint8"],
)
def test_other_recipes_that_litert_runs(recipe, tmp_path):
    check_conversion(mlp, WEIGHTS, X, tmp_path, recipe=recipe)


def test_a_layer_left_in_float():
    recipe = jq.Recipe(overrides={"head": "float"})
    model = check_conversion(mlp, WEIGHTS, X, recipe=recipe, strict=True)
    assert in_float(model) == ["head"]
    assert_same(model.layers[-2].arrays["w"], WEIGHTS["head"]["w"])


def test_a_dead_channel_keeps_its_bias(tmp_path):
    weights = mlp_weights()
    weights["head"]["w"][:, 0] *= 1e-12
    weights["head"]["b"][0] = 2
    check_conversion(mlp, weights, X, tmp_path, least_decibels=30)


def test_a_function_of_one_example():
    def fn(weights, row):
        return mlp(weights, row[None])[0]

    scales = jq.calibrate(fn, WEIGHTS, X, progress=False)
    model = jq.convert(fn, scales, WEIGHTS, X[0])
    assert model(X[0]).shape == (5,)
    simulated = jax.vmap(jq.simulate(fn, scales), (None, 0))(WEIGHTS, X)
    np.testing.assert_array_equal(simulated, model(X).dequantize())
    assert decibels(simulated, mlp(WEIGHTS, X)) > 30


@pytest.mark.usefixtures("lenient")
def test_several_inputs_and_outputs_and_integers():
    def fn(weights, x):
        logits = mlp(weights, x["features"] + jnp.asarray(X)[x["token"]])
        return logits, logits.argmax(1)

    x = {"features": X, "token": np.arange(65)[::-1]}
    scales = calibrate(fn, WEIGHTS, x)
    logits, classes = jq.convert(fn, scales, WEIGHTS, x)(x)
    assert decibels(logits.dequantize(), fn(WEIGHTS, x)[0]) > 30
    np.testing.assert_array_equal(classes, logits.values.argmax(1))
    np.testing.assert_array_equal(jq.simulate(fn, scales)(WEIGHTS, x)[1], classes)


def with_nan(array):
    return np.where(np.arange(array.shape[-1]) == 3, np.nan, array)


def sorting(weights, x):
    return jnp.sort(mlp(weights, x))


def other_scales(**changes):
    return calibrate(mlp, WEIGHTS, X) | changes


BAD = {
    "at least one batch": lambda: jq.calibrate(mlp, WEIGHTS, iter([])),
    "batch 1 has NaN or infinity in 'input'": lambda: jq.calibrate(mlp, WEIGHTS, [X, with_nan(X)]),
    "infinity in 'activation_0'": lambda: calibrate(lambda w, x: jnp.log(x), WEIGHTS, X),
    "layer 'head' has NaN": lambda: calibrate(
        mlp, WEIGHTS | {"head": jax.tree.map(with_nan, WEIGHTS["head"])}, X
    ),
    "'haed' matches no layer; the layers are input, hidden, head": lambda: calibrate(
        mlp, WEIGHTS, X, recipe=jq.Recipe(overrides={"haed": "float"})
    ),
    "on its own": lambda: calibrate(lambda w, x: mlp(w, x - x.mean(0, keepdims=True)), WEIGHTS, X),
    "rest of its batch": lambda: calibrate(lambda w, x: x - x.mean(0, keepdims=True), (), X[:1]),
    "run in float: sort_0": lambda: calibrate(sorting, WEIGHTS, X, strict=True),
    "would run in float": lambda: jq.convert(
        sorting, calibrate(sorting, WEIGHTS, X), WEIGHTS, X, strict=True
    ),
    "lack sort_0/float": lambda: jq.simulate(sorting, other_scales())(WEIGHTS, X),
    "have conv_0, which": lambda: jq.convert(mlp, other_scales(conv_0=jq.QParams(1)), WEIGHTS, X),
    r"shape \(2,\) for head,": lambda: jq.convert(
        mlp, other_scales(head=jq.QParams([1, 2], axis=-1)), WEIGHTS, X
    ),
    r"scales\['head'\]: scale must be positive": lambda: jq.simulate(
        mlp, other_scales(head=jax.tree.map(lambda leaf: leaf - 1, jq.QParams(0.5)))
    ),
    "at most 8 bits": lambda: jq.Recipe(activations=9),
    "keys among": lambda: jq.Recipe(overrides={"head": {"bits": 4}}),
    "fn must be a function": lambda: jq.calibrate(WEIGHTS, mlp, [X]),
    "depend on x": lambda: calibrate(lambda w, x: w["head"]["b"], WEIGHTS, X),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.parametrize(
    "batch",
    [[X], (X, np.arange(65)), (X, ["cat"] * 65), {"label": np.arange(65), "x": X}],
    ids=range(4),
)
def test_a_batch_with_more_than_x_is_explained(batch):
    with pytest.raises(TypeError, match="each batch goes to fn whole"):
        jq.calibrate(mlp, WEIGHTS, [batch], progress=False)


def test_one_batch_without_a_list_is_explained():
    def fn(weights, x):
        return mlp(weights, x.reshape(len(x), -1))

    with pytest.raises(TypeError, match=r"it is one batch, of shape \(65, 3, 4\)"):
        jq.calibrate(fn, WEIGHTS, X.reshape(65, 3, 4), progress=False)


@pytest.mark.parametrize("first", [jnp.asarray, jnp.sort])
def test_an_input_of_zeros_is_named(first):
    def fn(weights, x):
        return mlp(weights, x["frame"] + first(x["state"]))

    zeros = {"frame": X, "state": 0 * X}
    with pytest.raises(ValueError, match="state.* must show its range .* all zeros"):
        jq.calibrate(fn, WEIGHTS, [zeros, zeros], progress=False)
    sound = {"frame": X, "state": X}
    scales = jq.calibrate(fn, WEIGHTS, [zeros, sound], progress=False)
    assert decibels(jq.simulate(fn, scales)(WEIGHTS, sound), fn(WEIGHTS, sound)) > 25


@pytest.mark.parametrize(
    "weights",
    [
        {"attn.query.weight": X[:12], "attn.value.weight": X[12:24]},
        {"attn": {"query": {"kernel": X[:12]}, "value": {"kernel": X[12:24]}}},
        {"attn": {"query": X[:12], "value": X[12:24]}},
    ],
    ids=["flat", "nested", "bare"],
)
def test_a_layer_may_be_called_value(weights):
    def fn(weights, x):
        query, value = jax.tree.leaves(weights)
        return x @ query @ value

    prefix = "attn/" if "attn" in weights else "attn."
    scales = calibrate(fn, weights, X, recipe=jq.Recipe(overrides={f"{prefix}*": {"weights": 7}}))
    assert [scales[f"{prefix}{name}/weights"].qtype.bits for name in ("query", "value")] == [7, 7]
