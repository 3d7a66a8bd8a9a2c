"""Functions of one quantized array, computed once for each code and then looked up."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check_params, check_qarray
from jaxquant._primitives.dequantize import dequantize
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.backend import JNP, use_backend
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import as_choice
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, lay_out
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._shared.operands import to_rank


def apply(
    fn: Callable[[jax.Array], Any], q: QArray, *, to: QParams, rounding: str = "half_even"
) -> QArray:
    """Computes `quantize(fn(dequantize(q)), to)`, through a table if both are per tensor.

    Args:
        fn: Any JAX function from one float32 to one number.
        q: The quantized array.
        to: The parameters of the result.
        rounding: A float mode.

    Example:
        >>> ops.apply(jnp.square, QArray([-3, 4], QParams(0.5)), to=QParams(0.25)).values
        Array([ 9, 16], dtype=int8)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    check_qarray("q", q)
    check_params("to", to)
    rounding = as_choice("rounding", rounding, FLOAT_MODES)

    def of_scalar(x: jax.Array) -> jax.Array:
        if (y := jnp.asarray(fn(x))).ndim != 0 or jnp.iscomplexobj(y):
            raise ValueError(
                f"fn must map one real number to one, but gave {y.dtype}{list(y.shape)}"
            )
        return y.astype(np.float32)

    def compute(q: QArray, to: QParams) -> QArray:
        with use_backend(JNP):  # so that XLA fuses the three steps
            return quantize(jnp.vectorize(of_scalar)(dequantize(q)), to, rounding=rounding)

    return through_table(compute, q, to)


def through_table(compute: Callable[[QArray, QParams], QArray], q: QArray, to: QParams) -> QArray:
    """Returns the elementwise `compute(q, to)`, from a table if all parameters are per tensor."""
    parameters = (q.scale, q.zero_point, *lay_out(to, q.shape))
    if any(parameter.size != 1 for parameter in parameters):
        return compute(q, to)
    scale, zero_point, to_scale, to_zero_point = (p.reshape(1) for p in parameters)
    width = q.qtype.dtype.itemsize
    codes = jnp.arange(256**width, dtype=f"uint{8 * width}").view(q.qtype.dtype)
    table = compute(
        q._replace(values=codes, scale=scale, zero_point=zero_point),
        to._replace(scale=to_scale, zero_point=to_zero_point, axis=None, block_size=None),
    ).values
    return QArray(look_up(q.values, table), to)


def look_up(codes: jax.Array, table: jax.Array) -> jax.Array:
    """Returns each code's entry of `table`, which is indexed by the code's bits as unsigned."""
    if table.shape != (256**codes.dtype.itemsize,):
        raise ValueError(f"a table must have an entry for each code, got shape {table.shape}")
    widths = {codes.dtype.itemsize, table.dtype.itemsize}
    primitive = _wide_look_up if widths == {2} else _look_up
    operands = jnp.atleast_1d(codes), to_rank(table, max(codes.ndim, 1))
    found = primitive(*operands, have_one_width=len(widths) == 1)
    return found if codes.ndim else found[0]


def _definition(codes: jax.Array, tables: jax.Array, *, have_one_width: bool) -> jax.Array:
    indices = codes.astype(np.int32) & tables.shape[-1] - 1
    return jnp.take_along_axis(tables, indices, -1, mode="promise_in_bounds")


_look_up, _wide_look_up = (
    Operation(
        name,
        _definition,
        has_kernel=lambda have_one_width: have_one_width,
        roles=".,#->.",
        implied=("have_one_width",),
    )
    for name in ("look_up", "wide_look_up")
)
