"""A function for each supported operator, which turns it into a layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._model.layer import Layer
from jaxquant._types.arguments import as_axis, cast
from jaxquant._types.qarray import QArray
from jaxquant.ops._window import as_windows
from jaxquant.tflite._lstm import read_lstm
from jaxquant.tflite._schema import CLIP_BOUNDS, OPERATORS, RESIZES
from jaxquant.tflite._step import Step, check_shape
from jaxquant.tflite._tensors import params_of, require_type, values_of, weights_of


def _weights_and_bias(step: Step, w: QArray, groups: int = 1) -> dict[str, Any]:
    bias = cast(values_of(step.tensor(2), "int32").ravel(), np.int32) if step.has(2) else None
    return {"w": ops.pack(w, groups), "bias": bias}


def _images(step: Step) -> Layer:
    if len((x := step.codes(0)).shape) != 4:
        raise ValueError(f"its input must be NHWC, got shape {x.shape}")
    return x


def _conv(order: tuple[int, ...], step: Step) -> None:
    x, w = _images(step), weights_of(step.tensor(1), order, step.output.type)
    if w.qtype.signed and not w.qtype.symmetric:
        raise ValueError(f"its int8 weights must have the zero point 0, got {w.params}")
    options: dict[str, Any] = step.sliding | {
        "dilation": (step.option("dilationHFactor"), step.option("dilationWFactor")),
        "groups": max(x.shape[-1] // w.shape[-2], 1),
    }
    if x.kind == "pad" and (pad := dict(x.options)).keys() == {"widths"}:
        # The convolution pads as it reads, so the padded tensor is made only when asked for.
        source, (batch, *spatial, channels) = step.graph.layers[x.inputs[0]], pad["widths"]
        if batch == channels == (0, 0) and _mean_the_same(source, x):
            sliding = (options[name] for name in ("strides", "padding", "dilation"))
            own = np.reshape(as_windows(x.shape[1:3], w.shape[:2], *sliding).padding, (2, 2))
            x, options["padding"] = source, tuple(map(tuple, (own + spatial).tolist()))
    step.gives("conv", [x], _weights_and_bias(step, w, options["groups"]), **options)


def _mean_the_same(a: Any, b: Any) -> bool:
    return all(
        np.array_equal(getattr(a.params, name), getattr(b.params, name))
        for name in ("scale", "zero_point")
    )


def _dense(step: Step) -> None:
    step.choice("weightsFormat", ["default"], 0)
    w = weights_of(step.tensor(1), (1, 0), step.output.type)
    options = {"flattens": not step.option("keepNumDims", False), "activation": step.activation}
    step.gives("dense", [step.codes(0)], _weights_and_bias(step, w), **options)


def _matmul(step: Step) -> None:
    operands = [step.codes(0), step.codes(1)]
    for place, option in enumerate(("adjX", "adjY")):
        if step.option(option, False):
            x, rank = operands[place], len(operands[place].shape)
            axes = (*range(rank - 2), rank - 1, rank - 2)
            name = f"{x.name}/transposed"
            operands[place] = step.graph.add(name, "transpose", [x], {"to": x.params}, axes=axes)
    step.gives("matmul", operands)


def _arithmetic(kind: str, step: Step) -> None:
    step.gives(kind, [step.codes(0), step.codes(1)], activation=step.activation)


def _unary(kind: str, step: Step, **fields: str) -> None:
    options = {name: step.option(field, False) for name, field in fields.items()}
    step.gives(kind, [step.codes(0)], **options)


def _clip(bounds: tuple[float, float], step: Step) -> None:
    step.gives("clip", [step.codes(0)], min=bounds[0], max=bounds[1])


def _pool(kind: str, step: Step) -> None:
    window = step.option("filterHeight"), step.option("filterWidth")
    step.gives(kind, [_images(step)], window=window, **step.sliding)


def _reduce(kind: str, step: Step) -> None:
    x = step.codes(0)
    axes = {as_axis("axis", axis, len(x.shape)) for axis in step.integers(1).ravel()}
    step.gives(kind, [x], axis=tuple(sorted(axes)), keepdims=step.option("keepDims", False))


def _resize(method: str, step: Step) -> None:
    x, size = _images(step), tuple(step.integers(1).ravel().tolist())
    check_shape(step.output.name, (x.shape[0], *size, x.shape[3]))
    step.gives(
        "resize",
        [x],
        size=size,
        method=method,
        align_corners=step.option("alignCorners", False),
        half_pixel_centers=step.option("halfPixelCenters", False),
    )


def _concatenate(step: Step) -> None:
    places, axis = range(len(step.operator.inputs)), step.option("axis", 0)
    step.choice("fusedActivationFunction", [None], 0)
    if step.output.type == "int32":
        return step.gives_integers(np.concatenate(list(map(step.integers, places)), axis))
    rank = len(step.codes(0).shape)
    step.gives("concatenate", list(map(step.codes, places)), axis=as_axis("axis", axis, rank))


def _pad(step: Step) -> None:
    x, options = step.codes(0), {}
    if step.has(2):
        options["code"] = values_of(step.tensor(2), x.dtype).item()
    elif (code := int(params_of(step.output).zero_point)) != int(
        params_of(step.tensor(0)).zero_point
    ):
        options["code"] = code
    widths = step.integers(1).reshape(len(x.shape), 2).tolist()
    step.gives("pad", [x], widths=tuple(map(tuple, widths)), **options)


def _any_batch(shape: Sequence[int]) -> tuple[int, ...]:
    return (-1, *shape[1:]) if shape else ()


def _gives_shape(step: Step, shape: Sequence[int]) -> None:
    x = step.codes(0)
    known = -math.prod(shape)
    sizes = [math.prod(x.shape) // known if n == -1 and known > 0 else n for n in shape]
    if math.prod(sizes) != math.prod(x.shape) or min(sizes, default=1) < 1:
        raise ValueError(f"its shape must hold the elements of {x.shape}, got {tuple(shape)}")
    step.gives("reshape", [x], shape=_any_batch(sizes))


def _reshape(step: Step) -> None:
    if step.has(1) and len(step.tensor(1).shape) == 1:
        return _gives_shape(step, step.integers(1).ravel().tolist())
    shape = step.operator.options.get("newShape")
    _gives_shape(step, step.output.shape if shape is None else shape[:9].tolist())


def _squeeze(step: Step) -> None:
    shape, listed = step.codes(0).shape, step.operator.options.get("squeezeDims")
    axes = {as_axis("axis", axis, len(shape)) for axis in ([] if listed is None else listed[:9])}
    kept = [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)]
    _gives_shape(step, kept)


def _expand_dims(step: Step) -> None:
    shape = step.codes(0).shape
    axis = as_axis("axis", step.integers(1).item(), len(shape) + 1)
    _gives_shape(step, (*shape[:axis], 1, *shape[axis:]))


def _gives_slice(step: Step, index: Sequence[Any]) -> None:
    if step.output.type == "int32":
        return step.gives_integers(step.integers(0)[tuple(index)])
    x = step.codes(0)
    shape = np.broadcast_to(False, x.shape)[tuple(index)].shape
    check_shape(step.output.name, shape)
    entries = [entry for entry in index if entry is not None]
    place = entries.index(...) if ... in entries else len(entries)
    named = entries[:place], entries[place + 1 :]
    whole = [slice(None)] * (len(x.shape) - sum(map(len, named)))
    bounds = []
    for entry, size in zip([*named[0], *whole, *named[1]], x.shape, strict=True):
        kept = range(size)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]
        stop = None if kept.stop < 0 else kept.stop
        bounds.append((None, None, 1) if kept == range(size) else (kept.start, stop, kept.step))
    step.gives("slice", [x], bounds=tuple(bounds), shape=_any_batch(shape))


def _strided_slice(step: Step) -> None:
    def entry(place: int, begin: int, end: int, stride: int) -> Any:
        def is_set(mask: str) -> bool:
            return bool(step.option(f"{mask}Mask", 0) >> place & 1)

        if is_set("ellipsis") or is_set("newAxis"):
            return ... if is_set("ellipsis") else None
        if is_set("shrinkAxis"):
            return 0 if is_set("begin") else begin
        return slice(None if is_set("begin") else begin, None if is_set("end") else end, stride)

    step.choice("offset", [False], 0)
    triples = zip(*(step.integers(place).ravel().tolist() for place in (1, 2, 3)), strict=True)
    _gives_slice(step, [entry(place, *triple) for place, triple in enumerate(triples)])


def _slice(step: Step) -> None:
    pairs = zip(*(step.integers(place).ravel().tolist() for place in (1, 2)), strict=True)
    _gives_slice(step, [slice(begin, None if n == -1 else begin + n) for begin, n in pairs])


def _transpose(step: Step) -> None:
    x = step.codes(0)
    axes = tuple(as_axis("axis", axis, len(x.shape)) for axis in step.integers(1).ravel())
    step.gives("transpose", [x], axes=axes)


def _pack(step: Step) -> None:
    parts = list(map(step.integers, range(len(step.operator.inputs))))
    step.gives_integers(np.stack(parts, step.option("axis", 0)))


def _quantize(step: Step) -> None:
    step.gives("quantize" if step.tensor(0).type == "float32" else "requantize", [step.layer(0)])


def _dequantize(step: Step) -> None:
    require_type(step.output, "float32")
    step.gives("dequantize", [step.layer(0)])


def _table(step: Step) -> None:
    x, table = step.layer(0), values_of(step.tensor(1), step.output.type)
    by_byte = np.roll(table, 128) if x.dtype == "int8" else table
    step.gives("table", [x], {"table": cast(by_byte, table.dtype)})


_BY_KIND: dict[str, Callable[[Step], None]] = {
    **{kind: functools.partial(_arithmetic, kind) for kind in ("add", "subtract", "multiply")},
    **{kind: functools.partial(_unary, kind) for kind in ("sigmoid", "tanh", "hard_swish")},
    **{kind: functools.partial(_pool, kind) for kind in ("max_pool", "avg_pool")},
    **{kind: functools.partial(_reduce, kind) for kind in ("mean", "sum", "max")},
    "softmax": functools.partial(_unary, "softmax", beta="beta"),
    "leaky_relu": functools.partial(_unary, "leaky_relu", negative_slope="alpha"),
    "gelu": functools.partial(_unary, "gelu", approximate="approximate"),
    "prelu": lambda step: step.gives("prelu", [step.codes(0), step.codes(1)]),
    "dense": _dense,
    "matmul": _matmul,
    "concatenate": _concatenate,
    "transpose": _transpose,
    "dequantize": _dequantize,
    "lstm": read_lstm,
}

READERS: dict[str, Callable[[Step], None]] = {
    **{OPERATORS[kind][0]: reader for kind, reader in _BY_KIND.items()},
    **{name: functools.partial(_clip, bounds) for name, bounds in CLIP_BOUNDS.items()},
    **{name: functools.partial(_resize, method) for method, (name, _) in RESIZES.items()},
    "CONV_2D": functools.partial(_conv, (1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": functools.partial(_conv, (1, 2, 0, 3)),
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "SHAPE": lambda step: step.gives_integers(step.layer(0).shape),
    "PACK": _pack,
    "QUANTIZE": _quantize,
    "table": _table,
}
