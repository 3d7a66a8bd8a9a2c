"""`load` and then `save` lose nothing of a file."""

import io
import pickle
import zipfile

import jax
import litert
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from graphs import Case
from litert import Affine, schema
from networks import decibels
from samples import assert_same

import jaxquant as jq


def saved_again(content, folder, target="reference"):
    """The model also goes through the ways to store it."""
    jq.save(jq.tflite.load(content, target=target), folder / "model.safetensors")
    model = pickle.loads(pickle.dumps(jq.load(folder / "model.safetensors")))
    jq.tflite.save(model, folder / "saved.tflite")
    return (folder / "saved.tflite").read_bytes()


def metadata(content):
    parsed = schema.ModelT.InitFromPackedBuf(content)
    return {x.name: parsed.buffers[x.buffer].data.tobytes() for x in parsed.metadata or ()}


def appended(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [(x.filename, x.compress_type, archive.read(x)) for x in archive.infolist()]


def signature(key, graph, x, y):
    made = schema.SignatureDefT()
    made.signatureKey, made.subgraphIndex = key, graph
    made.inputs, made.outputs = [schema.TensorMapT("x", x)], [schema.TensorMapT("y", y)]
    return made


def with_everything():
    """Three signatures, of which one calls a further graph that Model has no operator for."""
    c = Case("int8")
    x = c.x(1, 9)
    c.graph.outputs = [y := c.new("ADD", [x, c.constant(c.codes(9), c.params())], "Add")]
    c.model.signatureDefs = [signature("first", 0, x, y), signature("alias", 0, x, y)]
    for number in 1, 2:
        next_graph(c)
        x, y = c.input((3,), np.float32), c.tensor((3,), np.float32)
        if number == 1:
            c.graph.outputs = [c.operator("ADD_N", [x, c.constant(np.float32([1, 2, 3]))], y)]
        else:
            c.operator(
                "IF",
                [c.constant(np.array([True])), x],
                y,
                "If",
                thenSubgraphIndex=1,
                elseSubgraphIndex=1,
            )
    c.model.signatureDefs.append(signature("second", 2, x, y))
    c.model.description, c.model.metadata = "a description", []
    for name in "TFLITE_METADATA", "OfflineMemoryAllocation":
        c.model.metadata.append(schema.MetadataT(name, len(c.model.buffers)))
        c.model.buffers.append(schema.BufferT(data=np.frombuffer(name.encode(), np.uint8)))
    stream = io.BytesIO(c.finish(y))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels/\N{SNOWMAN}.txt", "cat\r\ndog\n")
    return stream.getvalue(), c.data[0]


def test_metadata_labels_and_signatures(tmp_path):
    content, codes = with_everything()
    saved = saved_again(saved_again(content, tmp_path), tmp_path)
    assert metadata(saved) == {b"TFLITE_METADATA": b"TFLITE_METADATA"}  # The other names tensors.
    assert appended(saved) == appended(content)
    assert schema.Model.GetRootAs(saved).Description() == b"a description"
    before, after = (Interpreter(model_content=own) for own in (content, saved))
    assert after.get_signature_list() == before.get_signature_list()
    for key, x in ("first", codes), ("alias", codes), ("second", np.float32([4, 5, 6])):
        assert_same(*(own.get_signature_runner(key)(x=x)["y"] for own in (after, before)))


def next_graph(c):
    c.model.subgraphs.append(graph := schema.SubGraphT())
    c.graph, graph.tensors, graph.inputs, graph.operators, graph.outputs = graph, [], [], [], []


def with_shared_variables(writes_only=False):
    """The signature "step" adds to a variable, which "set" replaces. Only "set" reads a second."""
    c, zeros = litert.Builder(), np.zeros((1, 3), np.float32)

    def handle(name):
        c.graph.tensors.append(schema.TensorT(shape=[], type=schema.TensorType.RESOURCE))
        index = len(c.graph.tensors) - 1
        return c.operator("VAR_HANDLE", [], index, "VarHandle", sharedName=name, container="c")

    def plus(name):
        x = c.input((1, 3), np.float32)
        c.graph.tensors[x].name = name
        c.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
        held = c.operator("READ_VARIABLE", [handle(name)], c.tensor((1, 3), np.float32))
        c.graph.outputs = [y := c.operator("ADD", [x, held], c.tensor((1, 3), np.float32), "Add")]
        c.operator("ASSIGN_VARIABLE", [handle("total"), y], [])
        return x, y

    c.model.signatureDefs = [signature("step", 0, *plus("offset" if writes_only else "total"))]
    next_graph(c)
    for name, first in ("total", zeros), ("offset", zeros + 7):
        c.operator("ASSIGN_VARIABLE", [handle(name), c.constant(first)], [])
    next_graph(c)
    c.model.signatureDefs.append(signature("set", 2, *(ends := plus("offset"))))
    return c.finish(ends[1])


def test_signatures_go_on_sharing_their_variables(tmp_path):
    content, one = with_shared_variables(), np.ones((1, 3), np.float32)
    for own in content, saved_again(saved_again(content, tmp_path), tmp_path):
        runner = Interpreter(model_content=own).get_signature_runner
        calls = {key: runner(key) for key in ("set", "step")}
        found = [calls[key](x=one)["y"][0, 0] for key in ("set", "step", "step", "set", "step")]
        assert found == [8, 9, 10, 8, 9]
    with pytest.raises(ValueError, match="only writes the variable 'total'"):
        saved_again(with_shared_variables(writes_only=True), tmp_path)


@pytest.mark.parametrize("case", ["listed twice", "two keys", "on the second graph"])
def test_unusual_signatures(case, tmp_path):
    c, data = litert.Builder(), np.float32([[1, 2, 3]])

    def applied(name):
        x = c.input((1, 3), np.float32)
        return x, c.operator(name, [x, x], c.tensor((1, 3), np.float32), name.title())

    x, y = applied("ADD")
    if case == "on the second graph":
        c.graph.outputs = [y]
        next_graph(c)
        x, y = applied("MUL")
    c.model.signatureDefs = [own := signature("serving_default", len(c.model.subgraphs) - 1, x, y)]
    own.outputs.append(schema.TensorMapT("z", y))
    content = c.finish(y, y) if case == "listed twice" else c.finish(y)
    before, after = (
        Interpreter(model_content=own).get_signature_runner("serving_default")(x=data)
        for own in (content, saved_again(content, tmp_path))
    )
    assert list(after) == ["y", "z"]
    jax.tree.map(assert_same, after, before)


def test_a_model_with_those_can_be_an_argument_of_an_exported_function():
    content, codes = with_everything()
    model = jq.tflite.load(content)
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, jq.custom_calls()))
    exported = jax.export.export(jax.jit(lambda model, x: model(x).values), disabled_checks=allowed)
    again = jax.export.deserialize(exported(model, codes).serialize())
    assert_same(again.call(model, codes), model(codes).values)


def test_damaged_labels_are_named():
    content = with_everything()[0].replace(b"cat", b"rat")
    with pytest.raises(ValueError, match="its appended files are damaged"):
        jq.tflite.load(content)


def test_public_files(models, tmp_path):
    content = (models / "automl_labeler_model.tflite").read_bytes()
    saved = saved_again(content, tmp_path)
    assert (metadata(saved), appended(saved)) == (metadata(content), appended(content))
    content, x = (models / "two_signatures_a8w8.tflite").read_bytes(), np.int8([37])
    before, after = (
        Interpreter(model_content=own) for own in (content, saved_again(content, tmp_path))
    )
    assert after.get_signature_list() == before.get_signature_list()
    for key in "add", "multiply":
        assert after.get_signature_runner(key)(x=x) == before.get_signature_runner(key)(x=x)


def test_a_batch_matmul_by_weights_with_a_scale_for_each_channel(models, tmp_path):
    """LiteRT's own kernel ignores those scales, and gives zeros. So NumPy is the oracle."""
    content = (models / "static_w8_a16_quantized_k_einsum.tflite").read_bytes()
    _, (*_, (x, w, _)), _ = litert.listed(content)
    codes = schema.ModelT.InitFromPackedBuf(content).buffers[w.buffer].data.view(np.int8)
    rows = np.random.default_rng(0).integers(-3000, 3000, (8, 100, 128), np.int16)
    expected = rows * x.quantization.scale @ (codes.reshape(w.shape) * w.quantization.scale)
    found = jq.tflite.load(content)(rows)
    assert (
        decibels(found.dequantize().reshape(expected.shape), expected) > 60
    )  # The codes are near 1000.
    assert_same(litert.run(saved_again(content, tmp_path), rows), found.values)


@pytest.mark.parametrize("target", litert.TARGETS)
@pytest.mark.parametrize("stated", ["INT32", "INT64"])
@pytest.mark.parametrize(
    ("name", "version", "has_bias"),
    [
        ("CONV_2D", 8, True),
        ("FULLY_CONNECTED", 11, True),
        ("FULLY_CONNECTED", 11, False),
        ("TRANSPOSE_CONV", 5, True),
    ],
)
def test_the_type_of_a_wide_bias(name, version, has_bias, stated, target, tmp_path):
    c, is_dense = Case("int16"), name == "FULLY_CONNECTED"
    params, x = Affine(0.002), c.x(1, 12, 12, 6)
    w = c.constant(c.codes((5, 6) if is_dense else (5, 3, 3, 6), np.int8), params)
    bias = c.constant(
        c.rng.integers(-99999, 99999, 5).astype(stated.lower()),
        Affine(params.scale * c.shared.scale),
    )
    inputs = [c.ints(1, 12, 12, 5), w, x] if name == "TRANSPOSE_CONV" else [x, w]
    y = c.operator(
        name,
        [*inputs, bias if has_bias else -1],
        c.tensor((1, 12, 12, 5), np.int16, c.params(0.08)),
        name.title().replace("_", ""),
        quantizedBiasType=getattr(schema.TensorType, stated),
        **{"keepNumDims": True} if is_dense else {"strideH": 1, "strideW": 1},
    )
    content = c.finish(y)
    found, saved = (
        jq.tflite.load(content, target=target)(*c.data).values,
        saved_again(content, tmp_path, target),
    )
    assert_same(litert.Runtime(saved, target)(*c.data)[0], found)
    ((own, own_version, options, tensors),) = (
        x for x in litert.listed(saved) if x[0] in (name, "CONV_2D")
    )
    # Micro's TRANSPOSE_CONV would misread the original, so it gets a bias of int64.
    is_narrow = stated == "INT32" and (name, target) != ("TRANSPOSE_CONV", "micro")
    assert (tensors[-2].type == schema.TensorType.INT32) == is_narrow
    if is_narrow:
        assert (options.quantizedBiasType, own_version) == (
            tensors[-2].type,
            version if own == name else 8,
        )
    if is_narrow or stated == "INT64":
        assert_same(litert.Runtime(content, target)(*c.data)[0], found)


def test_a_dense_layer_of_floats_by_a_tensor():
    c, rng = litert.Builder(), np.random.default_rng(0)
    data = [np.float32(rng.normal(size=shape)) for shape in ((2, 9, 7), (5, 7))]
    inputs = [*(c.input(x.shape, np.float32) for x in data), c.constant(np.float32(range(5)))]
    y = c.operator(
        "FULLY_CONNECTED",
        inputs,
        c.tensor((18, 5), np.float32),
        "FullyConnected",
        fusedActivationFunction=1,
    )
    content = c.finish(y)
    assert (
        decibels(jq.tflite.load(content)(*data), litert.run(content, *data)) > 100
    )  # the order of a sum
