"""The sequence LSTM."""

from typing import Any

from jaxquant import ops
from jaxquant._graph.kind import Kind, on_any_target
from jaxquant._types.qarray import QArray
from jaxquant.ops._recurrent.lstm import run_lstm
from jaxquant.ops._recurrent.planned import can_be_planned, planned_lstm


def lstm(
    x: QArray,
    *state: QArray,
    cell: ops.QLSTM,
    time_major: bool,
    to: Any,
    in_plan: bool = False,
    **arithmetic: Any,
) -> Any:
    """Runs an LSTM over a sequence. Given a state (output, cell), it also returns the next one."""
    order = (1, 0, 2) if time_major else (0, 1, 2)
    if x.shape[-1] != (inputs := cell.input_weights.shape[0]):
        raise ValueError(f"the input must have shape (..., steps, {inputs}), got {x.shape}")
    if in_plan and not state and can_be_planned(cell):
        return ops.transpose(planned_lstm(cell, ops.transpose(x, order), **arithmetic), order)
    outputs, last = run_lstm(cell, ops.transpose(x, order), state or None, **arithmetic)
    return (ops.transpose(outputs, order), *last) if state else ops.transpose(outputs, order)


KINDS = [
    Kind(
        name="lstm",
        in_integers=on_any_target(lstm),
        input_widths=("any",),
        has_planned_form=True,
        keeps_examples_apart=lambda use: not use.options["time_major"],
    )
]
