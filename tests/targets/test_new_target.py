"""A runtime is one record, and conversion, training and files follow from it."""

import jax
import numpy as np
import oracle
import pytest
from networks import calibrate, normal
from samples import assert_same, target

import jaxquant as jq
from jaxquant._graph.target import TARGETS, Target


def test_a_toy_target(monkeypatch, tmp_path):
    def hard_tanh(_, x, *, to):
        return jq.quantize(x.dequantize().clip(-1, 1), to)

    toy = Target(name="toy", operators={"tanh": hard_tanh}, lacks_operator=lambda n, _: n == "TANH")
    monkeypatch.setitem(TARGETS, toy.name, toy)

    def fn(_, x):
        return jax.numpy.tanh(x)

    x = normal(8, 4)
    scales = calibrate(fn, (), x)
    model = jq.convert(fn, scales, (), x, target="toy")
    scale, zero_point, qtype = target(scales["input"])
    seen = oracle.dequantize(oracle.quantize(x, scale, zero_point, qtype), scale, zero_point)
    expected = oracle.quantize(np.clip(seen, -1, 1), *target(model.layers[-1].params))
    assert (jq.convert(fn, scales, (), x)(x).values != expected).any()

    jq.save(model, path := tmp_path / "model.safetensors")
    assert_same(jq.load(path)(x).values, expected)
    assert_same(jq.simulate(fn, scales, target="toy")((), x), model(x).dequantize())
    with pytest.raises(ValueError, match="the target 'toy' has no TANH for int8"):
        jq.tflite.save(model, tmp_path / "model.tflite")

    monkeypatch.delitem(TARGETS, toy.name)
    with pytest.raises(ValueError, match="'toy'.* needs a newer jaxquant"):
        jq.load(path)
