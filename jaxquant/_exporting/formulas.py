"""Finds a formula of float operators that gives exactly the codes of an 8-bit table.

Runtimes have no fast look-up, but a formula can be checked on all 256 codes. It serves if none of
its values lies so near a tie that a runtime's rounding errors could change a code. A tiny constant,
the nudge, is added to move the values as far from their ties as possible.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxquant._graph.layer import Layer, compute
from jaxquant._types.qparams import QParams


class Line(NamedTuple):
    result: str
    operator: str
    operands: list[str]


def parsed(text: str) -> list[Line]:
    """Reads lines such as "y = ADD x 1", whose operators have the names that LiteRT gives them."""
    words = (line.replace("=", "").split() for line in text.strip().splitlines())
    return [Line(result, operator, operands) for result, operator, *operands in words]


def is_number(operand: str) -> bool:
    return operand[0].isdigit()


_SOFTPLUS = """size = ABS a
    lower = NEG size
    small = EXP lower
    above = ADD small 1
    rest = LOG above
    positive = RELU a"""
# Tables that a few float operators can compute. Each formula gives `f` from `a`.
FORMULAS = {
    "silu table": "gate = LOGISTIC a \n f = MUL a gate",
    "quick gelu table": "steep = MUL a 1.702 \n gate = LOGISTIC steep \n f = MUL a gate",
    "elu table": "f = ELU a",
    "softplus table": f"{_SOFTPLUS} \n f = ADD positive rest",
    "mish table": f"{_SOFTPLUS} \n soft = ADD positive rest \n gate = TANH soft \n f = MUL a gate",
    "hard sigmoid table": "shifted = ADD a 3 \n clamped = RELU6 shifted \n f = DIV clamped 6",
    "squared relu table": "positive = RELU a \n f = MUL positive positive",
    "softsign table": "size = ABS a \n above = ADD size 1 \n f = DIV a above",
    "square table": "f = MUL a a",
    "abs table": "f = ABS a",
    "exp table": "f = EXP a",
}

# A runtime's result may be off by this share of the greatest intermediate value, which is 16 ulps.
_ERROR = 2.0**-20
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"ADD": np.add, "MUL": np.multiply, "DIV": np.divide, "NEG": np.negative, "ABS": np.abs},
    **{"EXP": np.exp, "LOG": np.log, "TANH": np.tanh},
    "LOGISTIC": lambda x: (1 + np.tanh(x / 2)) / 2,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
}


def tabulate(layer: Layer, x: Layer) -> np.ndarray:
    """Returns the codes that an elementwise layer gives for each code of its input, in order."""
    limits = np.iinfo(x.dtype)
    inputs = [(np.arange(limits.min, limits.max + 1, dtype=x.dtype), x.params)]
    results = compute(
        layer.arrays, inputs, kind=layer.kind, options=layer.options, target=layer.target
    )
    return np.asarray(results[0])


def _reals(given: QParams) -> np.ndarray:
    """Returns the real number of each code in order, as a runtime has it in float32."""
    limits = np.iinfo(given.qtype.dtype)
    codes = np.arange(limits.min, limits.max + 1) - np.rint(float(given.zero_point))
    return (codes.astype(np.float32) * np.float32(given.scale)).astype(np.float64)


def _steps(name: str, given: QParams, to: QParams) -> tuple[np.ndarray, np.ndarray]:
    """Returns the formula's result for each code in order, and a bound on its error, in steps."""
    values = {"a": _reals(given)}
    with np.errstate(all="ignore"):
        for result, operator, operands in parsed(FORMULAS[name]):
            arrays = (np.float32(x) if is_number(x) else values[x] for x in operands)
            values[result] = _IN_NUMPY[operator](*arrays)
    greatest = np.maximum(abs(values["a"]), abs(values["f"]))
    # Some formulas, and some runtimes' approximations, take a difference of numbers near 1.
    greatest = greatest if name == "silu table" else np.maximum(greatest, 1)
    return values["f"] / float(to.scale), _ERROR * greatest / float(to.scale)


def gives_table(
    function: Callable[..., Any], table: np.ndarray, given: QParams, to: QParams
) -> bool:
    """Returns whether a runtime's own operator for this function is sure to give the table."""
    results = np.asarray(function(_reals(given).astype(np.float32)), np.float64)
    if not np.isfinite(results).all():
        return False
    error = _ERROR * np.maximum(abs(results), 1)
    steps = np.rint(np.stack([results - error, results + error]) / float(to.scale))
    return bool(
        ((steps + np.rint(float(to.zero_point))).clip(to.qtype.qmin, to.qtype.qmax) == table).all()
    )


def table_of(name: str, given: QParams, to: QParams, nudge: float) -> np.ndarray:
    """Returns the codes that a formula gives for each code in order."""
    steps = np.rint(_steps(name, given, to)[0] + nudge / float(to.scale))
    return (
        (steps + np.rint(float(to.zero_point)))
        .clip(to.qtype.qmin, to.qtype.qmax)
        .astype(to.qtype.dtype)
    )


def formula_for(table: np.ndarray, given: QParams, to: QParams) -> tuple[str, np.float32] | None:
    """Returns the name of a formula and its nudge, or None if none is sure to give this table."""
    wanted = table - np.rint(float(to.zero_point))
    for name in FORMULAS:
        steps, error = _steps(name, given, to)
        if np.isfinite(steps).all() and (steps < 2**30).all():
            least = np.max(wanted - 0.5 + error - steps, where=table > to.qtype.qmin, initial=-0.5)
            most = np.min(wanted + 0.5 - error - steps, where=table < to.qtype.qmax, initial=0.5)
            if least < most:
                return name, np.float32((least + most) / 2 * float(to.scale))
    return None
