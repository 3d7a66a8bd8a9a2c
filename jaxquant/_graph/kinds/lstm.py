"""The sequence LSTM."""

from typing import Any

from jaxquant import ops
from jaxquant._graph.kind import Kind, on_any_target
from jaxquant._types.qarray import QArray
from jaxquant.ops._recurrent.lstm import run_lstm


def lstm(
    x: QArray, *state: QArray, cell: ops.QLSTM, time_major: bool, to: Any, **arithmetic: Any
) -> Any:
    """Runs an LSTM over a sequence. Given a state (output, cell), it also returns the next one."""
    order = (1, 0, 2) if time_major else (0, 1, 2)
    if x.shape[-1] != (inputs := cell.input_weights.shape[0]):
        raise ValueError(f"the input must have shape (..., steps, {inputs}), got {x.shape}")
    outputs, last = run_lstm(cell, ops.transpose(x, order), state or None, **arithmetic)
    return (ops.transpose(outputs, order), *last) if state else ops.transpose(outputs, order)


KINDS = [
    Kind(
        name="lstm",
        in_integers=on_any_target(lstm),
        input_widths=("any",),
        keeps_examples_apart=lambda use: not use.options["time_major"],
    )
]
