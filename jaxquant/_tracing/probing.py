"""Runs a few equations in NumPy, to tell what they compute however they are written."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxquant._tracing.primitives import is_reshape, unbroadcast
from jaxquant._tracing.program import Equation, Var, bind, evaluate
from jaxquant._types.arguments import is_concrete


def erf(x: np.ndarray) -> np.ndarray:
    """Computes erf, which NumPy lacks. The slow `math.erf` runs only where it is not yet ±1."""
    result, is_near = np.array(np.sign(x), np.float64), abs(x) < 6
    result[is_near] = list(map(math.erf, np.asarray(x)[is_near]))
    return result


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "exp", "log", "sqrt", "square", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "eq": np.equal, "ne": np.not_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "stop_gradient": lambda x: x,
}


class _Unknown(Exception):
    pass


def _apply_in_numpy(eqn: Equation, *operands: Any) -> Any:
    arrays, params = list(map(np.asarray, operands)), eqn.params
    if eqn.name in _IN_NUMPY and (eqn.name != "div" or eqn.output.is_float):
        return _IN_NUMPY[eqn.name](*arrays)
    match eqn.name:
        case "convert_element_type" | "copy":
            return arrays[0].astype(np.float64 if eqn.output.is_float else eqn.output.dtype)
        case "integer_pow":
            return arrays[0] ** float(params["y"])
        case "reduce_sum" | "reduce_max":
            return getattr(np, eqn.name.removeprefix("reduce_"))(arrays[0], tuple(params["axes"]))
        case "transpose":
            return arrays[0].transpose(params["permutation"])
        case "broadcast_in_dim":
            new = set(range(len(eqn.output.shape))) - set(params["broadcast_dimensions"])
            return np.broadcast_to(np.expand_dims(arrays[0], tuple(new)), eqn.output.shape)
    if is_reshape(eqn):
        return arrays[0].reshape(eqn.output.shape)
    raise _Unknown


def _evaluate_if_known(result: Var, values: dict[Var, Any], apply: Callable[..., Any]) -> Any:
    def checked(eqn: Equation, *operands: Any) -> Any:
        if not all(operand is not None and is_concrete(operand) for operand in operands):
            raise _Unknown
        return apply(eqn, *operands)

    try:
        found = evaluate(result, values, checked)
    except _Unknown:
        return None
    return np.asarray(found) if found is not None and is_concrete(found) else None


def probe(result: Var, values: dict[Var, Any]) -> np.ndarray | None:
    """Computes `result` in NumPy from `values`, to which it adds the tensors on the way.

    Returns None if `result` depends on a weight, or on a primitive that this module does not know.
    """
    with np.errstate(all="ignore"):
        found = _evaluate_if_known(result, values, _apply_in_numpy)
    return None if found is None else np.asarray(found, np.float64)


def at_once(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Runs JAX code eagerly on the CPU, even while something is being traced or lowered."""
    with jax.core.eval_context(), jax.default_device("cpu"):
        return function(*arguments, **options)


def known_array(var: Var, given: dict[Var, Any] | None = None) -> np.ndarray | None:
    """Computes `var` like `probe`, but in JAX: with any primitive, in the function's precision."""
    if not given and var.weight is not None:
        return None
    return _evaluate_if_known(var, dict(given or {}), lambda *args: at_once(bind, *args))


def known_number(var: Var) -> float | None:
    """Returns the one number that fills `var` whatever the weights and the input, or else None."""
    scalar = unbroadcast(var)
    if scalar.size != 1 or scalar.varies or (found := probe(scalar, {})) is None:
        return None
    return found.item()


def divides_by(eqn: Equation | None, total: Var, count: int) -> bool:
    """Returns whether `eqn` turns `total`, a sum of `count` elements, into their mean."""
    if eqn is None or eqn.name not in ("div", "mul") or eqn.output.shape != total.shape:
        return False
    other = eqn.inputs[1] if eqn.name == "div" or eqn.inputs[0] is total else eqn.inputs[0]
    wanted = count if eqn.name == "div" else 1 / count
    return math.isclose(known_number(other) or 0, wanted, rel_tol=1e-6)
