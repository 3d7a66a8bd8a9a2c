"""Quantization with parameters chosen from the data itself."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import define_measure, define_span
from jaxquant._calibration.groups import as_data, into_groups
from jaxquant._primitives.checks import staged
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import ArrayLike
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import as_granularity
from jaxquant._types.qtype import QASYMM8_SIGNED, QType, QTypeLike, as_qtype


def quantize_dynamic(
    x: ArrayLike,
    qtype: QTypeLike = QASYMM8_SIGNED,
    *,
    axis: int | None = None,
    block_size: int | None = None,
) -> QArray:
    """Computes `quantize(x, choose_params(x, ...))` in one kernel call.

    Args:
        x: Floats of any shape but an empty one.
        qtype: The type of the codes.
        axis: Gives each index along this axis its own parameters: 0 for the rows of a matrix.
        block_size: Gives them to each block of this many elements along `axis` instead.

    Example:
        >>> quantize_dynamic([-1.0, 0.5, 126.5], "uint8")
        QArray([0, 3, 255], scale=0.5, zero_point=2, qtype=QASYMM8)
    """
    axis, block_size = as_granularity(axis, block_size)
    return _quantize_dynamic(
        as_data("x", x), qtype=as_qtype(qtype), axis=axis, block_size=block_size
    )


@staged("qtype", "axis", "block_size")
def _quantize_dynamic(
    x: jax.Array, *, qtype: QType, axis: int | None, block_size: int | None
) -> QArray:
    groups = into_groups(x, axis, block_size)
    codes, scale, zero_point = _operation(
        groups.data, axes=groups.axes, qtype=qtype, symmetric=qtype.symmetric, rounding="half_even"
    )
    return QArray._unchecked(
        values=codes.reshape(x.shape),
        scale=scale.reshape(groups.parameter_shape),
        zero_point=jnp.zeros((1,) * x.ndim, np.int32)
        if qtype.symmetric
        else zero_point.reshape(groups.parameter_shape),
        qtype=qtype,
    )


def _definition(
    x: jax.Array, *, axes: tuple[int, ...], qtype: QType, symmetric: bool, rounding: str
) -> tuple[jax.Array, ...]:
    scale, zero_point = define_span(*define_measure(x, axes=axes), qtype=qtype)
    codes = define_quantize(x, scale, zero_point, qtype=qtype, rounding=rounding)
    return codes, scale, zero_point.astype(np.int32)


_operation = Operation(
    "quantize_dynamic", _definition, multiple_results=True, prefers_cuda=["half_even"]
)
_operation.refuse_gradients("quantize_dynamic")
