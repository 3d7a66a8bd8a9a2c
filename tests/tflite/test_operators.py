"""Each operator, in a file that the test builds: load, save and load again all equal LiteRT."""

import litert
import lstms
import numpy as np
import pytest
from graphs import Case
from litert import Affine
from operator_cases import CASES, NOT_IN_LITERT, NOT_IN_MICRO, WINDOW
from samples import assert_same

import jaxquant as jq


def results(model, data):
    found = model(*data)
    return [getattr(y, "values", y) for y in (found if isinstance(found, tuple) else [found])]


def assert_round_trip(case, outputs, path, target="reference"):
    content = case.finish(*np.atleast_1d(outputs).tolist())
    content = litert.with_shapes(content, *case.data) if target != "reference" else content
    expected = (original := litert.Runtime(content, target))(*case.data)
    assert all(len(np.unique(y)) > 5 for y in expected)

    def check(found):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)

    check(results(model := jq.tflite.load(content, target=target), case.data))
    jq.tflite.save(model, path)
    check((saved := litert.Runtime(path.read_bytes(), target))(*case.data))
    check(results(jq.tflite.load(path, target=target), case.data))
    expected = original(*case.data)  # With state, the second call differs from the first.
    check(saved(*case.data))


def cases_for(target, dtypes):
    lacking = NOT_IN_MICRO if target == "micro" else {}
    pairs = ((name, dtype) for name in CASES for dtype in dtypes)
    return [(n, t, target) for n, t in pairs if n not in NOT_IN_LITERT[t] | lacking.get(t, set())]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "dtype", "target"),
    [
        *cases_for("reference", ["int8"]),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in (
                *cases_for("reference", ["uint8", "int16"]),
                *cases_for("xnnpack", ["int8", "uint8", "int16"]),
                *cases_for("micro", ["int8", "int16"]),
            )
        ),
    ],
)
def test_operator(name, dtype, target, tmp_path):
    case = Case(dtype)
    assert_round_trip(case, CASES[name](case), tmp_path / "saved.tflite", target)


@pytest.mark.parametrize(
    "name", ["reshape", "transpose", "reshape by shape", "strided slice", "Add"]
)
def test_a_file_for_one_example_takes_a_batch(name):
    case = Case("int8")
    content = case.finish(CASES[name](case))
    batch = case.codes((3, *case.data[0].shape[1:]))
    expected = np.stack([litert.run(content, example[None]) for example in batch])
    found = jq.tflite.load(content)(batch).values
    assert_same(np.reshape(found, expected.shape), expected)
    assert len(found) == 3 * (4 if name == "reshape" else 1)


def test_a_file_that_mixes_its_examples_keeps_its_batch():
    case = Case("int8")
    model = jq.tflite.load(case.finish(CASES["max"](case)))
    with pytest.raises(ValueError, match=r"shape \(3, 4, 5\), got \(6, 4, 5\)"):
        model(case.codes((6, 4, 5)))


@pytest.mark.parametrize(
    ("variant", "target"),
    [
        *((v, "reference") for v in lstms.VARIANTS),
        (next(iter(lstms.VARIANTS)), "micro"),
        ("clipped", "micro"),
        ("everything", "xnnpack"),
    ],
)
def test_lstm(variant, target, tmp_path):
    c, (weights, _) = (
        Case("int8"),
        lstms.float_weights(
            next(iter(lstms.VARIANTS)) if variant == "clipped" else variant,
            units=16 if variant == "everything" else 32,
        ),
    )
    gates, outputs, units = weights["recurrent_weights"].shape
    time_major, c.shared = variant in ("peephole", "clipped"), Affine(0.0098, -26)
    output = Affine(0.0079, 0 if "projection_clip" in weights else 3)

    def symmetric(x, dtype=np.int8):
        scale = abs(x).max() / np.iinfo(dtype).max
        return c.constant(np.rint(x.T / scale).astype(dtype), Affine(scale))

    def by_gate(name, count, dtype=np.int8):
        found = [symmetric(row, dtype) for row in weights.get(name, ())]
        return [-1] * (count - len(found)) + found

    operands = [c.x(3, 12, 16), *by_gate("input_weights", 4), *by_gate("recurrent_weights", 4)]
    operands += by_gate("peephole", 3, np.int16) + [-1] * (4 - gates)
    operands += [c.constant(np.int32(row * 9000), Affine(1e-4)) for row in weights["bias"]]
    operands += [symmetric(weights["projection"]) if "projection" in weights else -1]
    operands += [c.ints(*range(0, 1600, 100)) if "projection_bias" in weights else -1]
    batch = 12 if time_major else 3
    operands += [
        c.tensor((batch, outputs), np.int8, output, isVariable=True),
        c.tensor((batch, units), np.int16, Affine(2**-11), isVariable=True),
        *by_gate("norm_weights", 4, np.int16),
    ]
    inner = [c.tensor((0,), np.int16, Affine(scale)) for scale in (3e-4, 4e-4, 5e-4, 6e-4)]
    y = c.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        operands,
        "UnidirectionalSequenceLSTM",
        output,
        intermediates=[*inner, c.tensor((0,), np.int8, Affine(0.0071, 3))],
        fusedActivationFunction=4,
        cellClip=0.7 if variant == "clipped" else weights.get("cell_clip", 0),
        projClip=weights.get("projection_clip", 0),
        timeMajor=time_major,
    )
    assert_round_trip(c, y, path := tmp_path / "saved.tflite", target)
    # The LSTM of CMSIS-NN would lose its state.
    has_operator = "UNIDIRECTIONAL_SEQUENCE_LSTM" in dict(litert.operators(path.read_bytes()))
    assert has_operator == (target != "micro")


def test_a_cnn(backend):
    c = Case("int8")
    x = c.op("CONV_2D", [c.x(1, 12, 9, 3), *c.weights(20, 3, 3, 3)], "Conv2D", **WINDOW)
    inputs = [x, *c.weights(1, 3, 3, 20, axis=3)]
    y = c.op(
        "DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", depthMultiplier=1, strideH=1, strideW=1
    )
    y = c.op("ADD", [x, y], "Add")
    y = c.op("AVERAGE_POOL_2D", [y], "Pool2D", filterHeight=3, filterWidth=3, **WINDOW)
    y = c.op("FULLY_CONNECTED", [y, *c.weights(30, 540)], "FullyConnected", c.params(0.3))
    content = c.finish(c.op("SOFTMAX", [y], "Softmax", c.span(0), beta=0.3))
    expected = litert.all_tensors(content, *c.data)
    for name, q in jq.tflite.load(content).intermediates(*c.data).items():
        assert len(np.unique(q.values)) > 5
        assert_same(q.values, expected[name])
