import jax
import numpy as np
import pytest
from lstms import VARIANTS, float_lstm, float_weights
from samples import assert_same, reals

import jaxquant as jq
from jaxquant import ops


@pytest.mark.thorough
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_follows_the_float_lstm(variant):
    weights, xs = float_weights(variant)
    lstm = ops.quantize_lstm(samples=xs, **weights)
    outputs, (last, cell) = lstm.scan(jq.quantize(xs, lstm.input))
    expected, expected_cell = float_lstm(xs, **weights)
    assert abs(reals(outputs) - expected).mean() < 1.5 * lstm.output.scale
    assert abs(reals(cell) - expected_cell).mean() < 0.02
    assert_same(last.values, outputs.values[:, -1])


@pytest.mark.thorough
def test_steps_and_vmap_equal_the_scan(backend):
    weights, xs = float_weights("projection")
    lstm = ops.quantize_lstm(samples=xs, **weights)
    q, state = jq.quantize(xs[:, :3], lstm.input), None
    for step in range(3):
        state = jax.jit(jq.ops.QLSTM.step)(lstm, q[:, step], state)
    _, mapped = jax.vmap(lstm.scan, (q.in_axes(0),))(q)
    assert all(np.array_equal(a.values, b.values) for a, b in zip(state, mapped, strict=True))


@pytest.mark.parametrize("zero_point", [0, 5, -128, 90])
def test_weights_with_any_zero_point_keep_their_values(zero_point):
    w = jq.QArray(np.arange(-120, 120).reshape(60, 4), jq.QParams(0.01, zero_point))
    lstm = ops.QLSTM([w] * 3, [w[:4]] * 3, np.zeros((3, 4), int), input=w.params, output=w.params)
    held = lstm.input_weights.unpack()[:, :4]
    assert held.qtype == jq.QSYMM8
    assert abs(reals(held) - reals(w)).max() <= (
        0 if abs(zero_point) < 8 else 0.501 * held.scale.max()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": np.zeros((2, 4), int)}, "3 or 4 gates"),
        ({"bias": np.zeros((4, 4), int)}, "input_weights must be a list of 4"),
        ({"bias": np.zeros((3, 5), int)}, r"input_weights must have shape \(inputs, 5\)"),
        ({"cell_scale": 0.001}, "power of two"),
        ({"cell_clip": -1}, "cell_clip must be"),
        ({"hidden": jq.QParams(1)}, "must come together"),
        ({"output": jq.QParams([1, 2], axis=0)}, "output must be per tensor"),
    ],
)
def test_a_clear_error(change, message):
    w = jq.QArray(np.ones((4, 4), int), jq.QParams(1))
    good = {"bias": np.zeros((3, 4), int), "input": w.params, "output": w.params}
    with pytest.raises(ValueError, match=message):
        ops.QLSTM([w] * 3, [w] * 3, **good | change)
