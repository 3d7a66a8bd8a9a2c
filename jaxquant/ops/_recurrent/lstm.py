"""The integer LSTM."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check_params, check_qarray
from jaxquant._primitives.output_stage import output_stage
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.arguments import ArrayLike, as_integers, as_numbers, as_real, cast
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import SCALE_RULE, QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops._products.matmul import matmul
from jaxquant.ops._recurrent.gates import gates, ratio
from jaxquant.ops._recurrent.weights import as_list, joined_matrices, stacked_vectors
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.packed import PackedWeights

State = tuple[QArray, QArray]
GATE_SCALE = 2.0**-12

_CELL_SCALE = 2.0**-11


class QLSTM(Pytree):
    """An LSTM with 8-bit input and output and a 16-bit cell state, as devices compute it. A pytree.

    `quantize_lstm` makes one from float weights. Each list has an entry for the gates input,
    forget, cell and output. Without the first, the input gate is one minus the forget gate.

    Args:
        input_weights: QArrays (inputs, units) of 8 bits, per tensor or per column. Like all
            weights here, they may have any zero point, and are made symmetric.
        recurrent_weights: QArrays (outputs, units), quantized like `input_weights`.
        bias: Int32 (gates, units), as `quantize_bias` gives it for the input. With `norm_weights`
            it follows the normalization instead, and has 1/1024 of their scale.
        input: The per-tensor parameters of the input.
        output: The per-tensor parameters of the output.
        cell_scale: The scale of the cell state: a power of two from 2**-15 to 2**-9.
        cell_clip: A bound on the magnitude of the cell state.
        peephole: Vectors of up to 16 bits, for each gate but the cell's.
        norm_weights: Vectors of up to 16 bits for each gate, which turn on layer normalization.
        gate_scales: With `norm_weights`, the scale of each gate's 16-bit sum before normalization.
        projection: 8-bit weights (units, outputs).
        projection_bias: Int32, as `quantize_bias` gives it for `hidden`.
        hidden: With a projection, the parameters of its input.
        projection_clip: A bound on the magnitude of the projection's result.
    """

    _leaves = (
        *("input_weights", "recurrent_weights", "bias", "input", "output", "peephole"),
        *("norm_weights", "gate_scales", "projection", "projection_bias", "hidden"),
    )
    _static = ("cell_scale", "cell_clip", "projection_clip")

    input_weights: PackedWeights  # the columns of all gates, concatenated
    recurrent_weights: PackedWeights
    bias: jax.Array
    input: QParams
    output: QParams
    peephole: QArray | None  # a row for each gate, with zeros for the cell's
    norm_weights: QArray | None
    gate_scales: jax.Array
    projection: PackedWeights | None
    projection_bias: jax.Array | None
    hidden: QParams
    cell_scale: float
    cell_clip: float | None
    projection_clip: float | None

    def _type_name(self) -> str | None:
        bits = round(-np.log2(self.cell_scale))
        return None if self.cell_scale == _CELL_SCALE else f"cell_fraction_bits_{bits}"

    def __init__(
        self,
        input_weights: Sequence[QArray],
        recurrent_weights: Sequence[QArray],
        bias: ArrayLike,
        *,
        input: QParams,
        output: QParams,
        cell_scale: float = _CELL_SCALE,
        cell_clip: float | None = None,
        peephole: Sequence[QArray] | None = None,
        norm_weights: Sequence[QArray] | None = None,
        gate_scales: ArrayLike | None = None,
        projection: QArray | None = None,
        projection_bias: ArrayLike | None = None,
        hidden: QParams | None = None,
        projection_clip: float | None = None,
    ) -> None:
        biases = as_integers("bias", bias, np.int32)
        if biases.ndim != 2 or len(biases) not in (3, 4) or not 0 < biases.shape[1] <= 2**20:
            raise ValueError(f"bias must have shape (3 or 4 gates, units), got {biases.shape}")
        count, units = biases.shape
        if (cell_scale := as_real("cell_scale", cell_scale)) not in 2.0 ** np.arange(-15, -8):
            raise ValueError(
                f"cell_scale must be a power of two from 2**-15 to 2**-9, got {cell_scale}"
            )
        if (norm_weights is None) != (gate_scales is None):
            raise ValueError("norm_weights and gate_scales must come together, got one of them")
        if (projection is None) != (hidden is None):
            raise ValueError("projection and hidden must come together, got one of them")
        if projection is None and not (projection_bias is None and projection_clip is None):
            raise ValueError("projection_bias and projection_clip need a projection, got none")
        gate_scales = [GATE_SCALE] * count if gate_scales is None else gate_scales
        scales = as_numbers("gate_scales", gate_scales)
        SCALE_RULE._replace(name="gate_scales").enforce(scales)
        if scales.shape != (count,):
            raise ValueError(f"gate_scales must have shape {(count,)}, got {scales.shape}")

        projected, outputs = None, units
        if projection is not None:
            projected = joined_matrices("projection", [projection], 1, units, None)
            outputs = projected.shape[1]
        if projection_bias is not None:
            projection_bias = as_integers("projection_bias", projection_bias, np.int32)
            if projection_bias.shape != (outputs,):
                raise ValueError(
                    f"projection_bias must have shape {(outputs,)}, got {projection_bias.shape}"
                )
        if peephole is not None:
            rows = as_list("peephole", peephole, count - 1)
            peephole = [*rows[:-1], QArray(np.zeros(units, np.int8), QParams(1)), rows[-1]]
        vars(self).update(
            input_weights=joined_matrices("input_weights", input_weights, count, None, units),
            recurrent_weights=joined_matrices(
                "recurrent_weights", recurrent_weights, count, outputs, units
            ),
            bias=biases,
            input=_per_tensor("input", input),
            output=_per_tensor("output", output),
            peephole=stacked_vectors("peephole", peephole, count, units),
            norm_weights=stacked_vectors("norm_weights", norm_weights, count, units),
            gate_scales=cast(scales, np.float32),
            projection=projected,
            projection_bias=projection_bias,
            hidden=_per_tensor("hidden", output if hidden is None else hidden),
            cell_scale=cell_scale,
            cell_clip=as_clip("cell_clip", cell_clip),
            projection_clip=as_clip("projection_clip", projection_clip),
        )

    def step(self, x: QArray, state: State | None = None) -> State:
        """Returns the next state (output, cell) for `x` (..., inputs). A None state is zeros."""
        check_qarray("x", x)
        return self.scan(x[..., None, :] if x.ndim else x, state)[1]

    def scan(self, xs: QArray, state: State | None = None) -> tuple[QArray, State]:
        """Returns the output of each step of `xs` (..., steps, inputs), and the last state."""
        check_qarray("xs", xs)
        inputs, shapes = self.input_weights.shape[0], _state_shapes(self, xs)
        if xs.ndim < 2 or xs.shape[-1] != inputs:
            raise ValueError(f"the input must have shape (..., steps, {inputs}), got {xs.shape}")
        if state is not None and (got := [q.shape for q in as_list("state", state, 2)]) != shapes:
            raise ValueError(f"state must have the shapes {shapes}, got {got}")
        return run_lstm(self, xs, state)

    def __repr__(self) -> str:
        count, units = self.bias.shape[-2:]
        inputs, outputs = self.input_weights.shape[0], self.recurrent_weights.shape[0]
        return f"QLSTM({inputs=}, {units=}, {outputs=}, gates={count})"


def _state_shapes(lstm: QLSTM, xs: QArray) -> list[tuple[int, ...]]:
    return [(*xs.shape[:-2], n) for n in (lstm.recurrent_weights.shape[0], lstm.bias.shape[-1])]


def _factor(a: Any, b: Any, divisor: Any, interpolates: bool) -> Any:
    scales = (to_rank(jnp.asarray(x, np.float32), 2) for x in (a, b, divisor))
    return ratio(*scales, interpolates=interpolates)


def gate_factors(lstm: QLSTM, interpolates: bool) -> list[Any]:
    """Returns (multiplier, shift) for the input's sums, the recurrent sums and the hidden state."""
    shape, gate_scales = lstm.bias.shape, lstm.gate_scales[:, None]
    products = (lstm.input_weights, lstm.input), (lstm.recurrent_weights, lstm.output)
    return [
        *(_factor(w.scale.reshape(shape), x.scale, gate_scales, interpolates) for w, x in products),
        _factor(2.0**-15, 2.0**-15, lstm.hidden.scale, interpolates),
    ]


def cell_format(lstm: QLSTM) -> tuple[int, int]:
    """Returns the bits after the cell state's point, and the bound of its codes or 0."""
    bound = min(int((lstm.cell_clip or 0) / lstm.cell_scale), 2**15 - 1)
    return -round(math.log2(lstm.cell_scale)), bound


def input_sums(lstm: QLSTM, xs: QArray) -> jax.Array:
    """Returns the input's share of every gate's sums, for all steps at once."""
    bias = lstm.bias.ravel() if lstm.norm_weights is None else None
    return matmul(requantize(xs, lstm.input), lstm.input_weights, to=np.int32, bias=bias)


@functools.partial(jax.jit, static_argnames="interpolates")
def run_lstm(
    lstm: QLSTM, xs: QArray, state: State | None, interpolates: bool = False
) -> tuple[QArray, State]:
    """Runs whole sequences. With `interpolates`, gates interpolate tables, as in Micro."""
    batch, shape = xs.shape[:-2], lstm.bias.shape
    state_params = (lstm.output, QParams(lstm.cell_scale, 0, QSYMM16))
    if state is None:
        zeros = (jnp.zeros(sizes, np.float32) for sizes in _state_shapes(lstm, xs))
        start = list(map(quantize, zeros, state_params))
    else:
        start = list(map(requantize, state, state_params))

    factor = functools.partial(_factor, interpolates=interpolates)

    def by_gate(sums: jax.Array) -> jax.Array:
        return sums.reshape(*sums.shape[:-1], *shape)

    gate_scales = lstm.gate_scales[:, None]
    unused = QArray(np.zeros(shape, np.int16), state_params[1])
    peephole, norm = lstm.peephole or unused, lstm.norm_weights or unused
    input_factor, state_factor, hidden_factor = gate_factors(lstm, interpolates)
    cell_point, cell_clip = cell_format(lstm)
    constants = (
        *(peephole.values, *factor(peephole.scale, lstm.cell_scale, gate_scales)),
        *(norm.values, *factor(norm.scale, 1, 1), lstm.bias),
        jnp.broadcast_to(jnp.clip(10000 * norm.scale, 1, 2**30).astype(np.int32), shape),
    )

    def finish(sums: jax.Array, factor: Any, to: QParams, **bounds: Any) -> QArray:
        m, shift = (part.ravel() for part in factor)
        codes = output_stage(sums, m, shift, zero_point=to.zero_point, qtype=to.qtype, **bounds)
        return QArray(codes, to)

    def step(carry: Any, from_input: jax.Array) -> Any:
        output, cell = carry
        from_state = matmul(QArray(output, lstm.output), lstm.recurrent_weights, to=np.int32)
        terms = (from_input, *input_factor, by_gate(from_state), *state_factor)
        operands = (cell[..., None, :], *terms, *constants)
        cell, product = gates(
            *(to_rank(operand, len(batch) + 2) for operand in operands),
            cell_point=cell_point,
            cell_clip=cell_clip,
            has_peephole=lstm.peephole is not None,
            has_norm=lstm.norm_weights is not None,
            interpolates=interpolates,
        )
        result = finish(product[..., 0, :], hidden_factor, lstm.hidden)
        if lstm.projection is not None:
            sums = matmul(result, lstm.projection, to=np.int32, bias=lstm.projection_bias)
            output_factor = factor(lstm.projection.scale, lstm.hidden.scale, lstm.output.scale)
            result = finish(sums, output_factor, lstm.output, **bounds)
        return (result.values, cell[..., 0, :]), result.values

    bounds = {}
    if lstm.projection_clip is not None:
        clips = [-lstm.projection_clip, lstm.projection_clip]
        low, high = quantize(clips, lstm.output, rounding="toward_zero").values
        bounds = {"min": low, "max": high}
    steps = jnp.moveaxis(by_gate(input_sums(lstm, xs)), -3, 0)
    (output, cell), outputs = jax.lax.scan(step, tuple(q.values for q in start), steps)
    last = QArray(output, lstm.output), QArray(cell, state_params[1])
    return QArray(jnp.moveaxis(outputs, 0, -2), lstm.output), last


def as_clip(name: str, value: Any) -> float | None:
    if value is not None and not 0 < (value := as_real(name, value)) < 2.0**127:
        raise ValueError(f"{name} must be None or positive and finite, got {value}")
    return value


def _per_tensor(name: str, params: QParams) -> QParams:
    check_params(name, params)
    if params.scale.size != 1 or params.zero_point.size != 1 or params.qtype.bits > 8:
        raise ValueError(f"{name} must be per tensor and of at most 8 bits, got {params}")
    return QParams(params.scale.reshape(()), params.zero_point.reshape(()), params.qtype)
