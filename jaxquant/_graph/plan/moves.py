"""The steps that only move elements, as the boxes of native/operators/move.h."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxquant._tracing.primitives import CAST, RESHAPES, transposes_too
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.qparams import Shape


class Box(NamedTuple):
    source: Var
    start: int
    place: int  # in the result
    sizes: Shape
    strides: Shape  # in the source


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _whole(eqn: Equation, strides: Shape, start: int = 0) -> list[Box]:
    return [Box(eqn.inputs[0], start, 0, eqn.output.shape, strides)]


def _broadcast(eqn: Equation, own: Shape) -> list[Box]:
    axes = zip(eqn.params["broadcast_dimensions"], eqn.inputs[0].shape, own, strict=True)
    strides = {axis: stride for axis, size, stride in axes if size > 1}
    return _whole(eqn, tuple(strides.get(axis, 0) for axis in range(len(eqn.output.shape))))


def _slice(eqn: Equation, own: Shape) -> list[Box]:
    strides = np.multiply(own, eqn.params["strides"] or 1)
    return _whole(eqn, tuple(strides), int(np.dot(own, eqn.params["start_indices"])))


def _reverse(eqn: Equation, own: Shape) -> list[Box]:
    axes, shape = eqn.params["dimensions"], eqn.output.shape
    strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(own))
    return _whole(eqn, strides, sum((shape[axis] - 1) * own[axis] for axis in axes))


def _concatenate(eqn: Equation, own: Shape) -> list[Box]:
    axis, boxes, place = eqn.params["dimension"], [], 0
    for x in eqn.inputs:
        boxes.append(Box(x, 0, place, x.shape, _strides(x.shape)))
        place += x.shape[axis] * own[axis]
    return boxes


def _pad(eqn: Equation, own: Shape) -> list[Box] | None:
    (x, code), shape, widths = eqn.inputs, eqn.output.shape, eqn.params["padding_config"]
    if any(min(before, after) < 0 or between for before, after, between in widths):
        return None
    place = int(np.dot([before for before, _, _ in widths], _strides(shape)))
    return [Box(code, 0, 0, shape, (0,) * len(shape)), Box(x, 0, place, x.shape, own)]


def _in_order(eqn: Equation, own: Shape) -> list[Box] | None:
    x, y = eqn.inputs[0], eqn.output
    is_same = (x.size, x.dtype) == (y.size, y.dtype)
    return _whole(eqn, _strides(y.shape)) if is_same and not transposes_too(eqn) else None


_RULES: dict[str, Callable[[Equation, Shape], list[Box] | None]] = {
    **dict.fromkeys((*RESHAPES, CAST, "copy", "reduce_sum"), _in_order),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "rev": _reverse,
    "slice": _slice,
    "transpose": lambda eqn, own: _whole(eqn, tuple(own[i] for i in eqn.params["permutation"])),
}


def boxes_of(eqn: Equation) -> list[Box] | None:
    """None for a step that does more than move."""
    rule = _RULES.get(eqn.name)
    return rule(eqn, _strides(eqn.inputs[0].shape)) if rule else None


def is_reshape(boxes: list[Box]) -> bool:
    (source, _, _, sizes, strides), *others = boxes
    dense = zip(sizes, strides, _strides(sizes), strict=True)
    is_in_order = all(size == 1 or stride == own for size, stride, own in dense)
    return not others and math.prod(sizes) == source.size and is_in_order


def along_channels(eqn: Equation, boxes: list[Box]) -> bool:
    """Whether it joins or slices tensors on their last axis alone."""
    shape = eqn.output.shape
    return eqn.name in ("concatenate", "slice") and all(
        box.source.varies and box.source.shape[:-1] == shape[:-1] and box.strides[-1] == 1
        for box in boxes
    )
