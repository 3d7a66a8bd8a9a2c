"""Finds the formula of float operators that gives exactly the codes of an 8-bit table.

XNNPACK runs no look-up, and LiteRT's own is slow. But 256 codes can be checked one by one: a
formula serves if no value of it lies so near a tie that a runtime's last bits could decide a code.
A tiny constant, the nudge, is added to keep them as far from their ties as can be.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._types.qparams import QParams
from jaxquant.tflite._idioms import FORMULAS, IDIOMS, is_number

# A runtime's result may be off by this share of the greatest magnitude on the way: 16 last bits.
_ERROR = 2.0**-20
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"ADD": np.add, "MUL": np.multiply, "DIV": np.divide, "NEG": np.negative, "ABS": np.abs},
    **{"EXP": np.exp, "LOG": np.log, "TANH": np.tanh},
    "LOGISTIC": lambda x: (1 + np.tanh(x / 2)) / 2,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
}


def _steps(name: str, given: QParams, to: QParams) -> tuple[np.ndarray, np.ndarray]:
    """Returns the formula's result for each code in order, and a bound on its error, in steps."""
    limits = np.iinfo(given.qtype.dtype)
    codes = np.arange(limits.min, limits.max + 1) - np.rint(float(given.zero_point))
    values = {"a": (codes.astype(np.float32) * np.float32(given.scale)).astype(np.float64)}
    with np.errstate(all="ignore"):
        for result, operator, operands in IDIOMS[name][1:-2]:
            arrays = (np.float32(x) if is_number(x) else values[x] for x in operands)
            values[result] = _IN_NUMPY[operator](*arrays)
    greatest = np.maximum(abs(values["a"]), abs(values["f"]))
    # Some formulas, and some runtimes' approximations, take a difference of numbers near 1.
    greatest = greatest if name == "silu table" else np.maximum(greatest, 1)
    return values["f"] / float(to.scale), _ERROR * greatest / float(to.scale)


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
