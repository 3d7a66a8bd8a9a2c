"""Plain layers, on floats, ids and masks. Other operators replace those that a target lacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._schema import OPERATORS, PLAIN_OPERATORS


def _select_by_arithmetic(file: Builder, layer: Layer, which: Layer, *cases: Layer) -> None:
    """Writes `where(which, a, b)` as `which * a + (not which) * b`."""
    names = ("logical_and", "logical_or") if layer.dtype == "bool" else ("multiply", "add")
    times, plus = (PLAIN_OPERATORS[name] for name in names)
    opposite = file.operator(
        "LOGICAL_NOT", inputs=[file.index(which)], output=file.tensor_like(which)
    )
    terms = []
    for factor, x in zip((file.index(which), opposite), cases, strict=True):
        if layer.dtype != "bool":
            factor = file.operator(
                "CAST", inputs=[factor], output=file.tensor_like(which, dtype=layer.dtype)
            )
        term = file.tensor_like(layer, shape=np.broadcast_shapes(which.shape, x.shape))
        terms.append(file.operator(*times, inputs=[factor, file.index(x)], output=term))
    file.write(layer, *terms, operator=plus)


def _at_shape_of(file: Builder, x: Layer, layer: Layer, inputs: Sequence[Layer]) -> int:
    if x.shape == layer.shape and x.kind != "constant":
        return file.index(x)
    sizes = file.shape_at_batch_of(next(y for y in inputs if y.kind != "constant"), layer.shape)
    return file.operator(
        *OPERATORS["broadcast"], inputs=[file.index(x), sizes], output=file.tensor_like(layer)
    )


def write_plain(
    file: Builder,
    layer: Layer,
    *inputs: Any,
    operation: str,
    axis: Any = None,
    dtype: Any = None,
    count: int = 0,
) -> None:
    if operation == "take":
        last = len(layer.shape) - 1
        return file.write(layer, *inputs, operator=OPERATORS["gather"], axis=last, batchDims=last)
    if operation == "top_k":
        operands = [file.index(*inputs), file.constant(np.int32(count))]
        outputs = [file.tensor_like(layer, dtype=inputs[0].dtype), file.index(layer)]
        file.operator("TOPK_V2", inputs=operands, output=outputs)
        return
    if operation == "arctan2":  # Its operator does not broadcast.
        inputs = tuple(_at_shape_of(file, x, layer, inputs) for x in inputs)
    is_missing = file.target.lacks_operator(PLAIN_OPERATORS[operation][0], layer.dtype)
    if is_missing and operation == "where":
        return _select_by_arithmetic(file, layer, *inputs)
    if is_missing and operation == "any":
        nots = file.operator(
            "LOGICAL_NOT", inputs=[file.index(*inputs)], output=file.tensor_like(*inputs)
        )
        none = file.operator(
            *PLAIN_OPERATORS["all"],
            inputs=[nots, file.constant(axis)],
            output=file.tensor_like(layer),
        )
        return file.write(layer, none, operator=["LOGICAL_NOT"])
    axes: list[int] = []
    if axis is not None:
        axes = [file.constant(np.int32(axis[0]) if operation == "cumsum" else axis)]
    if is_missing and axes and layer.dtype == "int32":
        # Floats count the places of a mask exactly.
        reals = file.operator(
            "CAST", inputs=[file.index(*inputs)], output=file.tensor_like(*inputs, dtype=np.float32)
        )
        output = file.tensor_like(layer, dtype=np.float32)
        file.operator(*PLAIN_OPERATORS[operation], inputs=[reals, *axes], output=output)
        return file.write(layer, output, operator=["CAST"])
    file.write(layer, *inputs, *axes, operator=PLAIN_OPERATORS[operation])
