"""A kind of layer is one record, and the rest of the graph follows from it."""

import jax
import numpy as np
import pytest
from samples import assert_same

import jaxquant as jq
from jaxquant._graph.kind import Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Graph
from jaxquant._graph.signature import Signature

pytestmark = pytest.mark.any_device


def test_a_new_kind_with_results_of_every_type(monkeypatch, tmp_path):
    def greatest(target, x, *, to):
        return jq.ops.max(x, 1, keepdims=True), jq.ops.argmax(x, 1), x.dequantize().max(1)

    kind = Kind(
        name="greatest",
        in_integers=greatest,
        result_params="kept",
        input_widths=("any",),
        keeps_examples_apart=lambda use: True,
    )
    monkeypatch.setitem(KINDS, kind.name, kind)
    graph, params = Graph(), jq.QParams(0.5)
    x = graph.add_input("input", (2, 3), np.int8, params)
    codes = graph.add("codes", "greatest", [x], {"to": params})
    places, floats = (graph.add_result("other", codes, index, None) for index in (1, 2))
    outputs = [graph.add("column", "reshape", [y], {}, shape=(-1, 1)) for y in (places, floats)]
    model = jq.Model._of(graph, [codes, *outputs], Signature())
    jq.save(model, path := tmp_path / "model.safetensors")

    data = np.int8([[1, 7, 2], [9, 0, 3], [4, 4, 6]])
    found = jax.jit(jq.load(path))(data)
    assert_same(found[0].values, data.max(1, keepdims=True))
    assert_same(found[1], np.int32([[1], [0], [2]]))
    assert_same(found[2], np.float32([[3.5], [4.5], [3]]))
    with pytest.raises(ValueError, match="layer 'codes': .*no operator for its kind, greatest"):
        jq.tflite.save(model, tmp_path / "model.tflite")
    monkeypatch.delitem(KINDS, kind.name)
    with pytest.raises(ValueError, match="kind 'greatest' needs a newer jaxquant"):
        jq.load(path)
