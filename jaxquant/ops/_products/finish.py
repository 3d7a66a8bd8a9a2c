"""Finishes the int32 sums of a product in a pass of their own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.qarray import QArray
from jaxquant.ops._products.layer import as_finish
from jaxquant.ops._products.primitive import finish_sums, rescale_product
from jaxquant.ops._shared.formulas import by_element
from jaxquant.ops._shared.operands import target_operands


def _define_finish(*operands: jax.Array, **options: Any) -> jax.Array:
    sums, x_scale, w_scale, scale, zero_point = operands
    return finish_sums(sums, x_scale, w_scale, scale, zero_point, rescale_product, **options)


def finish_apart(
    operator: Callable[..., Any],
    x: QArray,
    w: Any,
    *,
    to: Any,
    rounding: str,
    activation: Any = None,
    **options: Any,
) -> Any:
    """Runs `operator` for its int32 sums, and then rescales them as an 8-bit product would."""
    sums = operator(x, w, to=np.int32, **options)
    params, finish = as_finish(to, activation, rounding)
    target = target_operands(params, sums.shape) if params else (jnp.float32(1),) * 2
    operands = sums, x.scale.reshape(()), w.scale.ravel(), *target
    result = by_element(_define_finish, *operands, qtype=(params or x).qtype, **finish._asdict())
    return QArray(result, params) if params else result
