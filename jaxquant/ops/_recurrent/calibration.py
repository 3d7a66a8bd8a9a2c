"""Makes an integer LSTM from float weights and sample data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._calibration.dynamic import quantize_dynamic
from jaxquant._types.arguments import ArrayLike, Rule, as_floats
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM8, QSYMM16
from jaxquant.ops._products.layer import check_room
from jaxquant.ops._products.preparation import quantize_bias
from jaxquant.ops._recurrent.lstm import QLSTM, as_clip


def quantize_lstm(
    input_weights: ArrayLike,
    recurrent_weights: ArrayLike,
    bias: ArrayLike,
    samples: ArrayLike,
    *,
    cell_clip: float | None = None,
    peephole: ArrayLike | None = None,
    norm_weights: ArrayLike | None = None,
    projection: ArrayLike | None = None,
    projection_bias: ArrayLike | None = None,
    projection_clip: float | None = None,
) -> QLSTM:
    """Runs the float LSTM on `samples`, and returns a `QLSTM` whose ranges cover its activations.

    Args:
        input_weights: (gates, inputs, units), with the gates in the order of `QLSTM`.
        recurrent_weights: (gates, outputs, units).
        bias: (gates, units).
        samples: Input sequences, (..., steps, inputs).
        cell_clip: A number. It and the remaining arguments mean what they do in `QLSTM`.
        peephole: (gates - 1, units).
        norm_weights: (gates, units).
        projection: (units, outputs).
        projection_bias: (outputs,).
        projection_clip: A number.
    """
    w = _checked("input_weights", input_weights, (None,) * 3)
    count, inputs, units = w.shape
    if count not in (3, 4):
        raise ValueError(f"input_weights must be for 3 or 4 gates, got shape {w.shape}")
    xs = _checked("samples", samples, (None,) * max(np.ndim(samples) - 1, 1) + (inputs,))
    projector = _checked("projection", projection, (units, None))
    outputs = units if projector is None else projector.shape[1]
    r = _checked("recurrent_weights", recurrent_weights, (count, outputs, units))
    b = _checked("bias", bias, (count, units))
    peepholes = _checked("peephole", peephole, (count - 1, units))
    norm = _checked("norm_weights", norm_weights, (count, units))
    offset = _checked("projection_bias", projection_bias, (outputs,))
    clips = {"cell_clip": cell_clip, "projection_clip": projection_clip}
    cell_bound, output_bound = (as_clip(*item) or np.inf for item in clips.items())

    def step(state: Any, x: jax.Array) -> Any:
        output, cell = state
        gate_peaks: list[Any] = [None] * count

        def gate(index: int, cell: jax.Array | None) -> jax.Array:
            total = jnp.dot(x, w[index], precision="highest")
            total += jnp.dot(output, r[index], precision="highest")
            if peepholes is not None and cell is not None:
                total += cell * peepholes[None, min(index, count - 2)]
            gate_peaks[index] = abs(total).max()
            if norm is not None:
                total = jax.nn.standardize(total, epsilon=1e-8) * norm[None, index]
            return total + b[None, index]

        forget_gate = jax.nn.sigmoid(gate(count - 3, cell))
        input_gate = jax.nn.sigmoid(gate(0, cell)) if count == 4 else 1 - forget_gate
        cell = forget_gate * cell + input_gate * jnp.tanh(gate(count - 2, None))
        cell = jnp.clip(cell, -cell_bound, cell_bound)
        output = hidden = jax.nn.sigmoid(gate(count - 1, cell)) * jnp.tanh(cell)
        if projector is not None:
            output = jnp.dot(hidden, projector, precision="highest")
            output += 0 if offset is None else offset[None]
            output = jnp.clip(output, -output_bound, output_bound)
        ends = [jnp.stack([y.min(), y.max()]) for y in (output, hidden, cell)]
        return (output, cell), (*ends, jnp.stack(gate_peaks))

    sequences = xs.reshape(-1, *xs.shape[-2:]).swapaxes(0, 1)
    start = tuple(jnp.zeros((sequences.shape[1], size), np.float32) for size in (outputs, units))
    seen_outputs, seen_hidden, seen_cells, gate_peaks = jax.lax.scan(step, start, sequences)[1]

    input = choose_params(xs)
    weights = [quantize_dynamic(matrix, QSYMM8) for matrix in w]
    options: dict[str, Any] = dict(clips)
    biases = [quantize_bias(row, input, q) for row, q in zip(b, weights, strict=True)]
    if norm is None:  # Otherwise the bias is added after the normalization, and not to the sum.
        for row, q in zip(biases, weights, strict=True):
            check_room(row, input, q, 1)
    if peepholes is not None:
        options["peephole"] = [quantize_dynamic(row, QSYMM16) for row in peepholes]
    if norm is not None:
        options["norm_weights"] = rows = [quantize_dynamic(row, QSYMM16) for row in norm]
        # Twice the range, since each sum is rounded to 16 bits before the other is added.
        options["gate_scales"] = jnp.maximum(gate_peaks.max(0), 2.0**-10) / 2**14
        biases = [
            quantize_bias(row, QParams(2.0**-10), q.params) for row, q in zip(b, rows, strict=True)
        ]
    if projector is not None:
        options["projection"] = quantize_dynamic(projector, QSYMM8)
        options["hidden"] = choose_params(seen_hidden)
    if offset is not None:
        if projector is not None:  # Otherwise QLSTM refuses the bias.
            offset = quantize_bias(offset, options["hidden"], options["projection"])
        options["projection_bias"] = offset
    integer_bits = np.clip(math.frexp(abs(seen_cells).max())[1], 0, 6)
    return QLSTM(
        weights,
        [quantize_dynamic(matrix, QSYMM8) for matrix in r],
        jnp.stack(biases),
        input=input,
        output=choose_params(seen_outputs),
        cell_scale=2.0 ** (integer_bits - 15),
        **options,
    )


def _checked(name: str, value: Any, shape: tuple[int | None, ...]) -> Any:
    """Returns `value` as finite float32 of `shape`, in which None stands for any size."""
    if value is None and name in ("peephole", "norm_weights", "projection", "projection_bias"):
        return None
    array = as_floats(name, value).astype(np.float32)
    fits = array.ndim == len(shape) and all(
        n in (m, None) for m, n in zip(array.shape, shape, strict=True)
    )
    if not fits or array.size == 0:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}) and not be empty, got {array.shape}")
    Rule(name, "finite", np.isfinite).enforce(array)
    return array
