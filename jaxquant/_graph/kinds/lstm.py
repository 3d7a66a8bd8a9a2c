"""The sequence LSTM."""

from typing import Any

from jaxquant import ops
from jaxquant._graph.kind import MICRO, Kind, by_target, no_arrays
from jaxquant._types.qarray import QArray
from jaxquant.ops._lstm import run_lstm


def _lstm(
    target: str, x: QArray, *state: QArray, cell: ops.QLSTM, time_major: bool, to: Any
) -> Any:
    """Given the output and the cell of a state, it also gives those of the next."""
    order = (1, 0, 2) if time_major else (0, 1, 2)
    if x.shape[-1] != (inputs := cell.input_weights.shape[0]):
        raise ValueError(f"the input must have shape (..., steps, {inputs}), got {x.shape}")
    if target == MICRO:
        parts = cell.peephole, cell.norm_weights, cell.projection
        if len(cell.bias) != 4 or any(part is not None for part in parts):
            raise ValueError(f"Micro takes only an LSTM of four plain gates, got {cell}")
        cell = cell._replace(hidden=cell.output)
    outputs, last = run_lstm(cell, ops.transpose(x, order), state or None, as_micro=target == MICRO)
    return (ops.transpose(outputs, order), *last) if state else ops.transpose(outputs, order)


KINDS = [
    Kind(
        name="lstm",
        in_integers=by_target(_lstm),
        in_float=None,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        input_widths=("any",),
        keeps_examples_apart=lambda use: not use.options["time_major"],
    )
]
