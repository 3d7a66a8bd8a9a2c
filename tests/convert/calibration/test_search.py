"""With no type stated, `calibrate` finds an accurate model. Other inputs than its own judge it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from litert import TARGETS
from networks import (
    calibrate,
    conv,
    decibels,
    in_float,
    kernel,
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
X, UNSEEN = normal(1024, 16), normal(256, 16, seed=1)
OUTLIER, SPREADS = np.float32([300] + [1] * 15), np.float32([0.01, *np.linspace(10, 100, 15)])
W = {name: kernel(16, 16, seed=seed) for seed, name in enumerate(("first", "second", "third"))}
W |= {"last": kernel(16, 4)}
MEL = np.float32(np.maximum(1 - abs(np.arange(16)[:, None] - np.arange(1, 16, 2)) / 2, 0))


def tail(w, h):
    return nn.relu(nn.relu(h @ w["second"]) @ w["third"]) @ w["last"]


def policy(w, x):
    return tail(w, jnp.tanh(x / SPREADS @ w["first"]))


def spectrum(w, power):
    return jnp.log(power @ MEL + 1e-6) @ w["last"][:8]


def powers(x):
    return np.float32(np.exp(2 * x - np.arange(16) / 2))


def with_an_offset(w, x):
    return tail(w, (nn.relu(x @ w["first"]) @ w["third"] + 400) @ (w["first"] - w["first"].mean(0)))


def recurrent(w, x):
    def step(h, x):
        return jnp.tanh((h @ w["first"] + x + 400) @ (w["second"] - w["second"].mean(0))), None

    return lax.scan(step, jnp.zeros_like(x), jnp.stack([x, -x, x / 2]))[0] @ w["last"]


# Each has a function, and what makes its input of normal numbers.
HARD = {
    "a faint sensor": (policy, lambda x: x * SPREADS),
    "a faint sensor in the weights": (
        lambda w, x: tail(w, x @ (w["first"] / SPREADS[:, None])),
        lambda x: x * SPREADS,
    ),
    "a group normalization": (
        lambda w, x: tail(
            w, nn.standardize((x / SPREADS).reshape(-1, 2, 2, 4), (1, 3)).reshape(x.shape)
        ),
        lambda x: x * SPREADS,
    ),
    "a logarithm": (spectrum, powers),
    "an offset": (with_an_offset, np.asarray),
    "an offset in a loop": (recurrent, np.asarray),
    "many classes": (lambda w, x: nn.softmax(x @ jnp.tile(w["first"], 64) / 9), np.asarray),
    "behind a step without a derivative": (
        lambda w, x: jax.pure_callback(
            np.negative, y := with_an_offset(w, x), y, vmap_method="expand_dims"
        ),
        np.asarray,
    ),
}


def searched(fn, x, weights=W, **options):
    scales = calibrate(fn, weights, x, **options)
    return scales, jq.convert(fn, scales, weights, x[:1])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:the softmax")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", HARD)
def test_it_reaches_20_db_in_the_targets_runtime(name, target, tmp_path):
    fn, made = HARD[name]
    expected = fn(W, x := made(UNSEEN))
    with pytest.warns(match="comes out at"):
        in_bytes = searched(fn, made(X), recipe=jq.Recipe(activations=8))[1]
    assert decibels(reals(in_bytes(x)), expected) < 20
    scales, model = searched(fn, made(X), target=target)
    assert model.target == target
    assert decibels(found := model(x).dequantize(), expected) > 20
    # A float layer's last bits can move a code after it by a step.
    assert decibels(jq.simulate(fn, scales)(W, x), found) > 50
    if "derivative" not in name:
        assert decibels(run_file(model, x, tmp_path)[0], expected) > 20


def test_an_accurate_model_keeps_the_scales_of_8_bits(capsys):
    w, x = mlp_weights(), normal(64, 12)
    scales = jq.calibrate(mlp, w, [x])
    jax.tree.map(assert_same, scales, calibrate(mlp, w, x, recipe=jq.Recipe(activations=8)))
    assert not capsys.readouterr().err


def test_it_changes_only_what_it_must_and_says_so(capsys):
    scales = jq.calibrate(policy, W, np.split(X * SPREADS, 8))
    model = jq.convert(policy, scales, W, X)
    assert in_float(model) == ["affine_0"]
    assert not model.inputs[0].holds_codes
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("In 8 bits, the result comes out at 1")
    assert "Changed layers: 1 in float (affine_0). The model takes float32, and gives 8-bit" in line
    calibrate(policy, W, X * SPREADS)
    assert not capsys.readouterr().err


def uneven(w, x):
    h = nn.relu(conv(x.reshape(-1, 4, 4, 1), w["first"][:9].reshape(3, 3, 1, 16) * OUTLIER))
    h = nn.relu(conv(h, w["second"][:9].reshape(3, 3, 1, 16), feature_group_count=16))
    return h.mean((1, 2)) @ (w["last"] / OUTLIER[:, None])


def with_spikes(w, x):
    return tail(w, jnp.tanh(x @ w["first"]))


def with_a_loud_norm(w, x):
    h = nn.standardize(x) * np.sqrt(OUTLIER * 4)
    return h @ (w["last"] / np.sqrt(OUTLIER)[:, None]) + 1e-3 * h[:, :4]


SPIKY = X * np.float32(np.where(np.arange(1024) == 500, 100, 1))[:, None]


@pytest.mark.parametrize(
    ("fn", "x", "key"),
    [(uneven, X, "first/result_factors"), (with_a_loud_norm, X, "layer_norm_0/smoothing")],
    ids=["equalizing", "smoothing"],
)
def test_free_remedies_come_first(fn, x, key, tmp_path):
    scales, model = searched(fn, x, recipe=jq.Recipe(min_snr=22))
    assert key in scales
    assert all(layer.dtype == "int8" for layer in model.layers)
    found, expected = model(UNSEEN).dequantize(), fn(W, UNSEEN)
    assert decibels(found, expected) > 22
    assert_same(jq.simulate(fn, scales)(W, UNSEEN), found)
    rows = jq.report(fn, model, W, UNSEEN)
    assert rows[-1].snr == pytest.approx(decibels(found, expected), abs=0.1)
    assert min(row.snr for row in rows) > 15
    assert decibels(run_file(model, UNSEEN, tmp_path)[0], expected) > 22


def test_a_rare_spike_is_clipped():
    scales, model = searched(with_spikes, SPIKY)
    assert not in_float(model)
    assert scales["input"].scale < np.ptp(SPIKY) / 255 / 4
    assert decibels(model(UNSEEN).dequantize(), with_spikes(W, UNSEEN)) > 20


def test_a_bias_makes_up_for_the_rounding_of_weights():
    def fn(w, x):
        return x @ w["first"] @ w["last"]

    # The columns sum to zero, so only the rounded weights give the mean of 40 an effect.
    w = W | {"first": W["first"] - W["first"].mean(0)}
    scales, model = searched(fn, 40 + X / 2, w)
    plain = {key: params for key, params in scales.items() if not key.endswith("/correction")}
    x = 40 + UNSEEN / 2
    without = decibels(jq.simulate(fn, plain)(w, x), fn(w, x))
    assert decibels(reals(model(x)), fn(w, x)) > max(20, without + 1)


def test_a_channel_that_calibration_saw_silent_is_not_amplified():
    def fn(w, x):
        return nn.relu(x @ (w["first"] * OUTLIER) - 9 * (np.arange(16) == 1)) @ (
            w["last"] / OUTLIER[:, None]
        )

    factors = searched(fn, X)[0]["first/result_factors"].scale
    assert factors[0] > 100
    assert 0.3 < factors[1] < 3


def alarmed(w, x):
    y = x @ w["last"][:, :1] / np.linalg.norm(W["last"][:, 0])
    return {"signals": jnp.concatenate([nn.relu(y - 2), 100 * y], 1), "other": x @ w["last"]}


@pytest.mark.parametrize("size", [104, 512, 40_000])
@pytest.mark.thorough
def test_a_rare_alarm_is_kept(size):
    x, unseen = normal(size, 16, seed=2), normal(4096, 16, seed=3)
    assert alarmed(W, x)["signals"][:, 0].any()
    model = jq.convert(alarmed, jq.calibrate(alarmed, W, np.split(x, 8), progress=False), W, x[:1])
    expected, found = (
        alarmed(W, unseen)["signals"][:, 0] > 0,
        reals(model(unseen)["signals"])[:, 0] > 0,
    )
    assert expected.sum() > 50
    assert (found & expected).sum() >= 0.95 * expected.sum() >= 19 * (found & ~expected).sum()


def test_a_channel_that_is_switched_off_changes_nothing():
    def fn(w, x):
        return nn.standardize(x @ w["first"]) * np.float32([1e-8] + [1] * 15)

    assert all(layer.dtype == "int8" for layer in searched(fn, X)[1].layers)


def test_results_stay_floats_if_16_bits_are_too_few():
    def fn(w, x):
        return x @ (w["last"] * np.float32([1e6, 1, 1, 1e-2]))

    assert min(map(decibels, searched(fn, X)[1](UNSEEN).T, fn(W, UNSEEN).T)) > 20


def test_it_stops_at_the_floor_of_the_weights(capsys):
    w, x = mlp_weights(), normal(64, 12)
    narrow = calibrate(mlp, w, x, recipe=jq.Recipe(weights=4))
    jax.tree.map(
        assert_same, narrow, calibrate(mlp, w, x, recipe=jq.Recipe(weights=4, activations=8))
    )
    jq.calibrate(mlp, w, [x], recipe=jq.Recipe(weights=4))
    assert "the rounded weights alone limit it" in capsys.readouterr().err
    scales, model = searched(mlp, x, w, recipe=jq.Recipe(min_snr=90))
    rounded = jax.tree.map(
        lambda a: (
            jq.quantize_dynamic(a, jq.Recipe().weights, axis=-1).dequantize() if a.ndim > 1 else a
        ),
        w,
    )
    assert {"hidden/weights", "head/weights"} < scales.keys()
    assert decibels(reals(model(x)), mlp(w, x)) > decibels(mlp(rounded, x), mlp(w, x)) - 3


@pytest.mark.parametrize("options", [{"target": "MICRO"}, {"strict": True}], ids=str)
def test_16_bits_serve_where_floats_are_slow_or_refused(options, tmp_path):
    def fn(w, x):
        return tail(w, (x @ w["first"] + 200) @ (np.eye(16) - np.roll(np.eye(16), 1, 0)))

    model = searched(fn, X, **options)[1]
    assert {layer.dtype for layer in model.layers} == {"int8", "int16"}
    assert model.layers[-1].dtype == "int8"
    found, content = run_file(model, UNSEEN, tmp_path)
    assert decibels(found, fn(W, UNSEEN)) > 20
    for_cmsis_nn = {"CONV_2D", "RESHAPE"} if "target" in options else set()
    assert operator_names(content) == {"FULLY_CONNECTED", "QUANTIZE", *for_cmsis_nn}


def test_a_file_for_micro_keeps_the_table_of_an_operator_that_it_lacks(tmp_path):
    def fn(w, x):
        return jnp.arctan(x @ (w["first"] * OUTLIER)) @ w["last"]

    with warnings.catch_warnings(action="ignore"):
        model = searched(fn, X, target="micro")[1]
    assert_same(run_file(model, UNSEEN, tmp_path)[0], reals(model(UNSEEN)))


def test_weights_that_8_bits_ruin_stay_floats_or_are_named(monkeypatch):
    def fn(w, x):
        return jnp.tanh(x @ w["first"]) @ w["last"]

    w = {"first": kernel(16, 512) / SPREADS[:, None], "last": kernel(512, 4)}
    model, x = searched(fn, X * SPREADS, w)[1], UNSEEN * SPREADS
    assert decibels(reals(model(x)), fn(w, x)) > 20
    monkeypatch.setattr("jaxquant._convert.calibration.search.remedies._FLOAT_COUNT", 0)
    with pytest.warns(match="overrides={'first': 'float'}"):
        searched(fn, X * SPREADS, w)


def test_strict_raises_with_the_best_figure():
    with pytest.raises(
        ValueError, match=r"strict=True .* at best the result comes out at -?\d+\.\d dB"
    ):
        calibrate(spectrum, W, powers(2 * X), strict=True)


def test_a_stated_layer_is_obeyed():
    recipe = jq.Recipe(overrides={"second": {"activations": 4}, "last": "float"}, min_snr=5)
    scales, _ = searched(with_an_offset, X, recipe=recipe)
    assert scales["second"].qtype.bits == 4
    assert "last/weights" not in scales


def test_an_input_gets_the_type_that_is_stated_for_it(tmp_path):
    with pytest.warns(match=r"costs the most is 'input'.* Try Recipe\(\)"):
        recipe = jq.Recipe(overrides={"input": {"activations": 8}})
        assert searched(policy, X * SPREADS, recipe=recipe)[1].inputs[0].dtype == "int8"
    model = searched(tail, X, recipe=jq.Recipe(overrides={"input": "float"}))[1]
    assert [layer.dtype for layer in model.layers[:2]] == ["float32", "int8"]
    assert_same(run_file(model, UNSEEN, tmp_path)[0], searched(tail, X)[1](UNSEEN).dequantize())


def test_training_leaves_the_factors_paired():
    scales = searched(uneven, X, recipe=jq.Recipe(min_snr=22))[0]
    gradients = jax.grad(lambda s: jnp.square(jq.simulate(uneven, s)(W, UNSEEN)).sum())(scales)
    moved = {key for key, gradient in gradients.items() if gradient.scale.any()}
    assert moved == {key for key in scales if not key.endswith(("_factors", "/correction"))}
    assert moved != scales.keys()


def test_a_caller_may_name_another_target_than_the_scales():
    scales = calibrate(tail, W, X, target="xnnpack")
    assert jq.convert(tail, dict(scales), W, X).target == "xnnpack"
    assert jq.convert(tail, scales, W, X, target="reference").target == "reference"
    with pytest.raises(ValueError, match="target must be one of"):
        calibrate(tail, W, X, target="edgetpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_snr": np.nan}, "min_snr must be a finite"),
        ({"min_snr": "high"}, "min_snr must be"),
        ({"activations": "dynamc"}, "activations must be None, .*'dynamic', got 'dynamc'"),
        ({"overrides": {"head": {"min_snr": 30}}}, "an override must map"),
    ],
)
def test_bad_recipes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.Recipe(**options)
