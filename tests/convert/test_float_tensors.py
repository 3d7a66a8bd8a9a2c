"""What 8 bits cannot hold is not rounded to them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from networks import (
    calibrate,
    conv,
    converted,
    decibels,
    in_float,
    kernel,
    kinds,
    mlp,
    mlp_weights,
    normal,
    run_file,
)
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W = {"q": kernel(8, 8), "k": kernel(8, 8, seed=1), "table": normal(1000, 8), "b": normal(8)}
X, CAUSAL = normal(16, 6, 8), np.tril(np.ones((6, 6), np.float32))
PADDING = np.float32(np.arange(6) <= np.arange(16)[:, None] % 6)
LOWEST = np.finfo(np.float32).min
IDS = np.random.default_rng(0).integers(0, 1000, (16, 6))


def attention(masked):
    def fn(w, x):
        scores = jnp.einsum("bik,bjk->bij", x["h"] @ w["q"], x["h"] @ w["k"]) / 8**0.5
        return nn.softmax(masked(scores, x["mask"][:, None])) @ x["h"]

    return fn


MASKS = {
    "causal": lambda s, _: s + (1 - CAUSAL) * -1e9,
    "causal, -inf": lambda s, _: s + np.float32(np.where(CAUSAL, 0, -np.inf)),
    "padding, -1e4": lambda s, mask: s + (1 - mask) * -1e4,
    "padding, lowest": lambda s, mask: s + (1 - mask) * LOWEST,
    "both, subtracted": lambda s, mask: s - 1e9 * (1 - CAUSAL) - 1e4 * (1 - mask),
    "by its logarithm": lambda s, mask: s + jnp.log(mask),
    "blended": lambda s, mask: s * mask - 1e9 * (1 - mask),
    "folded into a gain": lambda s, _: s - 1e9 * np.float32(np.arange(6) > 3),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_as_good_as_where(name):
    fn, x = attention(MASKS[name]), {"h": X, "mask": PADDING}
    by_where = attention(lambda s, mask: jnp.where(MASKS[name](0 * s, mask) == 0, s, -1e9))
    expected = fn(W, x)
    model, found = converted(fn, W, x)
    assert decibels(found, expected) > max(decibels(converted(by_where, W, x)[1], expected) - 2, 30)
    assert kinds(model).count("matmul") == 2
    assert not in_float(model)
    assert jq.report(fn, model, W, x)[-1].snr == pytest.approx(decibels(found, expected), abs=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["causal, -inf", "padding, lowest"])
def test_a_mask_trains(name):
    fn, x = attention(MASKS[name]), {"h": X, "mask": PADDING}
    simulated = jq.simulate(fn, calibrate(fn, W, x))
    found, expected = (jax.grad(lambda w, f=f: jnp.sin(f(w, x)).sum())(W) for f in (simulated, fn))
    assert decibels(found["q"], expected["q"]) > 20


def test_a_mask_that_calibration_saw_no_padding_in():
    fn, x = attention(MASKS["padding, -1e4"]), {"h": X, "mask": PADDING}
    scales = calibrate(fn, W, x | {"mask": np.ones_like(PADDING)})
    assert decibels(jq.convert(fn, scales, W, x)(x).dequantize(), fn(W, x)) > 20


@pytest.mark.thorough
@pytest.mark.parametrize("never", [-1e9, -np.inf])
def test_a_mask_that_comes_ready_to_add(never):
    fn, x = attention(jnp.add), {"h": X, "mask": np.float32(np.where(PADDING, 0, never))}
    model, found = converted(fn, W, x)
    assert decibels(found, fn(W, x)) > 30
    assert not in_float(model)


NEVERS = {
    "a maximum": lambda w, x: (x @ w["q"] - 1e9 * (1 - CAUSAL[2, :, None])).max(1) @ w["k"],
    "a minimum": lambda w, x: (x @ w["q"] + 1e4 * (1 - CAUSAL[2, :, None])).min(1) @ w["k"],
    "a relu": lambda w, x: nn.relu(x @ w["q"] - 1e9 * (1 - CAUSAL[2, :, None])) @ w["k"],
    "a bias": lambda w, x: nn.softmax(x @ w["q"] - 1e9 * np.float32(np.arange(8) > 5)),
    "padding": lambda w, x: lax.reduce_window(
        jnp.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=-1e30),
        *(-np.inf, lax.max, (1, 3, 1), (1, 1, 1), "VALID"),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", NEVERS)
def test_never_sets_no_range_wherever_it_occurs(name):
    fn = NEVERS[name]
    scales = calibrate(fn, W, X, recipe=jq.Recipe(method="mse" if name == "a bias" else "minmax"))
    assert decibels(jq.convert(fn, scales, W, X)(X).dequantize(), fn(W, X)) > 30


def test_never_outside_a_softmax_is_not_strict():
    with pytest.raises(ValueError, match="would run in float: .*huge values of a mask"):
        calibrate(NEVERS["a maximum"], W, X, strict=True)


def test_never_in_a_result():
    def fn(w, x):
        return jnp.where(np.arange(8) < 6, x @ w["q"], -1e9)

    with pytest.warns(match=r'mask in the result are clipped .* Recipe\(outputs="float"\)'):
        _, found = converted(fn, W, X)
    assert decibels(found[..., :6], fn(W, X)[..., :6]) > 30
    assert (found[..., 6:] == found.min()).all()
    assert (converted(fn, W, X, outputs="float")[1][..., 6:] == -1e9).all()


def test_great_values_that_are_no_mask_stay_integers():
    x = np.float32(np.where(X > 0, 5000 + 500 * X, 0))
    assert not in_float(converted(lambda w, x: 1e4 * (x @ w["q"]), W, x)[0])


LOOKUPS = {
    "cast": lambda w, x: jnp.asarray(w["table"])[x.astype(np.int32)],
    "shifted": lambda w, x: jnp.asarray(w["table"])[jnp.round(x[:, 1:] - 1).astype(np.int32)],
    "one hot": lambda w, x: (x[..., None] == np.arange(1000.0)) @ w["table"],
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOOKUPS)
def test_ids_as_floats_are_exact(name):
    fn, x = LOOKUPS[name], np.float32(IDS)
    model, found = converted(fn, W, x)
    assert decibels(found, fn(W, x)) > 35
    assert model.inputs[0].params is None
    assert_same(model(IDS.tolist()).dequantize(), found)


def test_features_beside_an_id_get_their_own_range():
    def fn(w, x):
        return jnp.asarray(w["table"])[x[:, 0].astype(np.int32)] + x[:, 1:] @ w["q"]

    x = np.float32(np.concatenate([IDS[:, :1], X[:, 0]], 1))
    assert decibels(converted(fn, W, x)[1], fn(W, x)) > 35


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["pruned", "no gain", "per tensor", "no input"])
def test_zero_weights_keep_their_bias(way):
    def fn(w, x):
        return (x @ w["first"] if way == "no input" else x) @ w["w"] * w["gain"] + w["b"]

    w = {"w": kernel(8, 8) / 200, "gain": np.ones(8, np.float32), "b": np.full(8, 0.4, np.float32)}
    if way == "no input":
        w |= {"first": np.zeros((8, 8), np.float32), "w": 2e4 * w["w"]}
    else:
        w["gain" if way == "no gain" else "w"][..., : 8 if way == "per tensor" else 1] = 0
    x = np.float32(IDS.reshape(-1, 8) % 256)
    model, found = converted(fn, w, x, per_channel=way != "per tensor")
    np.testing.assert_allclose(found[:, 0], 0.4, atol=max(model.layers[-1].params.scale, 0.003))


def detector(w, x):
    return jnp.concatenate([320 + 80 * (x @ w["q"])[..., :4], nn.sigmoid(x @ w["k"])[..., :1]], -1)


@pytest.mark.thorough
def test_boxes_beside_scores():
    with pytest.warns(match=r"channel 4 on axis 2 .*outputs='float'"):
        model, _ = converted(detector, W, X, activations=8)
    row = jq.report(detector, model, W, X)[-1]
    assert row.snr > 40 > 3 > row.channel_snr
    model, found = converted(detector, W, X, outputs="FLOAT")
    assert decibels(found[..., 4], detector(W, X)[..., 4]) > 35
    assert kinds(model).count("dense") == 2


def test_float_outputs_are_the_sums_of_the_last_layer(tmp_path):
    weights, x = mlp_weights(), normal(32, 12)
    model, found = converted(mlp, weights, x, outputs="float")
    assert kinds(model) == ["dense", "dense"]
    hidden, head = model.intermediates(x)["hidden"], model.layers[-1].arrays
    w = head["w"].unpack()
    sums = (np.int32(hidden.values) - hidden.zero_point) @ np.int32(w.values) + head["bias"]
    assert_same(found, np.float32(sums) * np.asarray(hidden.scale * w.scale))
    jq.save(model, tmp_path / "model.safetensors")
    assert_same(jq.load(tmp_path / "model.safetensors")(x), found)
    assert decibels(run_file(model, x, tmp_path)[0], found) > 100  # It sums those as floats.


@pytest.mark.parametrize("last", [nn.softmax, nn.sigmoid, nn.tanh])
def test_float_outputs_of_a_layer_with_a_fixed_range(last):
    def fn(w, x):
        return last(mlp(w, x))

    weights, x = mlp_weights(), normal(32, 12)
    model = jq.convert(fn, calibrate(fn, weights, x, recipe=jq.Recipe(outputs="float")), weights, x)
    assert decibels(model(x), fn(weights, x)) > 30


@pytest.mark.usefixtures("on_cpu")  # a GPU's default products are less precise
def test_all_in_float_is_the_function_itself():
    def fn(w, x):
        h = nn.relu(conv(x[:, None], w["q"][None, None]) + w["b"]) + w["table"][:6]
        h = lax.reduce_window(h, -np.inf, lax.max, (1, 1, 2, 1), (1,) * 4, "VALID")
        return nn.softmax(nn.silu(h.swapaxes(2, 3).reshape(-1, 5, 8)) @ w["k"]).mean(1)

    model, found = converted(fn, W, X, overrides={"*": "float"}, outputs="float")
    np.testing.assert_allclose(found, fn(W, X), rtol=1e-5)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model))(X[:3]), found[:3], rtol=1e-5)
    model, _ = converted(fn, W, X, overrides={"*": "float"})
    assert [layer.holds_codes for layer in model.layers].count(True) == 1
    codes = jq.quantize(X, model.inputs[0].params)
    assert_same(model(codes.values).values, model(codes.dequantize()).values)


def test_each_weight_is_kept_once():
    def fn(w, x):
        for block in w["blocks"]:
            x = jnp.arctan2(x[:, :, None], w["table"]).mean(2) @ block
        return x

    w = {"table": W["table"] ** 2 + 1, "blocks": [kernel(8, 8, seed=seed) for seed in range(3)]}
    model, found = converted(fn, w, X)
    assert decibels(found, fn(w, X)) > 30
    assert len(in_float(model)) >= 3
    assert w["table"].nbytes < model.nbytes < 1.1 * w["table"].nbytes
    assert_same(pickle.loads(pickle.dumps(model))(X[:3]).dequantize(), found[:3])


def test_each_step_is_computed_once():
    calls = []

    def counted(x):
        calls.append(x.shape)
        return np.sin(x), np.cos(x)

    def fn(w, x):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2
        sine, cosine = jax.pure_callback(counted, shapes, x, vmap_method="expand_dims")
        return jnp.sort(sine + cosine) @ w["q"] + cosine @ w["k"] + jnp.cumsum(sine, 1) @ w["q"] * x

    model, found = converted(fn, W, X)
    assert decibels(found, fn(W, X)) > 30
    calls.clear()
    model(X).values.block_until_ready()
    assert len(calls) == 1
    assert {"result", "quantize"} < set(kinds(model))
    assert min(row.snr for row in jq.report(fn, model, W, X)) > 30


def test_a_name_of_the_first_release_is_refused():
    def fn(w, ids):
        return jnp.asarray(w["table"])[ids] @ w["q"]

    with pytest.raises(ValueError, match="'lt_0' matches no layer; the layers are embedding_0"):
        converted(fn, W, np.int32(IDS), overrides={"lt_0": "float"})
