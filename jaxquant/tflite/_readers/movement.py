"""Operators that move codes, floats or integers, and those that compute a shape."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._types.arguments import as_axis, cast, in_range
from jaxquant.tflite._file import Tensor
from jaxquant.tflite._operator import OperatorReader, any_batch, check_shape
from jaxquant.tflite._schema import MIRROR_MODES
from jaxquant.tflite._tensors import params_of, quantized_constant, require_type, values_of


def _for_one_example(op: OperatorReader, x: Layer) -> Layer:
    """Returns the constant that `x` repeats for each example, or else `x` itself.

    A concatenation layer repeats such a constant by itself.
    """
    source = op.graph.layers[x.inputs[0]] if x.kind == "broadcast" else x
    is_repeated = source.kind == "constant" and source.shape == (1, *x.shape[1:])
    return source if is_repeated and (not x.holds_codes or source.has_params_of(x)) else x


def _concatenate(op: OperatorReader) -> None:
    axis = op.option("axis", 0)
    op.choice("fusedActivationFunction", [None], 0)
    if op.is_known(*op.places):
        return op.set_integers(np.concatenate(list(map(op.integers, op.places)), axis))
    inputs = list(map(op.matching_input, op.places))
    if axis := as_axis("axis", axis, len(inputs[0].shape)):
        if len(sizes := {x.shape[:1] for x in inputs}) > 1:
            raise ValueError(f"its inputs must have one size on axis 0, got {sorted(sizes)}")
        if any(_for_one_example(op, x) is x for x in inputs):
            inputs = [_for_one_example(op, x) for x in inputs]
    op.add_layer("concatenate", inputs, axis=axis)


def _pack(op: OperatorReader) -> None:
    if op.is_known(*op.places):
        return op.set_integers(np.stack(list(map(op.integers, op.places)), op.option("axis", 0)))
    inputs = list(map(op.matching_input, op.places))
    axis = as_axis("axis", op.option("axis", 0), len(inputs[0].shape) + 1)

    def expanded(x: Layer) -> Layer:
        shape, to = (*x.shape[:axis], 1, *x.shape[axis:]), x.params if x.holds_codes else None
        return op.graph.add(
            f"{x.name}/expanded", "reshape", [x], {"to": to}, shape=any_batch(shape)
        )

    op.add_layer("concatenate", list(map(expanded, inputs)), axis=axis)


def _widths(op: OperatorReader, x: Layer) -> tuple[tuple[int, int], ...]:
    if (widths := op.integers(1).reshape(len(x.shape), 2)).min(initial=0) < 0:
        raise ValueError(f"its widths must not be negative, got {widths.tolist()}")
    return tuple(map(tuple, widths.tolist()))


def _pad(op: OperatorReader) -> None:
    x, options = op.matching_input(0), {}
    if op.has(2):
        options["code" if x.holds_codes else "value"] = values_of(op.tensor(2), x.dtype).item()
    elif x.holds_codes:  # PAD fills with the zero point of its output.
        code = int(params_of(op.output).zero_point)
        if code != int(params_of(op.tensor(0)).zero_point):
            options["code"] = code
    op.add_layer("pad", [x], widths=_widths(op, x), **options)


def _mirror_pad(op: OperatorReader) -> None:
    x, mode = op.matching_input(0), op.choice("mode", MIRROR_MODES, 0)
    if (np.max(widths := _widths(op, x), 1) > np.subtract(x.shape, mode == "reflect")).any():
        raise ValueError(f"its widths must lie within the shape {x.shape}, got {widths}")
    op.add_layer("pad", [x], widths=widths, mode=mode)


def _add_reshape(op: OperatorReader, shape: Sequence[int]) -> None:
    x = op.matching_input(0)
    known = -math.prod(shape)
    sizes = [math.prod(x.shape) // known if n == -1 and known > 0 else n for n in shape]
    if math.prod(sizes) != math.prod(x.shape) or min(sizes, default=1) < 1:
        raise ValueError(f"its shape must hold the elements of {x.shape}, got {tuple(shape)}")
    op.add_layer("reshape", [x], shape=any_batch(sizes))


def _reshape(op: OperatorReader) -> None:
    if op.has(1) and len(op.tensor(1).shape) == 1:
        return _add_reshape(op, op.integers(1).ravel().tolist())
    shape = op.operator.options.get("newShape")
    _add_reshape(op, op.output.shape if shape is None else shape[:9].tolist())


def _squeeze(op: OperatorReader) -> None:
    shape, listed = op.matching_input(0).shape, op.operator.options.get("squeezeDims")
    axes = {as_axis("axis", axis, len(shape)) for axis in ([] if listed is None else listed[:9])}
    kept = [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)]
    _add_reshape(op, kept)


def _expand_dims(op: OperatorReader) -> None:
    shape = op.matching_input(0).shape
    axis = as_axis("axis", op.integers(1).item(), len(shape) + 1)
    _add_reshape(op, (*shape[:axis], 1, *shape[axis:]))


def _add_slice(
    op: OperatorReader, index: Sequence[Any], place: int = 0, kind: str = "slice"
) -> None:
    if op.is_known(place):
        return op.set_integers(op.integers(place)[tuple(index)])
    x = op.matching_input(place)
    shape = np.broadcast_to(False, x.shape)[tuple(index)].shape
    check_shape(op.output.name, shape)
    entries = [entry for entry in index if entry is not None]
    gap = entries.index(...) if ... in entries else len(entries)
    named = entries[:gap], entries[gap + 1 :]
    whole = [slice(None)] * (len(x.shape) - sum(map(len, named)))
    bounds = []
    for entry, size in zip([*named[0], *whole, *named[1]], x.shape, strict=True):
        kept = range(size)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]
        stop = None if kept.stop < 0 else kept.stop
        bounds.append((None, None, 1) if kept == range(size) else (kept.start, stop, kept.step))
    op.add_layer(kind, [x], bounds=tuple(bounds), shape=any_batch(shape))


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
    _add_slice(op, [entry(place, *triple) for place, triple in enumerate(triples)])


def _slice(op: OperatorReader) -> None:
    pairs = zip(*(op.integers(place).ravel().tolist() for place in (1, 2)), strict=True)
    _add_slice(op, [slice(begin, None if n == -1 else begin + n) for begin, n in pairs])


def _transpose(op: OperatorReader) -> None:
    x = op.matching_input(0)
    axes = tuple(as_axis("axis", axis, len(x.shape)) for axis in op.integers(1).ravel())
    op.add_layer("transpose", [x], axes=axes)


def _add_parts(op: OperatorReader, place: int, axis: int, entries: Sequence[Any]) -> None:
    if len(entries) != len(op.operator.outputs):
        raise ValueError(f"it must have {len(entries)} outputs, got {len(op.operator.outputs)}")
    for part, entry in zip(op.by_output(), entries, strict=True):
        _add_slice(part, [*[slice(None)] * axis, entry], place, "split")


def _split(op: OperatorReader) -> None:
    shape, count = op.layer(1).shape, len(op.operator.outputs)
    axis = as_axis("axis", op.integers(0).item(), len(shape))
    if not count or shape[axis] % count:
        raise ValueError(f"its {count} outputs must divide the size {shape[axis]}")
    size = shape[axis] // count
    _add_parts(op, 1, axis, [slice(start, start + size) for start in range(0, shape[axis], size)])


def _split_by_sizes(op: OperatorReader) -> None:
    shape, listed = op.layer(0).shape, op.integers(1).ravel().tolist()
    axis = as_axis("axis", op.integers(2).item(), len(shape))
    sizes = [shape[axis] - sum(listed) - 1 if size == -1 else size for size in listed]
    if sum(sizes) != shape[axis] or min(sizes) < 1:
        raise ValueError(f"its sizes must add up to {shape[axis]}, got {listed}")
    ends = itertools.accumulate(sizes, initial=0)
    _add_parts(op, 0, axis, list(itertools.starmap(slice, itertools.pairwise(ends))))


def _unpack(op: OperatorReader) -> None:
    shape = op.tensor(0).shape if op.is_known(0) else op.layer(0).shape
    axis = as_axis("axis", op.option("axis", 0), len(shape))
    _add_parts(op, 0, axis, range(shape[axis]))


def _indices(op: OperatorReader) -> Layer:
    require_type(op.tensor(1), "int32", "int64")
    return op.layer(1)


def _add_float_rows(op: OperatorReader, table: Tensor, ids: Layer) -> None:
    require_type(op.output, "float32")
    check_shape(table.name, table.shape)
    stored = table.source or table
    if "float" in stored.type:
        rows: Any = cast(values_of(table, "float32"), np.float32)
    elif math.prod((rows := quantized_constant(stored)).scale.shape[1:]) > 1:
        rows = rows.dequantize()
    op.add_layer("embedding", [ids], {"table": rows})


def _look_up(op: OperatorReader) -> None:
    require_type(op.tensor(0), "int32")
    _add_float_rows(op, op.tensor(1), op.layer(0))


def _gather(op: OperatorReader) -> None:
    if batch_axes := op.option("batchDims", 0):
        x, indices = op.matching_input(0), _indices(op)
        axes = {len(x.shape) - 1, len(indices.shape) - 1, op.option("axis")}
        if x.holds_codes or axes != {batch_axes}:
            raise ValueError(
                f"its batchDims must be 0, or all but the last axis of floats, got {batch_axes}"
            )
        return op.add_layer("plain", [x, indices], operation="take")
    if op.is_known(0, 1):
        return op.set_integers(op.integers(0).take(op.integers(1), op.option("axis", 0)))
    table, indices = op.tensor(0), _indices(op)
    if (
        table.data.size
        and (table.scale.size or table.type == "float32")
        and op.option("axis", 0) == 0
        and indices.kind != "constant"
    ):
        if table.type == "float32":
            return _add_float_rows(op, table, indices)
        params_of(op.output, table.type)
        check_shape(table.name, table.shape)
        values = values_of(table, op.output.type)
        return op.add_layer("embedding", [indices], {"table": cast(values, values.dtype)})
    x = op.matching_input(0)
    axis = as_axis("axis", op.option("axis", 0), len(x.shape))
    if indices.kind == "constant":
        in_range("its indices", 0, x.shape[axis] - 1, "the axis").enforce(indices.arrays["values"])
    op.add_layer("gather", [x, indices], axis=axis)


def _broadcast(op: OperatorReader) -> None:
    x, shape = op.matching_input(0), tuple(op.integers(1).ravel().tolist())
    check_shape(op.output.name, shape)
    keeps_batch = len(x.shape) == len(shape) and x.shape[:1] == shape[:1]
    op.add_layer("broadcast", [x], shape=any_batch(shape) if keeps_batch else shape)


READERS = {
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "UNPACK": _unpack,
    "TRANSPOSE": _transpose,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": _look_up,
    "GATHER_ND": lambda op: op.add_layer("gather_nd", [op.matching_input(0), _indices(op)]),
    "BROADCAST_TO": _broadcast,
    "SHAPE": lambda op: op.set_integers(op.layer(0).shape),
}
