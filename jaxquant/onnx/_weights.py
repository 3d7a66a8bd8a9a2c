"""Writes weights, in the type and the form on which ONNX Runtime is both right and fast."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.pair_sums import MAX_PAIR_SUM, greatest_pair_sums
from jaxquant._types.qarray import QArray
from jaxquant.onnx._builder import Builder, as_stored
from jaxquant.ops.formats.packed import unpacked


def on_host(w: Any) -> Any:
    """Returns weights as a NumPy array, or as a QArray of such."""
    return jax.tree.map(np.asarray, unpacked(w))


def stored_codes(file: Builder, codes: np.ndarray, dtype: Any) -> str:
    """Returns codes as a tensor of this dtype. The file has two in a byte if they fit."""
    if codes.dtype == np.int8 and codes.min() >= -8 and codes.max() < 8:
        return file.cast(codes.astype(jnp.int4), dtype)
    return file.constant(codes) if codes.dtype == dtype else file.cast(codes, dtype)


def as_floats(file: Builder, w: Any) -> str:
    """Returns the floats of weights, which a runtime computes once when it opens the file.

    DequantizeLinear would run in each call, and ONNX Runtime would round the other operand for it.
    """
    if not isinstance(w, QArray):
        return file.constant(w)
    floats = stored_codes(file, np.asarray(w.values), np.float32)
    if w.zero_point.any():
        floats = file.node("Sub", floats, w.zero_point.astype(np.float32))
    for axis, (count, size) in enumerate(zip(w.scale.shape, w.shape, strict=True)):
        if 1 < count < size:  # The scales are those of blocks.
            repeated = np.arange(count).repeat(size // count)
            return file.node("Mul", floats, file.node("Gather", w.scale, repeated, axis=axis))
    return file.node("Mul", floats, w.scale)


def for_integer_product(file: Builder, w: QArray, order: Sequence[int], may_saturate: bool) -> str:
    """Returns the DequantizeLinear of weights, with their axes in that order.

    Signed weights are faster. They are written as uint8 if their products could saturate.
    """
    codes, zero_point = np.asarray(w.values), np.asarray(w.zero_point)
    saturates = may_saturate and greatest_pair_sums(codes).max() > MAX_PAIR_SUM
    if codes.dtype == np.int8 and (saturates or zero_point.any()):
        codes, zero_point = as_stored(codes, "int8"), as_stored(zero_point, "int8")
    scale, zero_point = np.broadcast_arrays(w.scale.ravel(), zero_point.ravel().astype(codes.dtype))
    stored = stored_codes(file, codes.transpose(order), codes.dtype)
    if scale.size == 1:
        return file.node("DequantizeLinear", stored, scale[0], zero_point[0])
    return file.node(
        "DequantizeLinear", stored, scale, zero_point, axis=list(order).index(w.ndim - 1)
    )
