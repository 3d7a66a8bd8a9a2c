"""The sequence LSTM."""

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, ignoring_to, no_arrays
from jaxquant._types.qarray import QArray


def _lstm(x: QArray, *, cell: ops.QLSTM, time_major: bool) -> QArray:
    order = (1, 0, 2) if time_major else (0, 1, 2)
    return ops.transpose(cell.scan(ops.transpose(x, order))[0], order)


KINDS = [
    Kind(
        name="lstm",
        in_integers={REFERENCE: ignoring_to(_lstm)},
        in_float=None,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=lambda use: not use.options["time_major"],
    )
]
