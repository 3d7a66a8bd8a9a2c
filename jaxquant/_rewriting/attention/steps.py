"""The steps between the product of queries and keys and the softmax, and their folding into one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.operands import Expression
from jaxquant._rewriting.program import number_in
from jaxquant._tracing.program import Var
from jaxquant.ops._attention.primitive import FILL, Scoring

# A mask that fills in a greater score hides no key, and the kernel would be slower than XLA.
_MAX_FILL = -1000
# In float32, adding an ordinary score leaves a fill below this unchanged. The limit is a little
# above -1e9, because bfloat16 rounds that number up.
_ABSORBING_FILL = -0.99e9


class Step(NamedTuple):
    """One elementwise operation on the scores, before the softmax."""

    name: str  # "mul", "div", "add", "sub", "tanh", "where" or "where_not"
    operand: Expression | None = None
    # The operand's value if that is one known number, or the score that a mask fills in.
    number: float | None = None

    @classmethod
    def of(cls, name: str, operand: Expression, numbers: Var) -> "Step":
        return cls(name, operand, number_in(numbers))

    @property
    def hides(self) -> bool:
        return self.name.startswith("where")


def _fills(steps: Sequence[Step]) -> list[float]:
    """Returns the final score of the keys that each mask hides, or NaN if that is not known."""
    fills: list[float] = []
    for step in steps:
        number = math.nan if step.number is None else step.number
        if step.hides:
            fills.append(number)
        elif step.name in ("mul", "div"):
            factor = math.nan if number <= 0 else number if step.name == "mul" else 1 / number
            fills = [fill * factor for fill in fills]
    return fills


def _has_one_fill(steps: Sequence[Step]) -> bool:
    """Returns whether all hidden keys end with the same score."""
    first = next((i for i, step in enumerate(steps) if step.hides), len(steps))
    return len(set(_fills(steps))) <= 1 and all(x.name not in ("add", "sub") for x in steps[first:])


def can_fold(steps: Sequence[Step]) -> bool:
    """Returns whether one scale, cap, bias and mask can stand for these steps."""
    names = [step.name for step in steps]
    before_cap = names[: len(names) - 1 - names[::-1].index("tanh")] if "tanh" in names else []
    limit = _MAX_FILL if _has_one_fill(steps) else _ABSORBING_FILL
    return {*before_cap} <= {"mul", "div"} and all(fill <= limit for fill in _fills(steps))


def folded(steps: Sequence[Step], evaluate: Callable[[Expression], Any]) -> Scoring:
    """Returns the steps as one scale, cap, bias and mask. `evaluate` gives their operands."""
    factors: list[Any] = [1.0]  # the scale, and after a tanh the cap
    bias = mask = None
    for step in steps:
        if step.operand is None:
            factors.append(1.0)
        elif step.hides:
            visible = evaluate(step.operand) ^ (step.name == "where_not")
            if _has_one_fill(steps):
                mask = visible if mask is None else mask & visible
            else:
                bias = jnp.where(visible, 0 if bias is None else bias, np.float32(step.number))
        elif step.name in ("add", "sub"):
            term = evaluate(step.operand).astype(np.float32)
            term = term if step.name == "add" else -term
            bias = term if bias is None else bias + term
        else:
            by: Any = step.number or evaluate(step.operand).astype(np.float32)
            by = by if step.name == "mul" else 1 / by
            factors[-1], bias = factors[-1] * by, None if bias is None else bias * by
    with np.errstate(over="ignore"):
        fill = float(np.float32(next(iter(_fills(steps)), FILL)))
    return Scoring(factors[0], factors[1] if len(factors) > 1 else None, bias, mask, fill=fill)
