"""Codes to codes with other parameters."""

import jax

from jaxquant._primitives.arithmetic import centre, to_codes
from jaxquant._primitives.blocks import apply_by_block
from jaxquant._primitives.checks import check_params, check_qarray, staged
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.multiplier import rescale_by_ratio
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import as_choice
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, lay_out, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES, MODES


def requantize(q: QArray, params: QParams, *, rounding: str = "half_even") -> QArray:
    """Expresses `q` with other parameters, of any type and granularity, in one pass.

    Args:
        q: The quantized array.
        params: The parameters of the result.
        rounding: A float mode gives `quantize(dequantize(q))`. A fixed-point mode gives the output
            stage on `q.values - q.zero_point`, with the ratio of the scales as its multiplier.
    """
    check_qarray("q", q)
    check_params("params", params)
    return _requantize(q, params, rounding=as_choice("rounding", rounding, MODES))


@staged("rounding")
def _requantize(q: QArray, params: QParams, *, rounding: str) -> QArray:
    operands = (q.values, q.scale, q.zero_point, *lay_out(params, q.shape))
    codes = apply_by_block(_operation, *operands, qtype=params.qtype, rounding=rounding)
    return QArray(codes, params)


def define_requantize(
    codes: jax.Array,
    input_scale: jax.Array,
    input_zero_point: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    if rounding in FLOAT_MODES:
        x = define_dequantize(codes, input_scale, input_zero_point)
        return define_quantize(x, scale, zero_point, qtype=qtype, rounding=rounding)
    steps = rescale_by_ratio(centre(codes, input_zero_point), (input_scale,), scale, rounding)
    return to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)


_operation = Operation("requantize", define_requantize)
_operation.refuse_gradients("requantize")
