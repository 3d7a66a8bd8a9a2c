"""Stores a jaxpr as JSON that names public functions of `jax.lax`, so that it does not expire.

docs/storage.md gives the format. Values are numbered: first the inputs, and then the results of
each equation in turn.
"""

import enum
import functools
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.primitives import COPIES, ELEMENTWISE, REDUCTIONS, RESHAPES, scan_counts
from jaxquant._tracing.program import Var, flatten

BATCH = "batch"  # The name of the one symbolic size that a program may have.
_TYPES = {
    name: getattr(lax, name)
    for name in (
        *("ConvDimensionNumbers", "GatherDimensionNumbers", "ScatterDimensionNumbers"),
        *("FftType", "GatherScatterMode", "Precision", "RoundingMethod"),
    )
}


def _scan(*xs: Any, jaxpr: Any, whole: int, carries: int, **options: Any) -> list[Any]:
    def body(carry: Any, sliced: Any) -> Any:
        results = jaxpr(*xs[:whole], *carry, *sliced)
        return results[:carries], results[carries:]

    carry, ys = lax.scan(body, list(xs[whole:][:carries]), xs[whole + carries :], **options)
    return [*carry, *ys]


def _while(*xs: Any, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int) -> Any:
    of_test, rest = xs[:cond_nconsts], xs[cond_nconsts:]
    return lax.while_loop(
        lambda carry: cond_jaxpr(*of_test, *carry)[0],
        lambda carry: body_jaxpr(*rest[:body_nconsts], *carry),
        list(rest[body_nconsts:]),
    )


def _of_list(name: str) -> Callable[..., Any]:
    return lambda *xs, **options: getattr(lax, name)(xs, **options)


def _window_extreme(combine: Callable[..., Any], x: Any, **options: Any) -> Any:
    ends: Any = (False, True) if x.dtype == np.bool_ else (-np.inf, np.inf)
    if jnp.issubdtype(x.dtype, jnp.integer):
        ends = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    return lax.reduce_window(x, np.array(ends[combine is lax.min], x.dtype), combine, **options)


_COMBINING = "scatter-add", "scatter-sub", "scatter-mul", "scatter-max", "scatter-min"
_RENAMED = {"add_any", "and", "copy", "not", "or", "xor"}
_AS_NAMED = (ELEMENTWISE | REDUCTIONS | RESHAPES) - _RENAMED | {
    *("conv_general_dilated", "dot_general", "fft", "gather", "pad", "rev", "slice", "split"),
    *("tile", "top_k", "transpose", "unstack", "reduce_and", "reduce_or", "reduce_prod"),
    *("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "complex", "imag", "real"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _AS_NAMED},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "not", "xor")},
    **{name: _of_list(name) for name in ("concatenate", "sort", "stack")},
    **{name: getattr(lax, name.replace("-", "_")) for name in ("scatter", *_COMBINING)},
    "add_any": lax.add,
    "reduce_window_max": functools.partial(_window_extreme, lax.max),
    "reduce_window_min": functools.partial(_window_extreme, lax.min),
    "reduce_window_sum": lambda x, **kw: lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **kw),
    **{"scan": _scan, "while": _while, "iota": lax.broadcasted_iota},
    **dict.fromkeys(COPIES, lambda x, **_: x),
    "argmax": lambda x, axes, index_dtype: lax.argmax(x, axes[0], index_dtype),
    "argmin": lambda x, axes, index_dtype: lax.argmin(x, axes[0], index_dtype),
    "cond": lambda index, *xs, branches: lax.switch(index, branches, *xs),
    "constant": lambda data, dtype, shape: np.frombuffer(bytes.fromhex(data), dtype).reshape(shape),
    "dim_as_value": lambda dim: jnp.asarray(dim, np.int32),
    "dynamic_slice": lambda x, *starts, slice_sizes: lax.dynamic_slice(
        x, starts, slice_sizes, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
}
# These parameters are not stored, since the public function for the primitive does not take them.
_IMPLIED = ("weak_type", "update_consts", "num_consts", "num_carry", "ft_in", "ft_out")


def describe_program(jaxpr: Any) -> dict[str, Any]:
    """Returns the program as JSON data, or raises NotImplementedError if it has no such form."""
    inputs = [Var(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    eqns, results = flatten(jaxpr, inputs)
    numbers = {var: number for number, var in enumerate(inputs)}
    equations: list[list[Any]] = []

    def number_of(var: Var) -> int:
        if var not in numbers:
            array, numbers[var] = np.asarray(var.value), len(numbers)
            data = {"data": array.tobytes().hex(), "dtype": array.dtype.name, "shape": array.shape}
            equations.append(["constant", [], data])
        return numbers[var]

    for eqn in eqns:
        params = {k: v for k, v in eqn.params.items() if v is not None and k not in _IMPLIED}
        if eqn.name == "scan":
            params["whole"], params["carries"] = scan_counts(eqn)
        elif eqn.name in _COMBINING:
            params.pop("update_jaxpr", None)
        elif eqn.name == "top_k" and params.get("is_stable"):  # Older JAX lacks this option.
            del params["is_stable"]
        if eqn.name not in _FUNCTIONS or "update_jaxpr" in params:  # The latter is `at[].apply`.
            raise NotImplementedError(eqn.name)
        described = {name: _describe(value) for name, value in params.items()}
        equations.append([eqn.name, list(map(number_of, eqn.inputs)), described])
        numbers.update({var: len(numbers) + index for index, var in enumerate(eqn.outputs)})
    return {"results": list(map(number_of, results)), "equations": equations}


def _describe(value: Any) -> Any:
    if isinstance(value, tuple | enum.Enum) and (name := type(value).__name__) in _TYPES:
        return {name: value.name if isinstance(value, enum.Enum) else list(map(_describe, value))}
    if isinstance(value, tuple | list):
        return list(map(_describe, value))
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, str | int | float | np.generic):
        return np.asarray(value).item()
    if hasattr(value, "eqns"):
        return {"program": describe_program(value)}
    if multiple := re.fullmatch(rf"(?:(\d+)\*)?{BATCH}", str(value)):
        return {BATCH: int(multiple[1] or 1)}
    raise NotImplementedError(type(value).__name__)


def run_program(program: dict[str, Any], batch: Any, *inputs: Any) -> list[Any]:
    """Computes what `describe_program` described, with this size in place of the symbolic one."""

    def restore(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(restore, value)) if isinstance(value, list) else value
        ((name, data),) = value.items()
        if name == "program":
            return functools.partial(run_program, data, batch)
        if name == BATCH:
            return data * batch
        return _TYPES[name][data] if isinstance(data, str) else _TYPES[name](*restore(data))

    values = list(inputs)
    for name, operands, params in program["equations"]:
        options = {key: restore(value) for key, value in params.items()}
        results = _FUNCTIONS[name](*vary_alike([values[i] for i in operands]), **options)
        values += results if isinstance(results, list | tuple) else [results]
    return [jnp.asarray(values[number]) for number in program["results"]]
