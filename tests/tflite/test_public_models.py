"""Models of MLPerf Tiny and TensorFlow Lite Micro. docs/architecture.md says where to put them."""

import jax
import litert
import numpy as np
import pytest
from samples import assert_same

import jaxquant as jq

MODELS = [
    "hello_world_int8",
    "kws_ref_model",
    "micro_speech_quantized",
    "mobilenet_v2_quantized_1x3x224x224",
    "person_detect",
    "pretrainedResnet_quant",
    "trained_lstm_int8",
]


def inputs(folder, layer):
    """Two photographs, sampled at the input's size, and noise."""
    sizes = [size for size in layer.shape if size > 3]
    found = [np.random.default_rng(0).integers(-128, 128, layer.shape, np.int8)]
    for name in ("person.bmp", "no_person.bmp"):
        pixels = np.frombuffer((folder / name).read_bytes()[-96 * 96 :], np.int8).reshape(96, 96)[
            ::-1
        ]
        if len(sizes) == 2:
            pixels = pixels[np.ix_(*(np.arange(size) * 96 // size for size in sizes))]
            shape = [size if size > 3 else 1 for size in layer.shape]
            found.append(np.broadcast_to(pixels.reshape(shape), layer.shape))
        else:
            found.append(np.resize(pixels, layer.shape))
    return found


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_equals_litert(models, backend, name):
    path = models / f"{name}.tflite"
    model, content = jq.tflite.load(path), litert.repaired(path.read_bytes())
    examples = inputs(models, model.inputs[0])
    found = model.intermediates(np.concatenate(examples))
    for index, example in enumerate(examples):
        expected = litert.all_tensors(content, example)
        assert found.keys() == expected.keys()
        for layer, tensor in expected.items():
            assert_same(np.reshape(found[layer].values, (3, *tensor.shape))[index], tensor)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_gives_the_originals_outputs(models, name, tmp_path):
    original = (models / f"{name}.tflite").read_bytes()
    model = jq.tflite.load(original)
    jq.tflite.save(model, str(tmp_path / "saved.tflite"))
    for x in inputs(models, model.inputs[0]):
        expected = litert.run(litert.repaired(original), x)
        assert_same(litert.run((tmp_path / "saved.tflite").read_bytes(), x), expected)
    litert.interpreter((tmp_path / "saved.tflite").read_bytes(), x, threads=2)  # XNNPACK takes it


def pictures(folder, model, count):
    """For each input: `count` examples, the photographs first."""
    found = []
    for seed, layer in enumerate(model.inputs):
        rng, limits = np.random.default_rng(seed), np.iinfo(layer.dtype)
        made = [
            rng.integers(limits.min, limits.max, layer.shape, layer.dtype) for _ in range(count)
        ]
        if layer.dtype != "int16" and len(model.inputs) == 1 and count > 1:
            made[:2] = [
                x.view(layer.dtype) for x in map(np.ascontiguousarray, inputs(folder, layer)[1:])
            ]
        found.append(made)
    return list(zip(*found, strict=True))


LARGE = ["deeplabv3_mnv2_dm05_pascal_quant", "movenet_single_pose_lightning_ptq", "split_concat"]
WIDE = [f"int16/{name}0" for name in ("add", "conv", "leaky_relu", "pad", "strided_slice", "sub")]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "target"),
    [
        (n, t)
        for n in MODELS + LARGE + WIDE
        for t in litert.TARGETS
        if t != "micro" or n not in LARGE
    ],
)
def test_each_target_is_equalled_and_saved_for(models, name, target, tmp_path):
    content = litert.repaired((models / f"{name}.tflite").read_bytes())
    jq.tflite.save(model := jq.tflite.load(content, target=target), tmp_path / "saved.tflite")
    assert model.target == target
    files = content, (tmp_path / "saved.tflite").read_bytes()
    is_small = name == "hello_world_int8" or model.nbytes < 2**17
    for xs in pictures(models, model, 40 if is_small else 2):
        found = jax.tree.leaves(model(*xs), lambda y: isinstance(y, jq.QArray))
        for file in files:
            for ours, theirs in zip(found, litert.Runtime(file, target)(*xs), strict=True):
                np.testing.assert_array_equal(getattr(ours, "values", ours), theirs)


@pytest.mark.parametrize("target", litert.TARGETS)
def test_files_with_unusual_inputs(models, target, tmp_path):
    def check(name, x, *given):
        model = jq.tflite.load(path := models / f"int16/{name}.tflite", target=target)
        (expected,) = litert.Runtime(path.read_bytes(), target)(*given, x)
        assert len(np.unique(expected)) > 100
        assert_same(model(x).values, expected)
        jq.tflite.save(model, tmp_path / "saved.tflite")
        assert_same(*litert.Runtime((tmp_path / "saved.tflite").read_bytes(), target)(x), expected)

    rng = np.random.default_rng(0)
    check("quantize0", rng.integers(-(2**27), 2**27, (1, 2, 160, 2), np.int32))
    check(
        "transpose_conv0",
        rng.integers(-9999, 9999, (1, 1, 5, 64), np.int16),
        np.int32([1, 3, 12, 64]),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("target", litert.TARGETS)
@pytest.mark.parametrize("name", ["hey_jarvis", "okay_nabu", "trained_lstm_int8"])
def test_a_streaming_model_keeps_its_state(models, name, target, tmp_path):
    model = jq.tflite.load(path := models / f"{name}.tflite", target=target)
    jq.tflite.save(model, saved := tmp_path / "saved.tflite")
    rng, shape = np.random.default_rng(0), model.inputs[0].shape
    frames = np.int8(
        rng.integers(-128, 40, (100, *shape)) + rng.integers(0, 80, (100, 1, 1, shape[-1]))
    )
    runtimes = [litert.Runtime(file.read_bytes(), target) for file in (path, saved)]
    expected, again = (np.stack([runtime(x)[0] for x in frames]) for runtime in runtimes)
    assert_same(again, expected)

    def stream(frames):
        first, state = model.step(frames[0])
        last, rest = jax.lax.scan(lambda state, x: model.step(x, state)[::-1], state, frames[1:])
        return jax.numpy.concatenate([first.values[None], rest.values]), last

    found, last = jax.jit(jax.vmap(stream))(np.stack([frames, frames[::-1]]))
    assert_same(found[0], expected)
    assert_same(model(frames[0]).values, expected[0])
    assert all((x[0] != x[1]).any() for x in last.values())
    with pytest.raises(ValueError, match="state must be None or have the keys"):
        model.step(frames[0], {})
