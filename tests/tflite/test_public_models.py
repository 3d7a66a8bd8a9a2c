"""Models of MLPerf Tiny and TensorFlow Lite Micro. docs/architecture.md says where to put them."""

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


def test_a_hybrid_model_is_refused(models):
    with pytest.raises(ValueError, match="float or hybrid model.*CONV_2D"):
        jq.tflite.load(models / "kws_ref_model_float32.tflite")
