"""Layers that move or repeat elements."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant.onnx._builder import TO_CHANNELS_FIRST, Builder, as_stored, grid_of
from jaxquant.ops._movement.resize import Sampling

_FAR = np.iinfo(np.int64).max


def _moving(
    move: Callable[..., str], file: Builder, layer: Layer, x: Layer, *others: Layer, **options: Any
) -> None:
    """Writes `move(file, tensor, x, ...)`. Codes stay as they are, whatever their parameters."""
    file.hold(
        layer, file.moved(file.held(x), grid_of(x), lambda y: move(file, y, x, *others, **options))
    )


def _slice(file: Builder, y: str, x: Layer, *, bounds: Any, shape: Any) -> str:
    starts = [(0 if step > 0 else -1) if start is None else start for start, _, step in bounds]
    ends = [(_FAR if step > 0 else -_FAR) if end is None else end for _, end, step in bounds]
    return file.node(
        "Slice", y, starts, ends, list(range(len(bounds))), [step for *_, step in bounds]
    )


def _slice_and_reshape(file: Builder, layer: Layer, x: Layer, **options: Any) -> None:
    _moving(_slice, file, layer, x, **options)
    sizes = tuple(
        len(range(n)[slice(*triple)]) for n, triple in zip(x.shape, options["bounds"], strict=True)
    )
    if sizes != layer.shape:
        file.hold(layer, file.reshaped(file.held(layer), grid_of(layer), options["shape"]))


def _clipped(file: Builder, indices: Layer, sizes: Any) -> str:
    lowest = file.node("Max", file.cast(file.read(indices), np.int64), 0)
    return file.node("Min", lowest, np.array(sizes, np.int64) - 1)


def _gather(file: Builder, y: str, x: Layer, indices: Layer, *, axis: int) -> str:
    return file.node("Gather", y, _clipped(file, indices, x.shape[axis]), axis=axis)


def _gather_nd(file: Builder, y: str, x: Layer, indices: Layer) -> str:
    return file.node("GatherND", y, _clipped(file, indices, x.shape[: indices.shape[-1]]))


def _broadcast(file: Builder, y: str, x: Layer, *, shape: Any) -> str:
    return file.node("Expand", y, np.array([1 if size == -1 else size for size in shape], np.int64))


def _pad(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    widths: Any,
    code: Any = None,
    value: Any = 0,
    mode: str = "constant",
) -> None:
    order, grid = file.has_channels_first([x]), grid_of(x)
    axes = TO_CHANNELS_FIRST if order else range(len(widths))
    if grid is not None and code is not None:
        value = (int(as_stored(code, x.dtype)) - int(grid.zero_point)) * grid.scale

    def pad(y: str) -> str:
        if mode == "constant":
            ends = np.array([widths[axis] for axis in axes], np.int64).T.ravel()
            return file.node(
                "Pad", y, ends, np.array(value, x.dtype if grid is None else np.float32)
            )
        for place, axis in enumerate(axes):
            if any(widths[axis]):
                indices = np.pad(np.arange(x.shape[axis]), widths[axis], mode)  # type: ignore[call-overload]
                y = file.node("Gather", y, indices, axis=place)
        return y

    file.hold(layer, file.moved(file.held(x, order), grid, pad), order)


def _resize(
    file: Builder, layer: Layer, x: Layer, *, size: Any, method: str, **flags: bool
) -> None:
    order, grid = file.has_channels_first([x]), grid_of(x)
    tensor, axes = file.held(x, order), [2, 3] if order else [1, 2]
    samplings = [Sampling(*pair, **flags) for pair in zip(x.shape[1:3], size, strict=True)]
    is_repeat = all(
        np.array_equal(each.nearest(), np.arange(each.size).repeat(each.pixels // each.size))
        for each in samplings
    )
    if method == "nearest" and not is_repeat:  # Runtimes break the ties of such places differently.
        for axis, sampling in zip(axes, samplings, strict=True):
            tensor = file.node("Gather", tensor, sampling.nearest(), axis=axis)
        return file.hold(layer, tensor, order)
    attributes: dict[str, Any] = {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    if method != "nearest":
        places = (
            "align_corners"
            if flags["align_corners"]
            else "half_pixel"
            if flags["half_pixel_centers"]
            else "asymmetric"
        )
        attributes = {"mode": "linear", "coordinate_transformation_mode": places}

    def resize(y: str) -> str:
        sizes = [x.shape[3], *size] if order else [*size, x.shape[3]]
        return file.node(
            "Resize",
            y,
            "",
            "",
            file.node("Concat", file.node("Shape", tensor, end=1), sizes, axis=0),
            **attributes,
        )

    file.hold(layer, file.moved(tensor, grid, resize), order)


def _concatenate(file: Builder, layer: Layer, *inputs: Layer, axis: int) -> None:
    order, widest = (
        file.has_channels_first(inputs),
        max(inputs, key=lambda x: (x.kind != "constant", x.shape[0])),
    )

    def reals(x: Layer) -> str:
        held = file.held(x, order)
        if axis and x.kind == "constant" and x.shape[0] == 1:
            held = file.at_batch_of(held, (1,) * len(x.shape), file.held(widest, order))
        return file.dequantized(held, grid_of(x))

    joined = file.node(
        "Concat", *map(reals, inputs), axis=TO_CHANNELS_FIRST.index(axis) if order else axis
    )
    file.give(layer, joined, channels_first=order)


_MOVES: dict[str, Callable[..., str]] = {
    "reshape": lambda file, y, x, shape: file.reshape(y, shape),
    "transpose": lambda file, y, x, axes: file.node("Transpose", y, perm=axes),
    "gather": _gather,
    "gather_nd": _gather_nd,
    "broadcast": _broadcast,
}
WRITERS: dict[str, Callable[..., None]] = {
    **{kind: functools.partial(_moving, move) for kind, move in _MOVES.items()},
    **dict.fromkeys(("slice", "split"), _slice_and_reshape),
    "pad": _pad,
    "resize": _resize,
    "concatenate": _concatenate,
}
