"""Reads the values and the quantization parameters of a file's tensors."""

import math

import numpy as np

from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import MIN_SCALE, QParams
from jaxquant._types.qtype import QSYMM8, QSYMM16, QType
from jaxquant.tflite._file import Tensor

BYTES = ("int8", "uint8")
CODES, PLAIN = (*BYTES, "int16"), ("bool", "int32", "float32")


def require_type(tensor: Tensor, *types: str) -> None:
    if tensor.type not in types:
        raise ValueError(f"tensor {tensor.name!r} must be {' or '.join(types)}, got {tensor.type}")


def values_of(tensor: Tensor, *types: str) -> np.ndarray:
    """Returns the values of a constant, which must have one of these types."""
    require_type(tensor, *types)
    if tensor.source is not None:
        return _reals_of(tensor.source)
    count = math.prod(tensor.shape)
    size = (count + 1) // 2 if tensor.type == "int4" else count * np.dtype(tensor.type).itemsize
    if min(tensor.shape, default=0) < 0 or not size <= tensor.data.size < size + 16:
        raise ValueError(
            f"tensor {tensor.name!r} must be a constant with the bytes of shape {tensor.shape}, "
            f"got {tensor.data.size} bytes"
        )
    data = tensor.data[:size]
    if tensor.type == "int4":  # The low half of a byte comes first.
        halves = np.stack([data << 4, data], -1).view(np.int8) >> 4
        return halves.ravel()[:count].reshape(tensor.shape)
    return (data != 0 if tensor.type == "bool" else data.view(tensor.type)).reshape(tensor.shape)


def params_of(tensor: Tensor, *types: str) -> QParams:
    """Returns the per-tensor parameters of codes, which must have one of `types` if given."""
    require_type(tensor, *(types or CODES))
    if tensor.scale.size != 1 or tensor.zero_point.size > 1:
        raise ValueError(f"tensor {tensor.name!r} must have one scale, got {tensor.scale.size}")
    if tensor.type == "int16" and tensor.zero_point.any():
        raise ValueError(
            f"tensor {tensor.name!r} must have the zero point 0, got {tensor.zero_point[0]}"
        )
    return QParams(
        tensor.scale[0], tensor.zero_point.sum(), QSYMM16 if tensor.type == "int16" else tensor.type
    )


def has_codes(tensor: Tensor) -> bool:
    return tensor.type in CODES and tensor.scale.size > 0


def params_if_any(tensor: Tensor) -> QParams | None:
    return params_of(tensor) if has_codes(tensor) else None


def _without_zeros(scale: np.ndarray) -> np.ndarray:
    """Raises the scale 0, which converters give a channel of zeros, to the least valid one."""
    return np.where(scale >= 0, np.maximum(scale, MIN_SCALE), scale)


def weights_of(tensor: Tensor, order: tuple[int, ...], *types: str) -> QArray:
    """Returns quantized weights with their axes in `order`, which puts output channels last."""
    values = values_of(tensor, *(types or BYTES))
    if values.ndim != len(order) or values.size == 0:
        raise ValueError(f"weights {tensor.name!r} must have {len(order)} axes, got {tensor.shape}")
    values = values.transpose(order)
    if not tensor.zero_point.any() and tensor.type != "uint8":
        qtype = {"int4": QType(4, symmetric=True), "int8": QSYMM8, "int16": QSYMM16}[tensor.type]
        return QArray(values, QParams(_without_zeros(tensor.scale), 0, qtype, axis=-1))
    require_type(tensor, *CODES)
    return QArray(values, params_of(tensor, tensor.type))


def quantized_constant(tensor: Tensor) -> QArray:
    """Returns a constant's codes, with parameters per tensor, along any axis, or in blocks."""
    values = values_of(tensor, *CODES, "int4")
    scale, zero_point, axis, size = tensor.scale, tensor.zero_point, tensor.axis, None
    if tensor.blocks:
        require_type(tensor, "int4")
        scale, size, axis = values_of(tensor.blocks[0], "float16"), tensor.blocks[1], -1
        scale = scale.astype(np.float32).reshape(*values.shape[:-1], -1)
    if not scale.size or not values.size:
        raise ValueError(f"tensor {tensor.name!r} must have elements and a scale")
    scale = _without_zeros(scale)
    is_symmetric = not zero_point.any() and tensor.type != "uint8"
    bits = 4 if tensor.type == "int4" else 8 * values.itemsize
    qtype = QType(bits, tensor.type != "uint8", is_symmetric)
    granularity = {
        "axis": axis if max(scale.size, zero_point.size) > 1 or size else None,
        "block_size": size,
    }
    return QArray(values, QParams(scale, 0 if is_symmetric else zero_point, qtype, **granularity))


def _reals_of(tensor: Tensor) -> np.ndarray:
    if tensor.type == "float16":
        return values_of(tensor, "float16").astype(np.float32)
    return np.asarray(quantized_constant(tensor).dequantize())
