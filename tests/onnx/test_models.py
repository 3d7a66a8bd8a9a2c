"""Converted and loaded models of every kind become files that ONNX Runtime runs."""

import subprocess
import sys

import float_steps
import jax
import jax.numpy as jnp
import numpy as np
import operator_cases
import pytest
from every_kind import CASES, W
from graphs import Case
from litert import Affine
from networks import calibrate, decibels, kernel, mlp, mlp_weights, normal, reals
from onnx_files import Saved, steps_apart
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
# Each recipe has the least ratio of the Model's result to the file's difference from it. The
# runtime's last bits of a float move a few codes by a step, which later layers pass on.
RECIPES = {
    "8 bits": (jq.Recipe(activations=8, min_snr=0), 45),
    "3 bits": (jq.Recipe(weights=3, activations=6, min_snr=-9), 45),
    "16 bits": (jq.Recipe(activations=16, min_snr=0), 60),
    "dynamic": (jq.Recipe(activations="dynamic"), 50),
    "float": (jq.Recipe(overrides={"*": "float"}, outputs="float"), 100),
}


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", CASES)
def test_every_kind_in_every_form(name, recipe, tmp_path):
    (fn, x), (recipe, least) = CASES[name], RECIPES[recipe]
    model = jq.convert(fn, calibrate(fn, W, x, recipe=recipe, target="onnxruntime"), W, x[:1])
    assert decibels(Saved(model, tmp_path)(x)[0], reals(model(x))) > least


@pytest.mark.thorough
def test_float_steps(tmp_path):
    def fn(w, x):
        return {name: step(w, x) for name, step in float_steps.STEPS.items()}

    w, x = float_steps.W, jnp.asarray(float_steps.X)
    model = jq.convert(fn, calibrate(fn, w, x, recipe=float_steps.IN_FLOAT), w, x[:1])
    results = jax.tree.leaves_with_path(jax.jit(fn)(w, x))
    for found, (name, expected) in zip(Saved(model, tmp_path)(x), results, strict=True):
        assert decibels(found, expected) > 80, name  # Some functions are formulas, good to 1e-5.


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("name", operator_cases.CASES)
def test_each_operator_of_a_loaded_file(name, dtype, tmp_path):
    case = Case("int8" if name in operator_cases.NOT_IN_LITERT[dtype] else dtype)
    content = case.finish(*np.atleast_1d(operator_cases.CASES[name](case)).tolist())
    model = jq.tflite.load(content)
    given = (
        jq.QArray(x, layer.params).dequantize() if layer.holds_codes else x
        for x, layer in zip(case.data, model.inputs, strict=True)
    )
    results = model(*case.data)
    for found, result in zip(
        Saved(model, tmp_path)(*given),
        results if isinstance(results, tuple) else [results],
        strict=True,
    ):
        if isinstance(result, jq.QArray):
            # The runtimes round differently, and LiteRT interpolates its functions of 16 bits.
            assert steps_apart(found, result).max() <= (32 if case.dtype == "int16" else 1)
        else:  # These are indices, or dequantized codes with a scale below 0.11.
            np.testing.assert_allclose(found, result, rtol=0, atol=0.11)


def test_computed_weights_with_a_bias_beyond_int32(tmp_path):
    c = Case("int16")
    x, w = c.x(3, 8, params=Affine(1e-4)), c.input((4, 8), np.int8, Affine(1e-4))
    bias = c.constant(np.int64([3 << 32, -(2 << 32), 1 << 31, 5]), Affine(1e-8))
    output = c.tensor((3, 4), np.int16, Affine(0.01))
    y = c.operator("FULLY_CONNECTED", [x, w, bias], output, "FullyConnected")
    model, codes = jq.tflite.load(c.finish(y)), (c.data[0], c.codes((4, 8), np.int8))
    (found,) = Saved(model, tmp_path)(*(np.float32(1e-4) * each for each in codes))
    assert steps_apart(found, model(*codes)).max() <= 1


@pytest.mark.parametrize(
    "name",
    ["kws_ref_model", "trained_lstm_int8", "okay_nabu", "dynamic/qwen_fc_blockwise_quantized"],
)
def test_public_models(models, name, tmp_path):
    model = jq.tflite.load(models / f"{name}.tflite")
    (first,), saved, state = model.inputs, Saved(model, tmp_path), None
    held = [np.zeros([1, *x.shape[1:]], np.float32) for x in saved.session.get_inputs()[1:]]
    for seed in range(3):
        x = normal(*first.shape, seed=seed) * np.float32(
            20 * first.params.scale if first.params else 1
        )
        (expected, state), (found, *held) = model.step(x, state), saved(x, held)
        if isinstance(expected, jq.QArray):  # These are probabilities, in steps of 1/256.
            assert steps_apart(found, expected).max() <= 12
        else:  # Each rounds the rows to 8 bits in its own way.
            assert decibels(found, expected) > 35
        assert len(held) == len(state)


def test_names_types_and_batch(tmp_path):
    def fn(w, x):
        h = (x["pixels"] / 255) @ w["head"] + jnp.asarray(w["table"])[x["more"]["ids"]] * x["keep"]
        return {"best": h.argmax(-1), "keep": h, "a b/\N{SNOWMAN}": h}

    rng, w = np.random.default_rng(0), {"head": kernel(6, 4), "table": normal(9, 4)}
    x = {
        "pixels": rng.integers(0, 256, (50, 6), np.uint8),
        "more": {"ids": rng.integers(0, 9, 50, np.int32)},
        "keep": normal(50, 1),
    }
    model = jq.convert(
        fn, calibrate(fn, w, x, target="onnxruntime"), w, jax.tree.map(lambda a: a[:2], x)
    )
    saved = Saved(model, tmp_path)
    assert [(x.name, x.type, x.shape) for x in saved.session.get_inputs()] == [
        ("keep", "tensor(float)", ["batch", 1]),
        ("more/ids", "tensor(int32)", ["batch"]),
        ("pixels", "tensor(uint8)", ["batch", 6]),
    ]
    assert [y.name for y in saved.session.get_outputs()] == ["a b/\N{SNOWMAN}", "best", "keep_1"]
    for found, expected in zip(saved(x), model(x), strict=True):
        assert_same(found, reals(expected))


def test_dynamic_rows_do_not_share_a_range(tmp_path):
    w, x = mlp_weights(), normal(40, 12) * np.float32(np.geomspace(1e3, 1, 40))[:, None]
    scales = calibrate(mlp, w, x, recipe=jq.Recipe(activations="dynamic"), target="onnxruntime")
    saved = Saved(jq.convert(mlp, scales, w, x), tmp_path)
    assert saved.operators()["MatMulIntegerToFloat"] == 2
    assert decibels(saved(x)[0][-5:], mlp(w, x)[-5:]) > 30  # One range for all would give 0 dB.


def test_four_bits_take_half_a_byte(tmp_path):
    w, x = kernel(256, 128), normal(20, 256)
    scales = calibrate(lambda w, x: x @ w, w, x, recipe=jq.Recipe(weights=4), target="onnxruntime")
    saved = Saved(model := jq.convert(lambda w, x: x @ w, scales, w, x), tmp_path)
    assert saved.path.stat().st_size < 0.65 * w.size
    assert saved.operators()["QGemm"] == 1
    assert_same(saved(x)[0], model(x).dequantize())


def test_what_save_refuses(tmp_path):
    x, path = normal(8, 5), tmp_path / "model.onnx"
    sorting = jq.convert(
        fn := lambda _, x: jnp.sort(x), calibrate(fn, {}, x, target="ONNXRuntime"), {}, x
    )
    with pytest.raises(ValueError, match=r"an ONNX file cannot hold layer 'sort_0'.*test_models"):
        jq.onnx.save(sorting, path)
    with pytest.raises(ValueError, match=r"target must be .*got 'onnxruntime'.*jaxquant.onnx.save"):
        jq.tflite.save(sorting, path)
    with pytest.raises(TypeError, match="model must be a Model"):
        jq.onnx.save({}, path)
    with pytest.raises(TypeError, match="path must be a str or a Path"):
        jq.onnx.save(sorting, 3)
    assert not list(tmp_path.iterdir())


def test_the_package_is_an_extra():
    program = "import sys; sys.modules['onnx'] = None; import jaxquant; jaxquant.onnx.save(0, 'x')"
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert "pip install 'jaxquant[onnx]'" in ran.stderr
