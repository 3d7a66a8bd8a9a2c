import os
import tracemalloc

import jax
import litert
import numpy as np
import pytest
from graphs import Case
from litert import Affine
from networks import calibrate, conv, kernel, mlp, mlp_weights, normal
from operator_cases import CASES

import jaxquant as jq


def small_network(weights, x):
    y = jax.nn.relu(conv(x, weights["conv"], padding=[(1, 1), (0, 2)]))
    y = jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "VALID") / 4
    return jax.nn.softmax(jax.nn.elu(y + y[:, :1]).mean(1).reshape(len(x), -1) @ weights["dense"])


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    weights, x = {"conv": kernel(2, 2, 1, 2), "dense": kernel(8, 3)}, normal(1, 4, 4, 1)
    path = tmp_path_factory.mktemp("files") / "small.tflite"
    jq.tflite.save(
        jq.convert(small_network, calibrate(small_network, weights, x), weights, x), path
    )
    return path.read_bytes()


def of_operators(dtype, *names):
    case = Case(dtype)
    return case.finish(
        *np.concatenate([np.atleast_1d(CASES[name](case)) for name in names]).tolist()
    )


def of_tokens(path):
    def fn(w, ids):
        h = jax.nn.standardize(jax.numpy.asarray(w)[ids])
        h = jax.nn.softmax(jax.numpy.where((ids > 0)[:, None], h, -1e9))
        return jax.lax.scan(
            lambda a, b: (jax.nn.log_softmax(a + b), None), h[:, 0], h.swapaxes(0, 1)
        )[0]

    w, ids = normal(4, 2), np.int32([[1, 0], [2, 3], [3, 1]])
    jq.tflite.save(jq.convert(fn, calibrate(fn, w, ids), w, ids), path)
    return path.read_bytes()


def of_floats(path):
    def fn(w, ids):
        h = conv(jax.numpy.asarray(w["table"])[ids][:, None], w["window"]) @ w["dense"]
        return jax.lax.top_k(jax.numpy.exp(conv(h, w["depthwise"], feature_group_count=2)), 1)

    w = {"table": normal(4, 2), "window": kernel(1, 2, 2, 2), "dense": kernel(2, 2)}
    w, ids = w | {"depthwise": kernel(1, 2, 1, 2)}, np.int32([[1, 0], [2, 3], [3, 1]])
    scales = calibrate(fn, w, ids, recipe=jq.Recipe(activations="dynamic"))
    jq.tflite.save(jq.convert(fn, scales, w, ids), path)
    return path.read_bytes()


def of_a_variable():
    c = Case("int8")

    def handle():
        c.graph.tensors[index := c.tensor((), np.int8)].type = litert.schema.TensorType.RESOURCE
        return c.operator("VAR_HANDLE", [], index, "VarHandle", sharedName="seen")

    c.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    y = c.op("ADD", [c.op("READ_VARIABLE", [variable := handle()]), c.x(1, 3)], "Add")
    c.operator("ASSIGN_VARIABLE", [variable, y], [])
    main, c.graph = c.graph, type(c.graph)()
    c.graph.tensors, c.graph.operators, main.outputs = [], [], [y]
    c.model.subgraphs.append(c.graph)
    c.operator("ASSIGN_VARIABLE", [handle(), c.constant(c.codes((1, 3)), c.shared)], [])
    return c.finish()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:quantized with these scales")
@pytest.mark.parametrize(
    "make",
    [
        lambda _: of_operators(
            "int8", "split", "split by sizes", "unpack", "pack", "ARG_MIN", "MAXIMUM", "cast"
        ),
        lambda _: of_operators(
            "int8", "log softmax", "div", "squared difference", "rsqrt", "indices"
        ),
        lambda _: of_operators("int16", "transposed, SAME", "gather", "broadcast", "mirror 0"),
        lambda _: of_a_variable(),
        of_tokens,
        of_floats,
    ],
    ids=range(6),
)
def test_mutated_files_of_every_reader(make, tmp_path):
    jq.tflite.load(content := make(tmp_path / "model.tflite"))
    test_mutated_files_load_or_give_one_error(content)


@pytest.mark.thorough
def test_mutated_files_load_or_give_one_error(content):
    rng, refused = np.random.default_rng(0), 0
    tracemalloc.start()
    for _ in range(400):
        words = np.frombuffer(content, np.uint32).copy()
        place = rng.integers(len(words))
        flipped = words[place] ^ 1 << int(rng.integers(32))
        words[place] = rng.choice([flipped, flipped, 0, 1, 2**31 - 1, 2**32 - 1, 2**20, 2**24])
        try:
            jq.tflite.load(words.tobytes())
        except ValueError as error:
            assert str(error).startswith("cannot load these bytes: ")
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 < refused < 400
    assert peak < 2**27


def test_truncated_files(content):
    for size in range(0, len(content) - 16, 13):
        with pytest.raises(ValueError, match="truncated|no .tflite file"):
            jq.tflite.load(content[:size])


def test_foreign_files(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n" * 9)
    with pytest.raises(ValueError, match="photo.png': it is no .tflite file"):
        jq.tflite.load(path)
    with pytest.raises(FileNotFoundError):
        jq.tflite.load(tmp_path / "missing.tflite")
    with pytest.raises(TypeError, match="path must be"):
        jq.tflite.load(3)


def dense_with_scales_along_its_input():
    c = Case("int8")
    return c.finish(
        c.op("FULLY_CONNECTED", [c.x(1, 4), *c.weights(4, 4, axis=1)], "FullyConnected")
    )


def chain(names, dtype=np.int8, params=None):
    params, model = params or Affine(0.5), litert.Builder()
    x = model.input((1, 4), dtype, params)
    for name in names:
        x = model.operator(name, [x], model.tensor((1, 4), dtype, params))
    return model.finish(x)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (chain(["SVDF", "RELU", "CAST", "SVDF", "TILE"]), "unsupported operators: SVDF, TILE$"),
        (
            chain(["RELU", "SVDF"], np.float16),
            "types: float16; .* operators: SVDF$",
        ),
        (chain(["RELU"], np.int16, Affine(1, 3)), "must have the zero point 0, got 3"),
        (chain(["RELU"], params=Affine(-1)), "scale must be positive"),
        (chain(["CONV_2D"]), "operator 0, CONV_2D: its input must be NHWC"),
        (dense_with_scales_along_its_input(), "scales along axis 0, got axis 1"),
    ],
    ids=range(6),
)
def test_files_that_are_not_supported(content, message):
    with pytest.raises(ValueError, match=message):
        jq.tflite.load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [({"activations": 7}, "must span int8"), ({"weights": "int8"}, "symmetric int8 weights")],
)
def test_models_that_the_format_cannot_hold(override, message, tmp_path):
    weights, x = mlp_weights(), normal(4, 12)
    scales = calibrate(mlp, weights, x, recipe=jq.Recipe(overrides={"head": override}))
    with pytest.raises(ValueError, match=f"layer 'head': .*{message}"):
        jq.tflite.save(jq.convert(mlp, scales, weights, x), tmp_path / "model.tflite")


def test_a_failed_save_leaves_the_old_file(content, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.tflite").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space.*model.tflite"):
        jq.tflite.save(jq.tflite.load(content), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
