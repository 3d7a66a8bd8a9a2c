"""Rewrites the operators of a finished graph whose rank is too high for CMSIS-NN."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxquant._types.qparams import Shape
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._flatbuffer import Operator

_MAX_RANK = 4


def _like(file: Builder, index: int, shape: Sequence[int]) -> int:
    tensor = file.tensors[index]
    file.tensors.append(
        dataclasses.replace(
            tensor, name=f"{tensor.name}/merged_{len(file.tensors)}", shape=tuple(shape)
        )
    )
    return len(file.tensors) - 1


def _reshape(file: Builder, index: int, output: int) -> int:
    if not file.tensors[output].data:
        file.operator(
            "RESHAPE", inputs=[index, file.constant(file.tensors[output].shape)], output=output
        )
    return output


def _run_reshaped(
    file: Builder,
    operator: Operator,
    inputs: Sequence[tuple[int, Shape]],
    shape: Shape,
    *others: int,
) -> int:
    """Runs the operator on tensors in other shapes, and returns a new tensor with its result."""
    operands = [_reshape(file, index, _like(file, index, own)) for index, own in inputs]
    output = _like(file, operator.outputs[0], shape)
    file.operators.append(operator._replace(inputs=[*operands, *others], outputs=[output]))
    return output


def _integers(file: Builder, index: int) -> list[int]:
    return np.frombuffer(file.tensors[index].data or b"", np.int32).tolist()


def _transpose(file: Builder, operator: Operator) -> int:
    """Splits a transpose into several of rank 4, which each move some neighbouring axes."""
    x, sizes = operator.inputs[0], file.tensors[operator.inputs[0]].shape
    wanted = [axis for axis in _integers(file, operator.inputs[1]) if sizes[axis] > 1]
    axes = sorted(wanted)
    while axes != wanted:
        start = next(i for i, axis in enumerate(axes) if axis != wanted[i])
        first = end = axes.index(wanted[start])
        while end < len(axes) and axes[end] == wanted[start + end - first]:
            end += 1
        parts = axes[:start], axes[start:first], axes[first:end], axes[end:]
        a, b, c, d = (math.prod(sizes[axis] for axis in part) for part in parts)
        x = _run_reshaped(
            file, operator, [(x, (a, b, c, d))], (a, c, b, d), file.constant([0, 2, 1, 3])
        )
        axes = [*parts[0], *parts[2], *parts[1], *parts[3]]
    return x


def _pad(file: Builder, operator: Operator) -> int:
    """Pads one axis after another."""
    x, widths, *value = operator.inputs
    sizes = list(file.tensors[x].shape)
    for axis, (before, after) in enumerate(np.reshape(_integers(file, widths), (-1, 2)).tolist()):
        if before or after:
            outer, size, inner = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
            sizes[axis] += before + after
            own = file.constant([(0, 0), (0, 0), (before, after), (0, 0)])
            x = _run_reshaped(
                file,
                operator,
                [(x, (1, outer, size, inner))],
                (1, outer, sizes[axis], inner),
                own,
                *value,
            )
    return x


def _broadcasting(file: Builder, operator: Operator) -> int:
    """Merges the neighbouring axes along which both operands broadcast alike."""
    result = file.tensors[operator.outputs[0]]
    count = len(result.shape) - (2 if operator.name == "BATCH_MATMUL" else 0)
    shapes = [file.tensors[index].shape for index in (*operator.inputs, *operator.outputs)]
    shapes = [(1,) * (len(result.shape) - len(shape)) + shape for shape in shapes]
    long = (axis for axis in range(count) if result.shape[axis] > 1)
    runs = [list(run) for _, run in itertools.groupby(long, lambda i: [s[i] > 1 for s in shapes])]
    *merged, shape = (
        (*(math.prod(s[i] for i in run) for run in runs or [[]]), *s[count:]) for s in shapes
    )
    if len(shape) > _MAX_RANK:
        raise ValueError(
            f"a .tflite file cannot hold layer {result.name!r}: CMSIS-NN's {operator.name} takes "
            f"{_MAX_RANK} axes, and those of {shapes[0]} and {shapes[1]} cannot be merged; "
            "broadcast one of them first"
        )
    return _run_reshaped(file, operator, list(zip(operator.inputs, merged, strict=True)), shape)


def _dense(file: Builder, operator: Operator) -> int:
    x, w, *bias = operator.inputs
    columns, depth = file.tensors[w].shape
    rows = math.prod(file.tensors[x].shape) // depth
    return _run_reshaped(file, operator, [(x, (rows, depth))], (rows, columns), w, *bias)


def _has_too_many_axes(file: Builder, operator: Operator) -> bool:
    rank = len(file.tensors[operator.outputs[0]].shape)
    if operator.name == "FULLY_CONNECTED":
        # With more than two axes it may run as a convolution, whose weights have no zero point.
        weights = file.tensors[operator.inputs[1]].quantization
        if weights and any(weights[1]):
            return rank > 2
    return rank > _MAX_RANK


_REWRITES = {
    "FULLY_CONNECTED": _dense,
    "TRANSPOSE": _transpose,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "BATCH_MATMUL"), _broadcasting),
}


def merge_axes(file: Builder) -> None:
    operators, file.operators = file.operators, []
    for operator in operators:
        if operator.name in _REWRITES and _has_too_many_axes(file, operator):
            _reshape(file, _REWRITES[operator.name](file, operator), operator.outputs[0])
            file.is_resizable = False
        else:
            file.operators.append(operator)
