"""Whole models convert with no float layer, equal `simulate`, and run in their runtime."""

import importlib

import pytest
from networks import check_everywhere, kinds

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("lenient")]
NAMES = [f"linen {shape}" for shape in ("U-Net", "detector", "ViT", "encoder", "RNN")]
NAMES += [
    "NNX",
    "Haiku",
    "Equinox U-Net",
    "Equinox encoder",
    "Keras U-Net",
    "Keras encoder",
    "Keras RNN",
]


@pytest.mark.parametrize("target", ["reference", "xnnpack"])
@pytest.mark.parametrize("name", NAMES)
def test_a_model(name, target, tmp_path):
    make, expected = importlib.import_module("architectures").MODELS[name]  # which takes seconds
    has_floats = "softmax" in expected
    model = check_everywhere(*make(), tmp_path, target, least_decibels=20, steps=4 * has_floats)
    assert set(expected.split()) <= set(kinds(model))
