"""Normalization and masked softmax along the last axis, from codes to codes by way of floats.

They sum only integers, so the order of a sum does not change the result.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, multiply, narrow, scale_ratio
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QType
from jaxquant.ops._shared.operands import operands_of, target_operands, to_rank

MASKED = -(2.0**100)  # An attention mask's fill value, beside which float32 loses any logit.
# A polynomial for 2**x, with x from -1/2 to 1/2. The highest power's coefficient comes first.
_POWER_SERIES = "0x1.5c08e4p-10 0x1.3d0c52p-7 0x1.c6b6e4p-5 0x1.ebf918p-3 0x1.62e428p-1 0x1p0"


def normalize(
    q: QArray,
    *,
    gain: jax.Array,
    offset: jax.Array,
    to: QParams,
    centres: bool,
    inner_epsilon: float,
    outer_epsilon: float,
) -> QArray:
    """Returns `(q - mean) / (sqrt(variance + inner_epsilon) + outer_epsilon) * gain + offset`.

    If `centres` is False, the mean is taken to be zero.
    """
    vectors = (to_rank(vector, q.ndim) for vector in (gain, offset))
    options = {"centres": centres, "inner_epsilon": inner_epsilon, "outer_epsilon": outer_epsilon}
    operands = *operands_of(q), *target_operands(to, q.shape), *vectors
    return QArray(_normalize(*operands, qtype=to.qtype, **options), to)


def masked_softmax(q: QArray, addend: jax.Array, *, to: QParams, beta: float) -> QArray:
    """Returns `softmax(beta * q + addend)`, for a float attention mask that broadcasts to `q`."""
    codes, scale, zero_point = operands_of(q)
    addend = jnp.broadcast_to(addend, (*addend.shape[:-1], q.shape[-1]))
    operands = codes, scale * np.float32(beta), zero_point, *target_operands(to, q.shape)
    return QArray(_masked_softmax(*operands, to_rank(addend, q.ndim), qtype=to.qtype), to)


def _define_normalize(
    *operands: jax.Array, qtype: QType, centres: bool, inner_epsilon: float, outer_epsilon: float
) -> jax.Array:
    codes, input_scale, input_zero_point, scale, zero_point, gain, offset = operands
    centred, step = centre(codes, input_zero_point), input_scale.astype(np.float64)

    def mean_of(terms: jax.Array) -> jax.Array:
        total = terms.sum(-1, np.int64, keepdims=True).astype(np.float64)
        return multiply(total, jnp.float64(1 / codes.shape[-1]))

    mean = mean_of(centred * int(centres))
    spread = mean_of(jnp.square(centred.astype(np.int64))) - multiply(mean, mean)
    variance = multiply(jnp.maximum(spread, 0), step * step)
    root = jnp.sqrt(variance + float(np.float32(inner_epsilon))) + float(np.float32(outer_epsilon))
    ratio = jnp.where(root > 0, scale_ratio(step, root), 0)
    factor = narrow(jnp.where(ratio > 2.0**-100, ratio, 0))
    standard = multiply(centred.astype(np.float32) - narrow(mean), factor)
    reals = multiply(standard, gain) + offset
    return define_quantize(reals, scale, zero_point, qtype=qtype, rounding="half_away")


def _define_masked_softmax(*operands: jax.Array, qtype: QType) -> jax.Array:
    codes, step, input_zero_point, scale, zero_point, addend = operands
    addend = jnp.minimum(jnp.where(addend > MASKED, addend, MASKED), -MASKED)
    logits = multiply(codes.astype(np.float32), jnp.where(step < 2.0**50, step, 2.0**50)) + addend
    differences = logits - logits.max(-1, keepdims=True)
    exponent = jnp.maximum(multiply(differences, jnp.float32(1.44269502)), -40)
    whole = jnp.round(exponent)
    series: Any = 0
    for term in map(float.fromhex, _POWER_SERIES.split()):
        series = multiply(series, exponent - whole) + term
    power = jax.lax.bitcast_convert_type(whole.astype(np.int32) + 127 + 30 << 23, np.float32)
    entries = (series * power).astype(np.int32)
    total = entries.sum(-1, np.int64, keepdims=True).astype(np.float64)
    reals = multiply(entries.astype(np.float32), narrow(scale_ratio(jnp.float64(1), total)))
    result = define_quantize(reals, scale, zero_point, qtype=qtype, rounding="half_away")
    # The zero point cancels, but under vmap it may be the only operand that is mapped.
    return jnp.broadcast_arrays(result, input_zero_point)[0]


_normalize = Operation("normalize", _define_normalize, roles="#->#")
_normalize.refuse_gradients("ops")
_masked_softmax = Operation("masked_softmax", _define_masked_softmax, roles="#->#")
_masked_softmax.refuse_gradients("ops")
