"""A function for each supported operator, which turns it into a layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._graph.layer import Layer
from jaxquant._graph.passes import fold_padding
from jaxquant._types.arguments import as_axis, cast
from jaxquant._types.qarray import QArray
from jaxquant.tflite._lstm import read_lstm
from jaxquant.tflite._operator import OperatorReader, check_shape
from jaxquant.tflite._schema import CLIP_BOUNDS, OPERATORS, RESIZES
from jaxquant.tflite._tensors import params_of, require_type, values_of, weights_of


def _weights_and_bias(op: OperatorReader, w: QArray, groups: int = 1) -> dict[str, Any]:
    bias = cast(values_of(op.tensor(2), "int32").ravel(), np.int32) if op.has(2) else None
    return {"w": ops.pack(w, groups), "bias": bias}


def _images(op: OperatorReader) -> Layer:
    if len((x := op.codes(0)).shape) != 4:
        raise ValueError(f"its input must be NHWC, got shape {x.shape}")
    return x


def _conv(order: tuple[int, ...], op: OperatorReader) -> None:
    x, w = _images(op), weights_of(op.tensor(1), order, op.output.type)
    if w.qtype.signed and not w.qtype.symmetric:
        raise ValueError(f"its int8 weights must have the zero point 0, got {w.params}")
    options: dict[str, Any] = op.sliding | {
        "dilation": (op.option("dilationHFactor"), op.option("dilationWFactor")),
        "groups": max(x.shape[-1] // w.shape[-2], 1),
    }
    x, options = fold_padding(op.graph, x, w.shape[:2], options)
    op.gives("conv", [x], _weights_and_bias(op, w, options["groups"]), **options)


def _dense(op: OperatorReader) -> None:
    op.choice("weightsFormat", ["default"], 0)
    w = weights_of(op.tensor(1), (1, 0), op.output.type)
    options = {"flattens": not op.option("keepNumDims", False), "activation": op.activation}
    op.gives("dense", [op.codes(0)], _weights_and_bias(op, w), **options)


def _matmul(op: OperatorReader) -> None:
    operands = [op.codes(0), op.codes(1)]
    for place, option in enumerate(("adjX", "adjY")):
        if op.option(option, False):
            x, rank = operands[place], len(operands[place].shape)
            axes = (*range(rank - 2), rank - 1, rank - 2)
            name = f"{x.name}/transposed"
            operands[place] = op.graph.add(name, "transpose", [x], {"to": x.params}, axes=axes)
    op.gives("matmul", operands)


def _arithmetic(kind: str, op: OperatorReader) -> None:
    op.gives(kind, [op.codes(0), op.codes(1)], activation=op.activation)


def _unary(kind: str, op: OperatorReader, **fields: str) -> None:
    options = {name: op.option(field, False) for name, field in fields.items()}
    op.gives(kind, [op.codes(0)], **options)


def _clip(bounds: tuple[float, float], op: OperatorReader) -> None:
    op.gives("clip", [op.codes(0)], min=bounds[0], max=bounds[1])


def _pool(kind: str, op: OperatorReader) -> None:
    window = op.option("filterHeight"), op.option("filterWidth")
    op.gives(kind, [_images(op)], window=window, **op.sliding)


def _reduce(kind: str, op: OperatorReader) -> None:
    x = op.codes(0)
    axes = {as_axis("axis", axis, len(x.shape)) for axis in op.integers(1).ravel()}
    op.gives(kind, [x], axis=tuple(sorted(axes)), keepdims=op.option("keepDims", False))


def _resize(method: str, op: OperatorReader) -> None:
    x, size = _images(op), tuple(op.integers(1).ravel().tolist())
    check_shape(op.output.name, (x.shape[0], *size, x.shape[3]))
    op.gives(
        "resize",
        [x],
        size=size,
        method=method,
        align_corners=op.option("alignCorners", False),
        half_pixel_centers=op.option("halfPixelCenters", False),
    )


def _concatenate(op: OperatorReader) -> None:
    places, axis = range(len(op.operator.inputs)), op.option("axis", 0)
    op.choice("fusedActivationFunction", [None], 0)
    if op.output.type == "int32":
        return op.gives_integers(np.concatenate(list(map(op.integers, places)), axis))
    rank = len(op.codes(0).shape)
    op.gives("concatenate", list(map(op.codes, places)), axis=as_axis("axis", axis, rank))


def _pad(op: OperatorReader) -> None:
    x, options = op.codes(0), {}
    if op.has(2):
        options["code"] = values_of(op.tensor(2), x.dtype).item()
    elif (code := int(params_of(op.output).zero_point)) != int(params_of(op.tensor(0)).zero_point):
        options["code"] = code
    widths = op.integers(1).reshape(len(x.shape), 2).tolist()
    op.gives("pad", [x], widths=tuple(map(tuple, widths)), **options)


def _any_batch(shape: Sequence[int]) -> tuple[int, ...]:
    return (-1, *shape[1:]) if shape else ()


def _gives_shape(op: OperatorReader, shape: Sequence[int]) -> None:
    x = op.codes(0)
    known = -math.prod(shape)
    sizes = [math.prod(x.shape) // known if n == -1 and known > 0 else n for n in shape]
    if math.prod(sizes) != math.prod(x.shape) or min(sizes, default=1) < 1:
        raise ValueError(f"its shape must hold the elements of {x.shape}, got {tuple(shape)}")
    op.gives("reshape", [x], shape=_any_batch(sizes))


def _reshape(op: OperatorReader) -> None:
    if op.has(1) and len(op.tensor(1).shape) == 1:
        return _gives_shape(op, op.integers(1).ravel().tolist())
    shape = op.operator.options.get("newShape")
    _gives_shape(op, op.output.shape if shape is None else shape[:9].tolist())


def _squeeze(op: OperatorReader) -> None:
    shape, listed = op.codes(0).shape, op.operator.options.get("squeezeDims")
    axes = {as_axis("axis", axis, len(shape)) for axis in ([] if listed is None else listed[:9])}
    kept = [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)]
    _gives_shape(op, kept)


def _expand_dims(op: OperatorReader) -> None:
    shape = op.codes(0).shape
    axis = as_axis("axis", op.integers(1).item(), len(shape) + 1)
    _gives_shape(op, (*shape[:axis], 1, *shape[axis:]))


def _gives_slice(op: OperatorReader, index: Sequence[Any]) -> None:
    if op.output.type == "int32":
        return op.gives_integers(op.integers(0)[tuple(index)])
    x = op.codes(0)
    shape = np.broadcast_to(False, x.shape)[tuple(index)].shape
    check_shape(op.output.name, shape)
    entries = [entry for entry in index if entry is not None]
    place = entries.index(...) if ... in entries else len(entries)
    named = entries[:place], entries[place + 1 :]
    whole = [slice(None)] * (len(x.shape) - sum(map(len, named)))
    bounds = []
    for entry, size in zip([*named[0], *whole, *named[1]], x.shape, strict=True):
        kept = range(size)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]
        stop = None if kept.stop < 0 else kept.stop
        bounds.append((None, None, 1) if kept == range(size) else (kept.start, stop, kept.step))
    op.gives("slice", [x], bounds=tuple(bounds), shape=_any_batch(shape))


def _strided_slice(op: OperatorReader) -> None:
    def entry(place: int, begin: int, end: int, stride: int) -> Any:
        def is_set(mask: str) -> bool:
            return bool(op.option(f"{mask}Mask", 0) >> place & 1)

        if is_set("ellipsis") or is_set("newAxis"):
            return ... if is_set("ellipsis") else None
        if is_set("shrinkAxis"):
            return 0 if is_set("begin") else begin
        return slice(None if is_set("begin") else begin, None if is_set("end") else end, stride)

    op.choice("offset", [False], 0)
    triples = zip(*(op.integers(place).ravel().tolist() for place in (1, 2, 3)), strict=True)
    _gives_slice(op, [entry(place, *triple) for place, triple in enumerate(triples)])


def _slice(op: OperatorReader) -> None:
    pairs = zip(*(op.integers(place).ravel().tolist() for place in (1, 2)), strict=True)
    _gives_slice(op, [slice(begin, None if n == -1 else begin + n) for begin, n in pairs])


def _transpose(op: OperatorReader) -> None:
    x = op.codes(0)
    axes = tuple(as_axis("axis", axis, len(x.shape)) for axis in op.integers(1).ravel())
    op.gives("transpose", [x], axes=axes)


def _pack(op: OperatorReader) -> None:
    parts = list(map(op.integers, range(len(op.operator.inputs))))
    op.gives_integers(np.stack(parts, op.option("axis", 0)))


def _quantize(op: OperatorReader) -> None:
    op.gives("quantize" if op.tensor(0).type == "float32" else "requantize", [op.layer(0)])


def _dequantize(op: OperatorReader) -> None:
    require_type(op.output, "float32")
    op.gives("dequantize", [op.layer(0)])


def _table(op: OperatorReader) -> None:
    x, table = op.layer(0), values_of(op.tensor(1), op.output.type)
    by_byte = np.roll(table, 128) if x.dtype == "int8" else table
    op.gives("table", [x], {"table": cast(by_byte, table.dtype)})


_BY_KIND: dict[str, Callable[[OperatorReader], None]] = {
    **{kind: functools.partial(_arithmetic, kind) for kind in ("add", "subtract", "multiply")},
    **{kind: functools.partial(_unary, kind) for kind in ("sigmoid", "tanh", "hard_swish")},
    **{kind: functools.partial(_pool, kind) for kind in ("max_pool", "avg_pool")},
    **{kind: functools.partial(_reduce, kind) for kind in ("mean", "sum", "max")},
    "softmax": functools.partial(_unary, "softmax", beta="beta"),
    "leaky_relu": functools.partial(_unary, "leaky_relu", negative_slope="alpha"),
    "gelu": functools.partial(_unary, "gelu", approximate="approximate"),
    "prelu": lambda op: op.gives("prelu", [op.codes(0), op.codes(1)]),
    "dense": _dense,
    "matmul": _matmul,
    "concatenate": _concatenate,
    "transpose": _transpose,
    "dequantize": _dequantize,
    "lstm": read_lstm,
}

READERS: dict[str, Callable[[OperatorReader], None]] = {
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
    "SHAPE": lambda op: op.gives_integers(op.layer(0).shape),
    "PACK": _pack,
    "QUANTIZE": _quantize,
    "table": _table,
}
