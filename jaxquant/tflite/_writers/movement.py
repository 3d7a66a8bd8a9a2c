"""Layers that move or repeat elements."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxquant._exporting.operands import batch_source, sliced_shape
from jaxquant._graph.kinds.products import real_weights
from jaxquant._graph.layer import Layer
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._schema import MIRROR_MODES, OPERATORS, RESIZES


def write_pad(file: Builder, x: Layer, output: int, widths: Any, code: Any) -> int:
    inputs = [file.index(x), file.constant(widths)]
    if code is not None:
        inputs.append(file.constant(np.array(code, x.dtype), x.params if x.holds_codes else None))
    return file.operator("PAD" if code is None else "PADV2", inputs=inputs, output=output)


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
    if mode in MIRROR_MODES:
        operator = "MIRROR_PAD", "MirrorPad"
        file.write(
            layer, x, file.constant(widths), operator=operator, mode=MIRROR_MODES.index(mode)
        )
    elif mode == "edge":
        index, padded = file.index(x), [axis for axis, pair in enumerate(widths) if any(pair)]
        for axis in padded:
            places = file.constant(
                np.pad(np.arange(x.shape[axis], dtype=np.int32), widths[axis], "edge")
            )
            shape = layer.shape[: axis + 1] + x.shape[axis + 1 :]
            output = (
                file.index(layer) if axis == padded[-1] else file.tensor_like(layer, shape=shape)
            )
            index = file.operator(
                *OPERATORS["gather"], inputs=[index, places], output=output, axis=axis
            )
    else:
        if value:
            code = quantize(np.float32(value), x.arrays["to"]).values if x.holds_codes else value
        write_pad(file, x, file.index(layer), widths, code)


def _resize(file: Builder, layer: Layer, x: Layer, *, size: Any, method: str, **flags: Any) -> None:
    options = {
        "alignCorners": flags["align_corners"],
        "halfPixelCenters": flags["half_pixel_centers"],
    }
    file.write(layer, x, file.constant(size), operator=RESIZES[method], **options)


def at_batch_of(file: Builder, constant: Layer, other: Layer) -> int:
    """Returns a tensor that repeats a constant of one example for each example of `other`."""
    shape = (other.shape[0], *constant.shape[1:])
    sizes = file.shape_at_batch_of(other, shape)
    if file.tensors[sizes].data and shape == constant.shape:
        return file.index(constant)
    output = file.tensor_like(other, shape=shape, dtype=constant.dtype, params=constant.params)
    return file.operator(
        *OPERATORS["broadcast"], inputs=[file.index(constant), sizes], output=output
    )


def _concatenate(file: Builder, layer: Layer, *inputs: Layer, axis: int) -> None:
    def operand(x: Layer) -> int:
        """Returns an input's tensor as the operator needs it, which requantizes only uint8."""
        is_shared = axis != 0 and x.kind == "constant" and x.shape[0] == 1
        if layer.holds_codes and not x.dtype == layer.dtype == "uint8":
            x = file.requantized(x, layer.arrays["to"])
        return at_batch_of(file, x, batched) if is_shared else file.index(x)

    batched = batch_source(inputs)
    indices, most = list(map(operand, inputs)), file.target.max_joined
    while most and len(indices) > most:
        size = sum(file.tensors[index].shape[axis] for index in indices[:most])
        part = file.tensor_like(layer, shape=(*layer.shape[:axis], size, *layer.shape[axis + 1 :]))
        indices[:most] = [
            file.operator(*OPERATORS[layer.kind], inputs=indices[:most], output=part, axis=axis)
        ]
    file.write(layer, *indices, axis=axis)


def _reshape(file: Builder, layer: Layer, x: Layer | int, *, shape: Any) -> None:
    file.write(layer, x, file.constant(shape), operator=["RESHAPE"])


def write_slice(file: Builder, x: int, output: int, bounds: Sequence[Any]) -> int:
    begins, ends, strides = zip(*bounds, strict=True)
    return file.operator(
        "STRIDED_SLICE",
        "StridedSlice",
        inputs=[x, *(file.constant([n or 0 for n in v]) for v in (begins, ends, strides))],
        output=output,
        beginMask=sum(1 << axis for axis, begin in enumerate(begins) if begin is None),
        endMask=sum(1 << axis for axis, end in enumerate(ends) if end is None),
    )


def _slice(file: Builder, layer: Layer, x: Layer, *, bounds: Any, shape: Any) -> None:
    sizes = sliced_shape(x.shape, bounds)
    output = file.index(layer) if sizes == layer.shape else file.tensor_like(layer, shape=sizes)
    write_slice(file, file.index(x), output, bounds)
    if sizes != layer.shape:
        _reshape(file, layer, output, shape=shape)


def write_split(file: Builder, layer: Layer, layers: Mapping[str, Layer]) -> bool:
    """Writes one SPLIT if `layer` is one of the equal parts that make up their input.

    It returns whether that is so. The operator is written only for the first part.
    """
    x = layers[layer.inputs[0]]
    parts = [
        y
        for y in layers.values()
        if (y.kind, y.inputs, y.shape) == ("split", layer.inputs, layer.shape)
    ]
    axes = [
        axis
        for axis, sizes in enumerate(zip(x.shape, layer.shape, strict=False))
        if len({*sizes}) > 1
    ]
    if len(axes) != 1 or len(x.shape) != len(layer.shape) or x.dtype not in ("int8", "int16"):
        return False
    (axis,), size = axes, layer.shape[axes[0]]
    wanted = [(start, start + size, 1) for start in range(0, x.shape[axis], size)]
    if axis == 0 or [dict(y.options)["bounds"][axis] for y in parts] != wanted:
        return False
    if layer is parts[0]:
        inputs = [file.constant(np.int32(axis)), file.index(x)]
        outputs = list(map(file.index, parts))
        file.operator("SPLIT", "Split", inputs=inputs, output=outputs, numSplits=len(parts))
    return True


def _broadcast(file: Builder, layer: Layer, x: Layer, *, shape: Any) -> None:
    file.write(layer, x, file.shape_at_batch_of(x, layer.shape))


def _embedding(file: Builder, layer: Layer, ids: Layer) -> None:
    index, table = file.index(ids), layer.arrays["table"]
    for name, bound in ("MAXIMUM", 0), ("MINIMUM", table.shape[0] - 1):  # GATHER fails beyond them.
        dtype = file.tensors[index].dtype
        inputs = [index, file.constant(np.array([bound], dtype))]
        index = file.operator(name, inputs=inputs, output=file.tensor_like(ids, dtype=dtype))
    if not (
        isinstance(table, QArray) and file.target.has_dynamic_range and not np.any(table.zero_point)
    ):
        rows = file.constant(np.asarray(real_weights(table)), layer.params)
        return file.write(layer, rows, index, operator=OPERATORS["gather"])
    count = math.prod(ids.shape)
    flat = file.operator(
        "RESHAPE", inputs=[index, file.constant([-1])], output=file.tensor_like(ids, shape=(count,))
    )
    inputs = [flat, file.weights(table, tuple(range(table.ndim)), "EMBEDDING_LOOKUP", layer.dtype)]
    found = file.tensor_like(layer, shape=(count, *table.shape[1:]))
    file.operator("EMBEDDING_LOOKUP", inputs=inputs, output=found)
    _reshape(file, layer, found, shape=(-1, *layer.shape[1:]))


WRITERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("slice", "split"), _slice),
    "transpose": lambda file, layer, x, axes: file.write(layer, x, file.constant(axes)),
    **dict.fromkeys(("gather", "gather_nd"), Builder.write),
    "resize": _resize,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "embedding": _embedding,
}
