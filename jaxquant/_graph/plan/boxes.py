"""Describes equations that only copy elements as the strided boxes of native/operators/move.h."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxquant._tracing.primitives import CAST, RESHAPES, transposes_too
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.qparams import Shape


class Box(NamedTuple):
    source: Var
    start: int  # the offset of its first element in the source
    offset: int  # the offset of its first element in the result
    sizes: Shape
    strides: Shape  # in the source


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _one_box(eqn: Equation, strides: Shape, start: int = 0) -> list[Box]:
    return [Box(eqn.inputs[0], start, 0, eqn.output.shape, strides)]


def _broadcast(eqn: Equation, x_strides: Shape) -> list[Box]:
    axes = zip(eqn.params["broadcast_dimensions"], eqn.inputs[0].shape, x_strides, strict=True)
    strides = {axis: stride for axis, size, stride in axes if size > 1}
    return _one_box(eqn, tuple(strides.get(axis, 0) for axis in range(len(eqn.output.shape))))


def _slice(eqn: Equation, x_strides: Shape) -> list[Box]:
    strides = np.multiply(x_strides, eqn.params["strides"] or 1)
    return _one_box(eqn, tuple(strides), int(np.dot(x_strides, eqn.params["start_indices"])))


def _reverse(eqn: Equation, x_strides: Shape) -> list[Box]:
    axes, shape = eqn.params["dimensions"], eqn.output.shape
    strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(x_strides))
    return _one_box(eqn, strides, sum((shape[axis] - 1) * x_strides[axis] for axis in axes))


def _concatenate(eqn: Equation, x_strides: Shape) -> list[Box]:
    axis, boxes, offset = eqn.params["dimension"], [], 0
    for x in eqn.inputs:
        boxes.append(Box(x, 0, offset, x.shape, _strides(x.shape)))
        offset += x.shape[axis] * x_strides[axis]
    return boxes


def _pad(eqn: Equation, x_strides: Shape) -> list[Box] | None:
    (x, code), shape, widths = eqn.inputs, eqn.output.shape, eqn.params["padding_config"]
    if any(min(before, after) < 0 or between for before, after, between in widths):
        return None
    offset = int(np.dot([before for before, _, _ in widths], _strides(shape)))
    return [Box(code, 0, 0, shape, (0,) * len(shape)), Box(x, 0, offset, x.shape, x_strides)]


def _in_order(eqn: Equation, x_strides: Shape) -> list[Box] | None:
    x, y = eqn.inputs[0], eqn.output
    is_same = (x.size, x.dtype) == (y.size, y.dtype)
    return _one_box(eqn, _strides(y.shape)) if is_same and not transposes_too(eqn) else None


_RULES: dict[str, Callable[[Equation, Shape], list[Box] | None]] = {
    **dict.fromkeys((*RESHAPES, CAST, "copy", "reduce_sum"), _in_order),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "rev": _reverse,
    "slice": _slice,
    "transpose": lambda eqn, own: _one_box(eqn, tuple(own[i] for i in eqn.params["permutation"])),
}


def boxes_of(eqn: Equation) -> list[Box] | None:
    """Returns the boxes that an equation copies, or None if it does more than copy elements."""
    rule = _RULES.get(eqn.name)
    return rule(eqn, _strides(eqn.inputs[0].shape)) if rule else None


def is_reshape(boxes: list[Box]) -> bool:
    """Returns whether the boxes copy one whole tensor, with its elements in the same order."""
    (source, _, _, sizes, strides), *others = boxes
    dense = zip(sizes, strides, _strides(sizes), strict=True)
    is_in_order = all(size == 1 or stride == packed for size, stride, packed in dense)
    return not others and math.prod(sizes) == source.size and is_in_order


def along_channels(eqn: Equation, boxes: list[Box]) -> bool:
    """Returns whether the equation concatenates or slices tensors on their last axis alone."""
    shape = eqn.output.shape
    return eqn.name in ("concatenate", "slice") and all(
        box.source.varies and box.source.shape[:-1] == shape[:-1] and box.strides[-1] == 1
        for box in boxes
    )
