"""What a file's tensors hold."""

import math

import numpy as np

from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import MIN_SCALE, QParams
from jaxquant._types.qtype import QSYMM8, QSYMM16
from jaxquant.tflite._file import Tensor

BYTES = ("int8", "uint8")
CODES, PLAIN = (*BYTES, "int16"), ("bool", "int32", "float32")


def require_type(tensor: Tensor, *types: str) -> None:
    if tensor.type not in types:
        raise ValueError(f"tensor {tensor.name!r} must be {' or '.join(types)}, got {tensor.type}")


def values_of(tensor: Tensor, *types: str) -> np.ndarray:
    require_type(tensor, *types)
    size = math.prod(tensor.shape) * np.dtype(tensor.type).itemsize
    if min(tensor.shape, default=0) < 0 or not size <= tensor.data.size < size + 16:
        raise ValueError(
            f"tensor {tensor.name!r} must be a constant with the bytes of shape {tensor.shape}, "
            f"got {tensor.data.size} bytes"
        )
    data = tensor.data[:size]
    return (data != 0 if tensor.type == "bool" else data.view(tensor.type)).reshape(tensor.shape)


def params_of(tensor: Tensor, *types: str) -> QParams:
    """Of a tensor that is not the weights of a layer."""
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


def weights_of(tensor: Tensor, order: tuple[int, ...], *types: str) -> QArray:
    """With their axes in `order`, which must put the output channels last."""
    values = values_of(tensor, *(types or BYTES))
    if values.ndim != len(order) or values.size == 0:
        raise ValueError(f"weights {tensor.name!r} must have {len(order)} axes, got {tensor.shape}")
    values = values.transpose(order)
    # Converters give a channel of zeros the scale 0. Its multiplier is 0 either way.
    scale = np.where(tensor.scale >= 0, np.maximum(tensor.scale, MIN_SCALE), tensor.scale)
    if not tensor.zero_point.any() and tensor.type != "uint8":
        qtype = QSYMM8 if tensor.type == "int8" else QSYMM16
        return QArray(values, QParams(scale, 0, qtype, axis=-1))
    return QArray(values, params_of(tensor, tensor.type))
