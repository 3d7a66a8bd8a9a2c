"""Spells the primitives that devices have no operator for in terms of those that they have."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._tracing.deriving import copy_of
from jaxquant._tracing.probing import at_once, known_array
from jaxquant._tracing.program import Equation, new_equation

# Formula 7.1.26 of Abramowitz and Stegun gives erfc to within 1.5e-7. The highest power is first.
_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
# Nearer to zero, two terms of a Taylor series are more precise than a difference from 1.
_NEAR_ZERO = 2.0**-8


def _erfc(x: Any) -> Any:
    t, series = 1 / (1 + _ERFC_SLOPE * abs(x)), 0.0
    for term in _ERFC_SERIES:
        series = (series + term) * t
    tail = series * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _integer_power(x: Any, y: int) -> Any:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else 0 * x + 1
    root = _integer_power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _sign(x: Any) -> Any:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _expm1(x: Any) -> Any:
    return jnp.where(abs(x) < _NEAR_ZERO, x + x * x / 2, jnp.exp(x) - 1)


def _log1p(x: Any) -> Any:
    return jnp.where(abs(x) < _NEAR_ZERO, x - x * x / 2, jnp.log(1 + x))


def _truncated(x: Any) -> Any:
    return _sign(x) * jnp.floor(abs(x))


def _round_away(x: Any) -> Any:
    whole = jnp.floor(abs(x))
    return _sign(x) * (whole + (abs(x) - whole >= 0.5).astype(x.dtype))


# Each function takes the operands of a float equation, and computes it from other primitives.
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "acos": lambda x: lax.atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "acosh": lambda x: jnp.log(x + jnp.sqrt((x - 1) * (x + 1))),
    "add_any": lax.add,
    "asin": lambda x: lax.atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "asinh": lambda x: _sign(x) * _log1p(abs(x) + x * x / (1 + jnp.sqrt(x * x + 1))),
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "cbrt": lambda x: _sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "erf": lambda x: 1 - _erfc(x),
    "erfc": _erfc,
    "exp2": lambda x: jnp.exp(x * float(np.log(2))),
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "rem": lambda x, y: x - y * _truncated(x / y),
    "round": _round_away,
    "sign": _sign,
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "square": lambda x: x * x,
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
}


def _sum_over_windows(x: Any, eqn: Equation) -> Any:
    """Spells a sum over windows as an average, which is an operator, times the window's area."""
    names = "window_dimensions", "window_strides", "padding"
    window, strides, padding = (eqn.params[name] for name in names)
    padded, area = lax.pad(x, np.float32(0), [(a, b, 0) for a, b in padding]), np.prod(window)
    return (
        lax.reduce_window(padded, 0.0, lax.add, window, strides, "VALID")
        / float(area)
        * float(area)
    )


def _cumulative(x: Any, eqn: Equation) -> Any:
    """Spells a cumulative maximum, minimum or product, in steps whose distance doubles."""
    (combine, neutral), axis = _CUMULATIVE[eqn.name], eqn.params["axis"]
    for reach in (2**i for i in range((x.shape[axis] - 1).bit_length())):
        widths = [(reach * (i == axis), 0, 0) for i in range(x.ndim)]
        earlier = lax.slice_in_dim(x, 0, x.shape[axis] - reach, axis=axis)
        x = combine(x, lax.pad(earlier, np.float32(neutral), widths))
    return x


def _select(which: Any, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = jnp.where(which == number, case, result)
    return result


def _starts(eqn: Equation, indices: Any) -> Iterator[tuple[Any, int, int]]:
    """Yields a gather's start indices in the result's shape, each with its limit and stride."""
    (x, _), dims, shape = eqn.inputs, eqn.params["dimension_numbers"], eqn.output.shape
    axes = [axis for axis in range(len(shape)) if axis not in dims.offset_dims]
    for column, axis in enumerate(dims.start_index_map):
        start = lax.index_in_dim(indices.astype(np.int32), column, -1 % indices.ndim, False)
        last = x.shape[axis] - eqn.params["slice_sizes"][axis]
        yield lax.broadcast_in_dim(start, shape, axes), last, math.prod(x.shape[axis + 1 :])


def flat_indices(eqn: Equation, indices: Any) -> Any:
    """Returns the index in the flattened operand of each element that a gather takes."""
    x = eqn.inputs[0]
    numbers = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    options = eqn.params | {"mode": lax.GatherScatterMode.CLIP, "fill_value": None}
    places = at_once(eqn.primitive.bind, numbers, np.zeros(indices.shape, np.int32), **options)
    for start, last, stride in _starts(eqn, indices):
        places = jnp.minimum(jnp.maximum(start, 0), last) * stride + places
    return places.ravel()


def with_fill(eqn: Equation, picked: Any, indices: Any) -> Any:
    """Reshapes the gathered elements, and puts the fill value where an index is out of range."""
    result = picked.reshape(eqn.output.shape)
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        for start, last, _ in _starts(eqn, indices):
            result = jnp.where((start >= 0) & (start <= last), result, eqn.params["fill_value"])
    return result


def _rearrangement(eqn: Equation) -> Callable[..., Any] | None:
    """Spells an equation that copies elements to fixed places as one gather from all of them."""
    data = [i for i, var in enumerate(eqn.inputs) if var.dtype == eqn.output.dtype == np.float32]
    sizes = [eqn.inputs[index].size for index in data]
    is_flat_gather = eqn.name == "gather" and len(eqn.inputs[0].shape) == len(eqn.output.shape) == 1
    if not data or is_flat_gather or sum(sizes) > 2**24:
        return None
    numbers = np.split(np.arange(sum(sizes), dtype=np.float32), np.cumsum(sizes)[:-1])
    copies = list(map(copy_of, eqn.inputs))  # These keep two uses of one value apart.
    given = {copies[i]: x.reshape(copies[i].shape) for i, x in zip(data, numbers, strict=True)}
    places = known_array(new_equation(eqn.primitive, eqn.params, copies, eqn.outputs).output, given)
    if places is None or np.isnan(places).any():
        return None

    def spelling(*operands: Any) -> Any:
        row = jnp.concatenate([operands[index].ravel() for index in data])
        dims = lax.GatherDimensionNumbers((), (0,), (0,))
        indices = places.astype(np.int32).reshape(-1, 1)
        return lax.gather(row, indices, dims, (1,), mode="clip").reshape(places.shape)

    return spelling


# These map a scatter or a cumulative primitive to its operation and that operation's identity.
_UPDATES: dict[str, tuple[Callable[..., Any], float]] = {
    "scatter-add": (lax.add, 0),
    "scatter-sub": (lax.sub, 0),
    "scatter-mul": (lax.mul, 1),
    "scatter-max": (lax.max, -np.inf),
    "scatter-min": (lax.min, np.inf),
}
_CUMULATIVE = {"cumprod": (lax.mul, 1), "cummax": (lax.max, -np.inf), "cummin": (lax.min, np.inf)}


def _has_unique_indices(eqn: Equation) -> bool:
    """Returns whether a scatter is known to update no place twice."""
    if eqn.params["unique_indices"] or (indices := known_array(eqn.inputs[1])) is None:
        return eqn.params["unique_indices"]
    x, _, updates = (np.ones(var.shape, np.float32) for var in eqn.inputs)
    options = {name: eqn.params[name] for name in ("dimension_numbers", "mode")}
    return bool(at_once(lambda: lax.scatter_add(0 * x, indices, updates, **options).max() <= 1))


def spelling_of(eqn: Equation) -> Callable[..., Any] | None:
    """Returns a function of the equation's operands that gives its result by other primitives."""
    x = eqn.inputs[0]
    if eqn.name in ("dynamic_update_slice", "gather", "pad", "scatter"):
        return _rearrangement(eqn)
    if eqn.name in _UPDATES and _has_unique_indices(eqn):
        combine, neutral = _UPDATES[eqn.name]
        options = {"dimension_numbers": eqn.params["dimension_numbers"], "mode": eqn.params["mode"]}
        return lambda x, at, y: combine(x, lax.scatter(jnp.full_like(x, neutral), at, y, **options))
    if eqn.name.startswith("cum") and eqn.params["reverse"]:
        axis, forward = eqn.params["axis"], getattr(lax, eqn.name)
        return lambda x: jnp.flip(forward(jnp.flip(x, axis), axis), axis)
    if eqn.name in _CUMULATIVE and x.dtype == np.float32:
        return lambda x: _cumulative(x, eqn)
    if eqn.name == "reduce_window_min" and x.dtype == np.float32:
        return lambda x: -lax.reduce_window(-x, -np.inf, lax.max, **eqn.params)
    if eqn.name == "select_n" and x.dtype != bool:
        return _select
    if eqn.name == "xor" and x.dtype == bool:
        return lambda a, b: (a | b) & ~(a & b)
    if eqn.name == "reduce_window_sum" and x.dtype == np.float32:
        is_plain = {*eqn.params["base_dilation"], *eqn.params["window_dilation"]} == {1}
        is_flat = sum(size > 1 for size in eqn.params["window_dimensions"]) <= 2
        return (lambda x: _sum_over_windows(x, eqn)) if is_plain and is_flat else None
    if eqn.name not in _SPELLINGS or not x.is_float:
        return None
    options = {"y": eqn.params["y"]} if eqn.name == "integer_pow" else {}
    return lambda *operands: _SPELLINGS[eqn.name](*operands, **options)
