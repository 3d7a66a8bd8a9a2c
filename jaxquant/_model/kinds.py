"""What each kind of layer computes, in the arithmetic of LiteRT's reference kernels.

A kind takes its inputs, and by keyword its arrays and its options. Their names are a stored format.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant import ops
from jaxquant._primitives.dequantize import dequantize
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._table import look_up


def _rounded(operator: Callable[..., Any], rounding: str) -> Callable[..., Any]:
    return lambda *inputs, **options: operator(*inputs, rounding=rounding, **options)


def _keeping_codes(operator: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator whose codes do not depend on the parameters of its result."""
    return lambda *inputs, to, **options: operator(*inputs, **options)


def _dense(x: QArray, *, w: ops.PackedWeights, flattens: bool, **options: Any) -> QArray:
    rows = ops.reshape(x, (-1, w.shape[0])) if flattens else x
    return ops.matmul(rows, w, rounding="single", **options)


def _pool(operator: Callable[..., QArray]) -> Callable[..., QArray]:
    def run(x: QArray, *, to: QParams, activation: Any = None, **options: Any) -> QArray:
        pooled = QArray(operator(x, **options).values, to)
        return pooled if activation is None else ops.clip(pooled, *activation, rounding="double")

    return run


def _pad(x: QArray, *, widths: Any, code: int | None = None) -> QArray:
    if code is not None:
        x = QArray(x.values, QParams(1, code, x.qtype.dtype))
    return ops.pad(x, widths)


def _slice(x: QArray, *, bounds: Any, shape: Any) -> QArray:
    return ops.reshape(x[tuple(slice(*triple) for triple in bounds)], shape)


def _lstm(x: QArray, *, cell: ops.QLSTM, time_major: bool) -> QArray:
    order = (1, 0, 2) if time_major else (0, 1, 2)
    return ops.transpose(cell.scan(ops.transpose(x, order))[0], order)


def _in_float(*inputs: Any, function: Any, constants: Any, to: QParams | None = None) -> Any:
    reals = [dequantize(x) if isinstance(x, QArray) else x for x in inputs]
    # The barriers make XLA compile it alike in every program.
    result = jax.lax.optimization_barrier(
        function(*jax.lax.optimization_barrier((constants, reals)))
    )
    return result if to is None else quantize(result, to)


KINDS: dict[str, Callable[..., Any]] = {
    "constant": lambda *, values, to: values,
    "quantize": lambda x, *, to: quantize(x, to, rounding="half_away"),
    "requantize": lambda x, *, to: requantize(x, to, rounding="double"),
    "dequantize": dequantize,
    "conv": _rounded(ops.conv, "double"),
    "dense": _dense,
    "matmul": _rounded(ops.matmul, "double"),
    "add": _rounded(ops.add, "double"),
    "subtract": _rounded(ops.subtract, "double"),
    "multiply": _rounded(ops.multiply, "double"),
    "prelu": _rounded(ops.prelu, "double"),
    "clip": _rounded(ops.clip, "double"),
    "leaky_relu": _rounded(ops.leaky_relu, "double"),
    "hard_swish": _rounded(ops.hard_swish, "double"),
    "sigmoid": _rounded(ops.sigmoid, "half_away"),
    "tanh": _rounded(ops.tanh, "half_away"),
    "gelu": _rounded(ops.gelu, "half_away"),
    "table": lambda x, *, table, to: look_up(x.values, table),
    "softmax": _keeping_codes(_rounded(ops.softmax, "double")),
    "max_pool": _pool(ops.max_pool),
    "avg_pool": _pool(ops.avg_pool),
    "mean": _rounded(ops.mean, "double"),
    "sum": _rounded(ops.sum, "double"),
    "max": _keeping_codes(ops.max),
    "resize": _keeping_codes(_rounded(ops.resize, "double")),
    "concatenate": lambda *xs, **options: ops.concatenate(xs, rounding="double", **options),
    "pad": _keeping_codes(_pad),
    "reshape": _keeping_codes(ops.reshape),
    "transpose": _keeping_codes(ops.transpose),
    "slice": _keeping_codes(_slice),
    "lstm": _keeping_codes(_lstm),
    "float": _in_float,
}
