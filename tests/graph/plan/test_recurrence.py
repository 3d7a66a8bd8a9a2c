"""A plan runs an LSTM with the bits of its definition, which tests/tflite compares with LiteRT."""

import lstms
import numpy as np
import pytest
from graphs import plan_counts
from samples import assert_same

import jaxquant as jq
from jaxquant._graph.layer import Graph
from jaxquant._graph.signature import Signature

pytestmark = [pytest.mark.products, pytest.mark.native]


@pytest.mark.parametrize(
    ("variant", "units", "batch", "time_major", "target"),
    [
        ("plain", 20, 1, False, "reference"),
        ("plain", 33, 3, False, "micro"),
        pytest.param("coupled", 37, 5, False, "reference", marks=pytest.mark.thorough),
        pytest.param("plain", 130, 40, True, "xnnpack", marks=pytest.mark.thorough),
        pytest.param("peephole", 16, 2, False, "reference", marks=pytest.mark.thorough),
    ],
)
def test_an_lstm_is_a_step_of_the_plan(backend, variant, units, batch, time_major, target):
    weights, xs = lstms.float_weights(variant, units=units)
    cell = jq.ops.quantize_lstm(samples=xs, **weights)
    # A file has parameters of its own for the hidden state, even without a projection.
    cell = cell._replace(hidden=jq.QParams(cell.output.scale * 0.9, cell.output.zero_point + 3))
    codes = np.random.default_rng(0).integers(-128, 128, (batch, *xs.shape[1:]), np.int8)
    graph = Graph(target)
    x = graph.add_input("x", codes.shape, np.int8, cell.input)
    y = graph.add("y", "lstm", [x], {"cell": cell, "to": cell.output}, time_major=time_major)
    model = jq.Model._of(graph, [y], Signature())
    with plan_counts() as counts:
        found = np.asarray(model(codes).values)
    assert ("general" in counts) == (variant != "peephole")
    with jq.use_backend("jnp"):
        assert_same(found, model(codes).values)
