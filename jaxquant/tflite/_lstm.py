"""Reads and writes the integer operator UNIDIRECTIONAL_SEQUENCE_LSTM."""

from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._graph.layer import Layer
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM8, QSYMM16
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._operator import OperatorReader
from jaxquant.tflite._schema import OPERATORS
from jaxquant.tflite._tensors import params_of, values_of, weights_of

# The places of the operands. Without an input gate, the first of each range is left out.
_INPUT, _RECURRENT, _PEEPHOLE, _BIAS = range(1, 5), range(5, 9), range(9, 12), range(12, 16)
_PROJECTION, _PROJECTION_BIAS, _OUTPUT_STATE, _CELL_STATE, _NORM = 16, 17, 18, 19, range(20, 24)
_TANH = 4


def read_lstm(op: OperatorReader) -> None:
    params_of(op.output, "int8")
    x, first = op.real_input(0), int(not op.has(_INPUT[0]))
    intermediates = [op.file.tensors[index] for index in op.operator.intermediates]
    if (
        len(intermediates) != 5
        or len(x.shape) != 3
        or op.option("fusedActivationFunction") != _TANH
    ):
        raise ValueError("it must be the integer LSTM with tanh, a 16-bit cell and 5 intermediates")

    def weights(place: int, *order: int) -> QArray:
        params_of(tensor := op.tensor(place), dtype := "int8" if len(order) == 2 else "int16")
        return weights_of(tensor, order, dtype)

    output, hidden = (params_of(t, "int8") for t in (op.tensor(_OUTPUT_STATE), intermediates[4]))
    options: dict[str, Any] = {}
    if op.has(_PEEPHOLE[-1]):
        options["peephole"] = [weights(place, 0) for place in _PEEPHOLE[first:]]
    if op.has(_NORM[-1]):
        options["norm_weights"] = [weights(place, 0) for place in _NORM[first:]]
        options["gate_scales"] = [
            params_of(t._replace(zero_point=t.zero_point[:0])).scale for t in intermediates[first:4]
        ]
    if op.has(_PROJECTION):
        options |= {"projection": weights(_PROJECTION, 1, 0), "hidden": hidden}
        options["projection_clip"] = op.option("projClip") or None
        if options["projection_clip"] and output.zero_point != 0:
            raise ValueError("its projClip needs an output with the zero point 0")
        if op.has(_PROJECTION_BIAS):
            options["projection_bias"] = values_of(op.tensor(_PROJECTION_BIAS), "int32")
    cell = ops.QLSTM(
        [weights(place, 1, 0) for place in _INPUT[first:]],
        [weights(place, 1, 0) for place in _RECURRENT[first:]],
        [values_of(op.tensor(place), "int32") for place in _BIAS[first:]],
        input=params_of(op.tensor(0)),
        output=output,
        cell_scale=float(params_of(op.tensor(_CELL_STATE), "int16").scale),
        cell_clip=op.option("cellClip") or None,
        **options,
    )
    if cell.peephole is not None and cell.recurrent_weights.shape[0] != cell.bias.shape[1]:
        raise ValueError(
            "with a peephole it must have as many outputs as units, or LiteRT strides through the "
            f"cell state wrongly, got {cell}"
        )
    arrays = {"cell": cell._replace(hidden=hidden)}
    op.add_layer("lstm", [x], arrays, time_major=op.option("timeMajor"))


def write_lstm(file: Builder, layer: Layer, x: Layer, *, time_major: bool) -> None:
    cell: ops.QLSTM = layer.arrays["cell"]
    gates, units = cell.bias.shape
    operands = [file.index(x)] + [-1] * _NORM[-1]

    def place(places: Any, rows: Any, scales: Any, qtype: Any) -> None:
        for at, row, scale in zip(places[len(places) - len(rows) :], rows, scales, strict=True):
            operands[at] = file.constant(row, qtype and QParams(np.ravel(scale)[0], 0, qtype))

    def place_matrices(places: Any, packed: ops.PackedWeights, count: int) -> None:
        w = packed.unpack()
        rows, scales = (np.split(np.asarray(a).T, count) for a in (w.values, w.scale))
        place(places, rows, scales, QSYMM8)

    place_matrices(_INPUT, cell.input_weights, gates)
    place_matrices(_RECURRENT, cell.recurrent_weights, gates)
    place(_BIAS, np.asarray(cell.bias), [None] * gates, None)
    if (q := cell.peephole) is not None:
        rows, scales = (np.delete(np.asarray(a), gates - 2, 0) for a in (q.values, q.scale))
        place(_PEEPHOLE, rows, scales, QSYMM16)
    if (q := cell.norm_weights) is not None:
        place(_NORM, np.asarray(q.values), np.asarray(q.scale), QSYMM16)
    if cell.projection is not None:
        place_matrices([_PROJECTION], cell.projection, 1)
    if cell.projection_bias is not None:
        operands[_PROJECTION_BIAS] = file.constant(cell.projection_bias)
    batch = x.shape[time_major]
    for at, size, params in [
        (_OUTPUT_STATE, layer.shape[-1], cell.output),
        (_CELL_STATE, units, QParams(cell.cell_scale, 0, QSYMM16)),
    ]:
        operands[at] = file.tensor((batch, size), params.qtype.dtype, params, is_variable=True)
    scales = [2.0**-12] * (4 - gates) + np.asarray(cell.gate_scales).tolist()
    inner = [*(QParams(scale, 0, QSYMM16) for scale in scales), cell.hidden]
    file.operator(
        *OPERATORS["lstm"],
        inputs=operands,
        output=file.index(layer),
        intermediates=[file.tensor((0,), params.qtype.dtype, params) for params in inner],
        fusedActivationFunction=_TANH,
        cellClip=cell.cell_clip or 0,
        projClip=cell.projection_clip or 0,
        timeMajor=time_major,
    )
