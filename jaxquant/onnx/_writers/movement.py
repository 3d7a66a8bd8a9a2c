"""Layers that move or repeat elements."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._exporting.operands import batch_source, sliced_shape
from jaxquant._graph.layer import Layer
from jaxquant.onnx._builder import TO_CHANNELS_FIRST, Builder, as_stored, grid_of
from jaxquant.ops._movement.resize import Sampling

_FAR = np.iinfo(np.int64).max  # As the end of a Slice, this means the end of the axis.


def _rearrange(
    move: Callable[..., str], file: Builder, layer: Layer, x: Layer, *others: Layer, **options: Any
) -> None:
    """Writes `move(file, tensor, x, ...)`. Codes stay as they are, whatever their parameters."""
    tensor, grid = file.tensor_of(x), grid_of(x)
    result = file.rearranged(tensor, grid, lambda y: move(file, y, x, *others, **options))
    file.set_tensor(layer, result)


def _slice(file: Builder, y: str, x: Layer, *, bounds: Any, shape: Any) -> str:
    starts = [(0 if step > 0 else -1) if start is None else start for start, _, step in bounds]
    ends = [(_FAR if step > 0 else -_FAR) if end is None else end for _, end, step in bounds]
    return file.node(
        "Slice", y, starts, ends, list(range(len(bounds))), [step for *_, step in bounds]
    )


def _slice_and_reshape(file: Builder, layer: Layer, x: Layer, **options: Any) -> None:
    _rearrange(_slice, file, layer, x, **options)
    if sliced_shape(x.shape, options["bounds"]) != layer.shape:
        file.set_tensor(
            layer, file.reshaped(file.tensor_of(layer), grid_of(layer), options["shape"])
        )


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
    is_nchw, grid = file.has_channels_first([x]), grid_of(x)
    axes = TO_CHANNELS_FIRST if is_nchw else range(len(widths))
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

    file.set_tensor(layer, file.rearranged(file.tensor_of(x, is_nchw), grid, pad), is_nchw)


def _resize(
    file: Builder, layer: Layer, x: Layer, *, size: Any, method: str, **flags: bool
) -> None:
    is_nchw, grid = file.has_channels_first([x]), grid_of(x)
    tensor, axes = file.tensor_of(x, is_nchw), [2, 3] if is_nchw else [1, 2]
    samplings = [Sampling(*pair, **flags) for pair in zip(x.shape[1:3], size, strict=True)]
    is_repeat = all(
        np.array_equal(each.nearest(), np.arange(each.size).repeat(each.pixels // each.size))
        for each in samplings
    )
    if method == "nearest" and not is_repeat:  # Runtimes break the ties of such places differently.
        for axis, sampling in zip(axes, samplings, strict=True):
            tensor = file.node("Gather", tensor, sampling.nearest(), axis=axis)
        return file.set_tensor(layer, tensor, is_nchw)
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
        sizes = [x.shape[3], *size] if is_nchw else [*size, x.shape[3]]
        return file.node(
            "Resize",
            y,
            "",
            "",
            file.node("Concat", file.node("Shape", tensor, end=1), sizes, axis=0),
            **attributes,
        )

    file.set_tensor(layer, file.rearranged(tensor, grid, resize), is_nchw)


def _concatenate(file: Builder, layer: Layer, *inputs: Layer, axis: int) -> None:
    is_nchw = file.has_channels_first(inputs)
    batched = batch_source(inputs)

    def reals(x: Layer) -> str:
        tensor = file.tensor_of(x, is_nchw)
        if axis and x.kind == "constant" and x.shape[0] == 1:
            tensor = file.at_batch_of(tensor, (1,) * len(x.shape), file.tensor_of(batched, is_nchw))
        return file.dequantized(tensor, grid_of(x))

    joined = file.node(
        "Concat", *map(reals, inputs), axis=TO_CHANNELS_FIRST.index(axis) if is_nchw else axis
    )
    file.set_result(layer, joined, channels_first=is_nchw)


_REARRANGEMENTS: dict[str, Callable[..., str]] = {
    "reshape": lambda file, y, x, shape: file.reshape(y, shape),
    "transpose": lambda file, y, x, axes: file.node("Transpose", y, perm=axes),
    "gather": _gather,
    "gather_nd": _gather_nd,
    "broadcast": _broadcast,
}
WRITERS: dict[str, Callable[..., None]] = {
    **{kind: functools.partial(_rearrange, move) for kind, move in _REARRANGEMENTS.items()},
    **dict.fromkeys(("slice", "split"), _slice_and_reshape),
    "pad": _pad,
    "resize": _resize,
    "concatenate": _concatenate,
}
