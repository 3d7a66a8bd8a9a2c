"""A saved file runs on its target with the model's codes, or else `save` says why not."""

import jax
import jax.numpy as jnp
import litert
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from graphs import Case
from jax import lax, nn
from litert import TARGETS, Affine
from networks import calibrate, check_everywhere, conv, kernel, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
X, PIXELS = normal(16, 2, 2, 4), np.float32(np.random.default_rng(0).integers(0, 256, (16, 4)))
SPARSE = np.float32([[1e-4, 0], [0, 0], [0, 0], [0, 0]])


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "SAME")


TROUBLES = {
    "a window wider than its map": (lambda w, x: pooled(conv(x, kernel(3, 3, 4, 4))), X),
    "a ReLU6 of its own": (lambda w, x: nn.relu6(x), 8 * X),
    "a zero column": (lambda w, x: x @ SPARSE, PIXELS),
    "weights that cancel": (
        lambda w, x: jnp.concatenate([x, x], 1) @ np.float32([[9]] * 4 + [[-9]] * 4) + 1e-3,
        PIXELS,
    ),
    "tiny logits": (lambda w, x: nn.softmax(x), 1e-8 * X),
    "a lopsided hard swish": (
        lambda w, x: nn.hard_swish(x),
        np.float32(np.linspace(-100, 0.3, 4000).reshape(-1, 250)),
    ),
    "a tiny difference": (
        lambda w, x: x[:, :2] - x[:, 2:],
        np.float32(np.concatenate([X[:, 0, 0, :2], X[:, 0, 0, :2] * (1 + 1e-6)], 1)),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TROUBLES)
@pytest.mark.filterwarnings("ignore:quantized with these scales", "ignore:divide by zero")
def test_calibration_keeps_clear_of_the_runtimes_limits(name, target, tmp_path):
    fn, x = TROUBLES[name]
    check_everywhere(fn, (), x, tmp_path, target, least_decibels=-np.inf, activations=8)
    model = jq.tflite.load(content := (tmp_path / "model.tflite").read_bytes())
    litert.interpreter(content, np.zeros(model.inputs[0].shape, np.int8), threads=1)  # XNNPACK too


@pytest.mark.parametrize(
    ("fn", "key", "target"),
    [
        (lambda w, x: x @ np.float32(np.eye(4)), "dense_0", "xnnpack"),
        (lambda w, x: x[:, 0] - x[:, 1], "subtract_0", "reference"),
        (lambda w, x: nn.hard_swish(x), "hard_swish_0", "micro"),
        (lambda w, x: nn.softmax(x), "input", "reference"),
    ],
    ids=range(4),
)
def test_scales_beyond_them_are_refused(fn, key, target, tmp_path):
    scales = calibrate(fn, (), X)
    model = jq.convert(fn, scales | {key: jq.QParams(1e-9)}, (), X, target=target)
    with pytest.raises(ValueError, match="cannot hold layer '.*scale must be above .*raise it"):
        jq.tflite.save(model, tmp_path / "model.tflite")


def test_a_long_softmax_warns_where_it_can_abort(tmp_path):
    def fn(_, x):
        return nn.softmax(x)

    scales = calibrate(fn, (), x := 9 * normal(4, 1000))
    with pytest.warns(match="'softmax_0' has rows of 1000.*aborts"):
        jq.tflite.save(jq.convert(fn, scales, (), x), tmp_path / "model.tflite")
    jq.tflite.save(
        model := jq.convert(fn, scales, (), x, target="XNNPACK"), tmp_path / "model.tflite"
    )
    equal = np.zeros(x.shape, np.int8)
    assert_same(
        *litert.Runtime((tmp_path / "model.tflite").read_bytes(), "xnnpack")(equal),
        model(equal).values,
    )


def test_versions_and_what_an_npu_takes(tmp_path):
    def fn(w, x):
        y = nn.silu(conv(x, w, feature_group_count=2))
        y = jnp.pad(jnp.stack([y, x], 1), [(0, 0), *[(1, 0)] * 4])
        return y[:, 1:, :, ::2].transpose(0, 4, 3, 2, 1)

    w, path = kernel(1, 1, 2, 4), tmp_path / "model.tflite"
    scales = calibrate(fn, w, X)
    jq.tflite.save(jq.convert(fn, scales, w, X), path)
    required = {
        ("CONV_2D", 6),
        ("DEQUANTIZE", 2),
        ("PAD", 4),
        ("TRANSPOSE", 4),
        ("STRIDED_SLICE", 4),
    }
    assert required <= litert.operators(path.read_bytes())
    with pytest.raises(ValueError, match="layer 'slice_0': it must have at most 4 axes"):
        jq.tflite.save(jq.convert(fn, scales, w, X, target="micro"), path)
    check_everywhere(lambda w, x: nn.silu(x), (), X, tmp_path, "micro")
    assert {name for name, _ in litert.operators(path.read_bytes())} == {"LOGISTIC", "MUL"}


def test_the_signature_has_the_functions_keys(tmp_path):
    def fn(w, x):
        y = mlp(w, x["left"] + x["right"])
        return {"scores": nn.softmax(y), "best": y.argmax(-1)}

    w, x, path = (
        mlp_weights(),
        {"left": normal(4, 12), "right": normal(4, 12, seed=1)},
        tmp_path / "model.tflite",
    )
    model = jq.convert(fn, calibrate(fn, w, x), w, x, target="xnnpack")
    codes = {
        key: np.asarray(jq.quantize(x[key], y.params).values)
        for key, y in zip(x, model.inputs, strict=True)
    }
    expected = model(codes)
    for _ in range(2):
        jq.tflite.save(model, path)
        found = Interpreter(str(path)).get_signature_runner()(**codes)
        assert_same(found["scores"], expected["scores"].values)
        model = jq.tflite.load(path, target="xnnpack")
        assert_same(found["best"], model(codes)["best"])


@pytest.mark.parametrize(
    ("target", "expected"),
    [("reference", [-3, -2, -1]), ("xnnpack", [-2, -2, 0]), ("micro", [-2, -1, 0])],
)
def test_each_target_breaks_the_ties_of_a_dense_layer_its_own_way(backend, target, expected):
    c, x = Case("int8"), np.int8([[-5], [-3], [-1]])
    operands = [
        c.input(x.shape, np.int8, Affine(1)),
        c.constant(np.int8([[1]]), Affine(1)),
        c.constant(np.int32([0]), Affine(1)),
    ]
    content = c.finish(
        c.operator(
            "FULLY_CONNECTED", operands, c.tensor(x.shape, np.int8, Affine(2)), "FullyConnected"
        )
    )
    assert jq.tflite.load(content, target=target)(x).values.ravel().tolist() == expected
    assert litert.Runtime(content, target)(x)[0].ravel().tolist() == expected


def test_an_unknown_target():
    with pytest.raises(ValueError, match="target must be one of .*'micro'.*got 'edgetpu'"):
        jq.simulate(jax.nn.relu, {}, target="edgetpu")


def look_up(table, ids):
    return table[ids]


@pytest.mark.large
@pytest.mark.parametrize("rows", [2**21 - 1, 2**21 + 1], ids=["with its structure", "alone"])
def test_a_table_that_needs_a_file_of_2_gib_is_refused(rows, tmp_path):
    table, ids = normal(4, 1024), np.int32([[0, 3]])
    model = jq.convert(look_up, calibrate(look_up, table, ids), table, ids)
    huge = np.broadcast_to(np.int8(1), (rows, 1024))
    model = jax.tree.map(lambda leaf: huge if leaf.shape == table.shape else leaf, model)
    with pytest.raises(ValueError, match=r"smaller than 2 GiB.* 2,147,48\d,\d+ bytes"):
        jq.tflite.save(model, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
