"""The 16-bit arithmetic of an integer LSTM step, between its matrix products.

Arrays end in the axes (gates, units). A gate has 12 bits after the point before its activation, and
15 after it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import divide, multiply, rescale, saturate, scale_ratio
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant.ops._elementwise.wide_activations import sigmoid_of_steps, tanh_of_steps
from jaxquant.ops._shared.fixed_point import (
    inverse_square_root,
    shift_right,
    sigmoid_table,
    tanh_table,
    truncating_divide,
)


def _define_ratio(
    a: jax.Array, b: jax.Array, divisor: jax.Array, *, interpolates: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the multiplier and shift of `a * b / divisor`, which LiteRT forms in float32 here."""
    if interpolates:
        return split_multiplier(scale_ratio(a.astype(np.float64) * b.astype(np.float64), divisor))
    return split_multiplier(divide(multiply(a, b), divisor).astype(np.float64))


def _define_gates(
    *operands: jax.Array,
    cell_point: int,
    cell_clip: int,
    has_peephole: bool,
    has_norm: bool,
    interpolates: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns the new cell state, and the hidden state with 30 bits after the point.

    The operands are the old cell state, and then a value, a multiplier and a shift each for: the
    input's sums, the recurrent sums, the peephole weights, and the normalization's weights; then
    the normalization's bias and its least variance.
    """
    cell, *rest = (operand.astype(np.int64) for operand in operands)
    from_input, from_state, peephole, norm = rest[0:3], rest[3:6], rest[6:9], rest[9:]
    sums = saturate(saturate(_rescale(*from_input), 16) + _rescale(*from_state), 16)
    last = sums.shape[-2] - 1

    sigmoid, gate_tanh, cell_tanh = activation_tables(cell_point, interpolates)

    def scaled(product: jax.Array, count: int) -> jax.Array:
        if interpolates:
            return shift_right(product + 1 >> 1, count - 1)
        return shift_right(product, count)

    def gate(index: int, table: np.ndarray, cell: jax.Array | None) -> jax.Array:
        def of_gate(array: jax.Array) -> jax.Array:
            return array[..., index : index + 1, :]

        x = of_gate(sums)
        if has_peephole and cell is not None:
            weights, *factor = map(of_gate, peephole)
            x = saturate(x + _rescale(weights * cell, *factor), 16)
        return _activate(table, _normalize(x, *map(of_gate, norm)) if has_norm else x)

    forget_gate = gate(last - 2, sigmoid, cell)
    input_gate = gate(0, sigmoid, cell) if last == 3 else 2**15 - 1 - forget_gate
    update = scaled(input_gate * gate(last - 1, gate_tanh, None), 30 - cell_point)
    cell = saturate(scaled(forget_gate * cell, 15) + update, 16)
    cell = jnp.clip(cell, -cell_clip, cell_clip) if cell_clip else cell
    hidden = gate(last, sigmoid, cell) * _activate(cell_tanh, cell)
    return jnp.broadcast_to(cell, hidden.shape).astype(np.int16), hidden.astype(np.int32)


def activation_tables(cell_point: int, interpolates: bool) -> list[np.ndarray]:
    """Returns the tables of the sigmoid, of a gate's tanh and of the cell state's tanh."""
    sigmoid = _interpolated_sigmoid() if interpolates else sigmoid_table()
    tanh = _interpolated_tanh if interpolates else tanh_table
    return [sigmoid, tanh(3), tanh(15 - cell_point)]


@functools.cache
def _interpolated_sigmoid() -> np.ndarray:
    return sigmoid_of_steps(3 * np.arange(-(2**15), 2**15), np).astype(np.int16)


@functools.cache
def _interpolated_tanh(integer_bits: int) -> np.ndarray:
    steps = (3 * np.arange(-(2**15), 2**15) << integer_bits) + 4 >> 3
    return tanh_of_steps(steps, np).astype(np.int16)


def _rescale(a: jax.Array, multiplier: jax.Array, shift: jax.Array) -> jax.Array:
    return rescale(a, multiplier, shift, "double")


def _activate(table: np.ndarray, x: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[x + 2**15].get(mode="promise_in_bounds").astype(np.int64)


def _normalize(x: jax.Array, *operands: Any) -> jax.Array:
    """Applies layer normalization, with 10 more bits after the point in the steps between."""
    weights, multiplier, shift, bias, least_variance = operands
    units = x.shape[-1]
    mean = truncating_divide(1024 * x.sum(-1, keepdims=True), units)
    squares = (x * x).sum(-1, keepdims=True) * (2**20 // units)
    variance = truncating_divide(squares - mean * mean, 2**20)
    variance = jnp.where(variance < 1, least_variance.max(-1, keepdims=True), variance)
    standard = _rescale(1024 * x - mean, *inverse_square_root(variance))
    scaled = saturate(shift_right(standard * weights + bias, 10))
    return saturate(_rescale(scaled, multiplier, jnp.maximum(shift - 12, -30)), 16)


ratio = Operation("ratio", _define_ratio, has_kernel=no_kernel, multiple_results=True)
ratio.refuse_gradients("ops")
gates = Operation(
    "lstm_gates", _define_gates, has_kernel=no_kernel, multiple_results=True, roles="##->##"
)
