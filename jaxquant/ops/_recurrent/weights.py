"""Checks the weights of an LSTM's gates, makes them symmetric, and puts them together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._primitives.checks import check_qarray
from jaxquant._types.arguments import namespace_of
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM8, QSYMM16
from jaxquant.ops._shared.operands import check_bytes, operands_of, require_shared
from jaxquant.ops.formats.pack import pack
from jaxquant.ops.formats.packed import PackedWeights


def as_list(name: str, qs: Any, count: int) -> list[QArray]:
    if not isinstance(qs, tuple | list) or len(qs) != count:
        got = len(qs) if isinstance(qs, tuple | list) else type(qs).__name__
        raise ValueError(f"{name} must be a list of {count} QArrays, got {got}")
    for q in qs:
        check_qarray(name, q)
    return list(qs)


def _symmetric(q: QArray, limit: int) -> tuple[Any, Any]:
    """Returns `q` as symmetric codes from `-limit - 1` to `limit`, and a scale for each column.

    The zero point is subtracted. Only if that leaves the range is the scale widened.
    """
    xp = namespace_of(q)
    codes, scale, zero_point = map(xp.asarray, operands_of(q))
    centred = (codes.astype(np.int32) - zero_point).astype(np.float32)
    axes = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    low, high = (f(centred, axes, keepdims=True, initial=0) for f in (xp.min, xp.max))
    widening = xp.where((low < -limit - 1) | (high > limit), xp.maximum(-low, high) / limit, 1)
    return xp.round(centred / widening), xp.broadcast_to((scale * widening).ravel(), q.shape[-1:])


def joined_matrices(
    name: str, qs: Any, count: int, rows: int | None, columns: int | None
) -> PackedWeights:
    """Checks the gates' matrices, and packs them as one symmetric matrix of all their columns."""
    qs = as_list(name, qs, count)
    for q in qs:
        check_bytes(name, q)
        if q.ndim != 2 or q.shape != (rows or qs[0].shape[0], columns or q.shape[1]):
            raise ValueError(
                f"{name} must have shape ({rows or 'inputs'}, {columns or 'outputs'}), "
                f"got {[q.shape for q in qs]}"
            )
        require_shared(name, q, [0], "per tensor or per column")
    codes, scales = _join_symmetric(qs, 127)
    return pack(QArray(codes.astype(np.int8), QParams(scales, 0, QSYMM8, axis=1)))


def stacked_vectors(name: str, qs: Any, count: int, units: int) -> QArray | None:
    """Checks the gates' vectors, and stacks them as symmetric 16-bit rows."""
    if qs is None:
        return None
    if any(q.shape != (units,) for q in as_list(name, qs, count)):
        raise ValueError(f"{name} must have shape {(units,)}, got {[q.shape for q in qs]}")
    codes, scales = (joined.reshape(count, units) for joined in _join_symmetric(qs, 2**15 - 1))
    return QArray(codes.astype(np.int16), QParams(scales, 0, QSYMM16))


def _join_symmetric(qs: Sequence[QArray], limit: int) -> list[Any]:
    fields = zip(*(_symmetric(q, limit) for q in qs), strict=True)
    return [namespace_of(f).concatenate(f, -1) for f in fields]
