"""The steps that only move elements, as the boxes of native/operators/move.h."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxquant._tracing.program import Step, Var
from jaxquant._types.qparams import Shape


class Box(NamedTuple):
    source: Var
    start: int
    place: int  # in the result
    sizes: Shape
    strides: Shape  # in the source


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _whole(step: Step, strides: Shape, start: int = 0) -> list[Box]:
    return [Box(step.inputs[0], start, 0, step.output.shape, strides)]


def _broadcast(step: Step, own: Shape) -> list[Box]:
    axes = zip(step.params["broadcast_dimensions"], step.inputs[0].shape, own, strict=True)
    strides = {axis: stride for axis, size, stride in axes if size > 1}
    return _whole(step, tuple(strides.get(axis, 0) for axis in range(len(step.output.shape))))


def _slice(step: Step, own: Shape) -> list[Box]:
    strides = np.multiply(own, step.params["strides"] or 1)
    return _whole(step, tuple(strides), int(np.dot(own, step.params["start_indices"])))


def _reverse(step: Step, own: Shape) -> list[Box]:
    axes, shape = step.params["dimensions"], step.output.shape
    strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(own))
    return _whole(step, strides, sum((shape[axis] - 1) * own[axis] for axis in axes))


def _concatenate(step: Step, own: Shape) -> list[Box]:
    axis, boxes, place = step.params["dimension"], [], 0
    for x in step.inputs:
        boxes.append(Box(x, 0, place, x.shape, _strides(x.shape)))
        place += x.shape[axis] * own[axis]
    return boxes


def _pad(step: Step, own: Shape) -> list[Box] | None:
    (x, code), shape, widths = step.inputs, step.output.shape, step.params["padding_config"]
    if any(min(before, after) < 0 or between for before, after, between in widths):
        return None
    place = int(np.dot([before for before, _, _ in widths], _strides(shape)))
    return [Box(code, 0, 0, shape, (0,) * len(shape)), Box(x, 0, place, x.shape, own)]


def _in_order(step: Step, own: Shape) -> list[Box] | None:
    x, y = step.inputs[0], step.output
    is_same = (x.size, x.dtype) == (y.size, y.dtype)
    is_transposed = step.name == "reshape" and step.params["dimensions"] is not None
    return _whole(step, _strides(y.shape)) if is_same and not is_transposed else None


_RULES: dict[str, Callable[[Step, Shape], list[Box] | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "rev": _reverse,
    "slice": _slice,
    "transpose": lambda step, own: _whole(step, tuple(own[i] for i in step.params["permutation"])),
    **dict.fromkeys(
        ("convert_element_type", "copy", "reduce_sum", "reshape", "squeeze"), _in_order
    ),
}


def boxes_of(step: Step) -> list[Box] | None:
    """None for a step that does more than move."""
    rule = _RULES.get(step.name)
    return rule(step, _strides(step.inputs[0].shape)) if rule else None


def is_reshape(boxes: list[Box]) -> bool:
    (source, _, _, sizes, strides), *others = boxes
    dense = zip(sizes, strides, _strides(sizes), strict=True)
    is_in_order = all(size == 1 or stride == own for size, stride, own in dense)
    return not others and math.prod(sizes) == source.size and is_in_order


def along_channels(step: Step, boxes: list[Box]) -> bool:
    """Whether it joins or slices tensors on their last axis alone."""
    shape = step.output.shape
    return step.name in ("concatenate", "slice") and all(
        box.source.varies and box.source.shape[:-1] == shape[:-1] and box.strides[-1] == 1
        for box in boxes
    )
