"""Evaluates a layer's constant equations, such as the rounding of a zero point, for the plan."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._tracing.probing import at_once
from jaxquant._tracing.program import Equation, Var, bind, evaluate


def _broadcast(eqn: Equation, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
    shape = eqn.output.shape
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _round(eqn: Equation, x: np.ndarray) -> Any:
    return np.round(x) if eqn.params["rounding_method"] else at_once(bind, eqn, x)


# Nearly every layer has these primitives, and XLA would compile each apart. NumPy is exact on them.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda eqn, x: x.astype(eqn.output.dtype),
    "max": lambda _, a, b: np.maximum(a, b),
    "min": lambda _, a, b: np.minimum(a, b),
    "ne": lambda _, a, b: a != b,
    "reshape": lambda eqn, x: x.transpose(eqn.params["dimensions"] or range(x.ndim)).reshape(
        eqn.output.shape
    ),
    "round": _round,
    "select_n": lambda _, which, *cases: np.choose(which.astype(np.intp), cases),
    "squeeze": lambda eqn, x: x.reshape(eqn.output.shape),
}


def value_of(var: Var, values: dict[Var, Any]) -> np.ndarray:
    def apply(eqn: Equation, *operands: Any) -> Any:
        run = _IN_NUMPY.get(eqn.name, functools.partial(at_once, bind))
        return run(eqn, *map(np.asarray, operands))

    return np.asarray(evaluate(var, values, apply), var.dtype)
