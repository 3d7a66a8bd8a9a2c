"""Follows the result of a product through a softmax to a second product.

Every tensor on the way has a meaning, and every equation that reads one must give another. So a
match has no other result than its last, and anything unknown leaves the function as it was written.
"""

import dataclasses
import enum
import heapq
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxquant._rewriting.attention.steps import Step, can_fold
from jaxquant._rewriting.operands import (
    Expression,
    Labelled,
    as_operand,
    factors_of,
    key_of,
    numbered,
    unrepeated,
)
from jaxquant._rewriting.program import IDENTITIES, SLICES, is_local, keeps_elements, number_in
from jaxquant._tracing.factors import Axes, Factor, as_axes, joined, row_major, shape_of
from jaxquant._tracing.primitives import CAST, RESHAPES
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.arguments import FLOAT_DTYPES

DEPTH, WIDTH = "depth", "width"  # the roles of the axes of keys and of values that scores lack
# A weight that passes through one of these primitives still counts as a weight.
_WEIGHT_TO_WEIGHT = {*RESHAPES, *IDENTITIES, *SLICES, CAST, "transpose", "stop_gradient"}
_WEIGHT_TO_WEIGHT |= {"mul", "div", "stack", "concatenate", "gather"}


class Meaning(enum.Enum):
    """The part that a tensor plays in attention."""

    SCORES = enum.auto()
    SHIFT = enum.auto()  # A row's greatest score, which changes no weight when it is subtracted.
    IS_FINITE = enum.auto()  # whether the shift is finite
    EXPONENTIALS = enum.auto()
    TOTAL = enum.auto()
    RECIPROCAL = enum.auto()  # of the total
    LOG_TOTAL = enum.auto()
    LOG_WEIGHTS = enum.auto()
    WEIGHTS = enum.auto()
    WEIGHTED_SUM = enum.auto()  # of the values, which is yet to be divided by the total
    RESULT = enum.auto()


# These tensors have one number for each row of scores.
_ONE_PER_ROW = {
    Meaning.SHIFT,
    Meaning.IS_FINITE,
    Meaning.TOTAL,
    Meaning.RECIPROCAL,
    Meaning.LOG_TOTAL,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """What is known of a tensor that depends on the scores."""

    meaning: Meaning
    axes: Axes
    steps: tuple[Step, ...] = ()
    # The equations that made the scores and the shifts that were subtracted from them. They tell
    # whether a total belongs to some exponentials.
    history: tuple[Equation, ...] = ()
    positions: frozenset[str] = frozenset()  # the roles that count keys
    zeroes_hidden: bool = False  # whether a mask was applied again, after the exponential
    value: Labelled | None = None

    def with_meaning(self, meaning: Meaning, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, meaning=meaning, **changes)


class Match(NamedTuple):
    query: Labelled
    key: Labelled
    value: Labelled
    result: Labelled
    steps: tuple[Step, ...]
    positions: frozenset[str]
    zeroes_hidden: bool
    is_precise: bool  # whether the function asked for more than the default precision


def match_attention(product: Equation) -> Match | None:
    """Returns the attention whose scores come from `product`, if there is one."""
    if product.name != "dot_general" or not _are_activations([*product.inputs, product.output]):
        return None
    tensors = {product.output: Tensor(Meaning.SCORES, numbered(product.output).axes)}
    pending: list[tuple[int, Equation]] = []
    results, last = [], product
    while True:
        if tensors[last.output].meaning is Meaning.RESULT:
            results.append(last.output)
        else:
            for user in last.output.users:
                if user is None:
                    return None
                if (user.index, user) not in pending:
                    heapq.heappush(pending, (user.index, user))
        if not pending:
            return (
                _as_match(product, results[0], tensors[results[0]]) if len(results) == 1 else None
            )
        _, last = heapq.heappop(pending)
        if (found := _follow(last, [tensors.get(var) for var in last.inputs])) is None:
            return None
        tensors[last.output] = found


def _are_activations(tensors: Sequence[Var]) -> bool:
    """Returns whether the kernel takes these tensors. Weights are better off in a product."""
    return all(x.dtype in FLOAT_DTYPES and is_local(x) and not _is_weight(x) for x in tensors)


def _is_weight(var: Var) -> bool:
    """Returns whether a tensor is a weight that was only picked, rearranged or scaled."""
    if var.weight is None:
        return False
    if (eqn := var.source) is None:
        return True
    whole = [x for x in eqn.inputs if eqn.name not in ("mul", "div") or x.shape == var.shape]
    return eqn.name in _WEIGHT_TO_WEIGHT and any(map(_is_weight, whole[:1]))


def _as_match(product: Equation, result: Var, found: Tensor) -> Match | None:
    """Returns the match for a result, or None if the primitive cannot compute its scores."""
    operands = _operands_of(product)
    holders = [x for x in operands if any(f.role in found.positions for f in joined(x.axes))]
    scalings = (x.operand for x in found.steps if x.name in ("mul", "div") and x.operand)
    is_even = all(f.role not in found.positions for x in scalings for f in factors_of(x))
    if len(holders) != 1 or found.value is None or not (is_even and can_fold(found.steps)):
        return None
    query = operands[holders[0] is operands[0]]
    is_precise = "HIGH" in repr(product.params["precision"])
    given = found.steps, found.positions, found.zeroes_hidden, is_precise
    return Match(query, holders[0], found.value, Labelled(result, found.axes), *given)


def _operands_of(product: Equation) -> list[Labelled]:
    """Labels the operands of a product by the axes of its result, and by its depth."""
    contracted, batch = product.params["dimension_numbers"]
    of_result = list(numbered(product.output).axes)
    shared, free = of_result[: len(batch[0])], iter(of_result[len(batch[0]) :])
    depth = _fresh_axes(DEPTH, [product.inputs[0].shape[axis] for axis in contracted[0]])
    found = []
    for var, own_batch, own_depth in zip(product.inputs, batch, contracted, strict=True):
        known = dict(zip((*own_batch, *own_depth), (*shared, *depth), strict=True))
        axes = tuple(known[i] if i in known else next(free) for i in range(len(var.shape)))
        found.append(Labelled(var, axes))
    return found


def _fresh_axes(role: str, sizes: Sequence[int]) -> Axes:
    return tuple((x,) if x.size > 1 else () for x in row_major([(role, n) for n in sizes]))


def _follow(eqn: Equation, operands: list[Tensor | None]) -> Tensor | None:
    """Returns the meaning of an equation's result, or None if it has none in attention."""
    given = [x for x in operands if x is not None]
    if len(eqn.outputs) != 1 or any(x.meaning is Meaning.RESULT for x in given):
        return None
    if eqn.name == "dot_general":
        return _weigh_values(eqn, operands) if len(given) == 1 else None
    if eqn.name in ("reduce_max", "reduce_sum"):
        return _reduce(eqn, given[0])
    if len(operands) == 1:
        return _rearrange(eqn, given[0]) or _apply_unary(eqn, given[0])
    main = next((x for x in given if x.meaning not in _ONE_PER_ROW), given[-1])
    if main.meaning not in _ONE_PER_ROW and shape_of(main.axes) != eqn.output.shape:
        return None
    if len(given) == 1:
        return _with_others(eqn, main, operands.index(main))
    return _combine(eqn, operands, main) if _are_aligned(given, main) else None


def _rearrange(eqn: Equation, x: Tensor) -> Tensor | None:
    """Follows a transposition, a reshape, a broadcast or a cast, which keeps the meaning."""
    axes: Axes | None = None
    if eqn.name == "transpose":
        axes = tuple(x.axes[axis] for axis in eqn.params["permutation"])
    elif eqn.name == "broadcast_in_dim" and (x.meaning in _ONE_PER_ROW or keeps_elements(eqn)):
        places = dict(zip(eqn.params["broadcast_dimensions"], x.axes, strict=True))
        axes = tuple(places.get(axis, ()) for axis in range(len(eqn.output.shape)))
    elif eqn.name in IDENTITIES:
        axes = x.axes
    elif keeps_elements(eqn) and shape_of(x.axes) == eqn.inputs[0].shape:
        axes = as_axes(joined(x.axes), eqn.output.shape)
    elif eqn.name == CAST and eqn.output.dtype in FLOAT_DTYPES:
        axes = x.axes if x.meaning is not Meaning.IS_FINITE else None
    return None if axes is None else dataclasses.replace(x, axes=axes)


_UNARY_MEANINGS = {
    ("exp", Meaning.SCORES): Meaning.EXPONENTIALS,
    ("exp", Meaning.LOG_WEIGHTS): Meaning.WEIGHTS,
    ("stop_gradient", Meaning.SHIFT): Meaning.SHIFT,
    ("is_finite", Meaning.SHIFT): Meaning.IS_FINITE,
    ("abs", Meaning.TOTAL): Meaning.TOTAL,
    ("log", Meaning.TOTAL): Meaning.LOG_TOTAL,
}


def _apply_unary(eqn: Equation, x: Tensor) -> Tensor | None:
    if eqn.name == "tanh":
        return _with_step(eqn, x, Step("tanh"))
    if (eqn.name, x.meaning, eqn.params.get("y")) == ("integer_pow", Meaning.TOTAL, -1):
        return x.with_meaning(Meaning.RECIPROCAL)
    meaning = _UNARY_MEANINGS.get((eqn.name, x.meaning))
    return meaning and x.with_meaning(meaning)


def _with_step(eqn: Equation, x: Tensor, step: Step) -> Tensor | None:
    """Adds a step to the scores. After their shift, only scaling and adding are allowed."""
    is_linear = not step.hides and step.name != "tanh"
    if x.meaning is not Meaning.SCORES or (x.positions and not is_linear):
        return None
    return dataclasses.replace(x, steps=(*x.steps, step), history=(*x.history, eqn))


def _reduce(eqn: Equation, x: Tensor) -> Tensor | None:
    kept = tuple(own for axis, own in enumerate(x.axes) if axis not in eqn.params["axes"])
    roles = _whole_roles([x.axes[axis] for axis in eqn.params["axes"]], kept, x)
    if roles and (eqn.name, x.meaning) == ("reduce_max", Meaning.SCORES):
        return Tensor(Meaning.SHIFT, kept, history=(eqn,), positions=roles)
    if roles and (eqn.name, x.meaning) == ("reduce_sum", Meaning.EXPONENTIALS):
        return x.with_meaning(Meaning.TOTAL, axes=kept, positions=roles)
    return None


def _whole_roles(taken: Sequence[Sequence[Factor]], kept: Axes, x: Tensor) -> frozenset[str]:
    """Returns the roles of the axes that are reduced, if those can count the keys of `x`."""
    roles = frozenset(factor.role for factor in joined(taken))
    is_whole = all(factor.role not in roles for factor in joined(kept))
    return roles if is_whole and x.positions in (roles, frozenset()) else frozenset()


def _with_others(eqn: Equation, x: Tensor, place: int) -> Tensor | None:
    """Follows an elementwise equation whose other operands do not depend on the scores."""

    def operand(index: int) -> Expression:
        return unrepeated(as_operand(eqn.inputs[index], x.axes))

    if eqn.name == "select_n" and len(eqn.inputs) == 3 and place > 0:
        if x.meaning in _ONE_PER_ROW or eqn.inputs[0].dtype != bool:
            return None
        step = Step.of("where" if place == 2 else "where_not", operand(0), eqn.inputs[3 - place])
        return _with_step(eqn, x, step) or _masked_again(x, step)
    if len(eqn.inputs) != 2:
        return None
    other = eqn.inputs[1 - place]
    if x.meaning is Meaning.SHIFT:
        return x if eqn.name == "max" and number_in(other) == -math.inf else None
    if (eqn.name, x.meaning, place) == ("div", Meaning.TOTAL, 1):
        return x.with_meaning(Meaning.RECIPROCAL) if number_in(other) == 1 else None
    is_step = eqn.name in ("mul", "add") or (eqn.name in ("div", "sub") and place == 0)
    if is_step and x.meaning is Meaning.SCORES:
        return _with_step(eqn, x, Step.of(eqn.name, operand(1 - place), other))
    return None


def _masked_again(x: Tensor, step: Step) -> Tensor | None:
    """Follows a second use of the only mask, which zeroes the weights of the hidden keys.

    That changes only a row in which every key is hidden.
    """

    def identity(step: Step) -> Hashable:
        return step.name, step.operand and key_of(step.operand)

    masks = {identity(own) for own in x.steps if own.hides}
    is_weight = x.meaning in (Meaning.EXPONENTIALS, Meaning.WEIGHTS)
    fits = is_weight and step.number == 0 and masks == {identity(step)} and x.steps[-1].hides
    return dataclasses.replace(x, zeroes_hidden=True) if fits else None


def _are_aligned(given: Sequence[Tensor], main: Tensor) -> bool:
    """Returns whether each tensor has the axes of `main`, but for those of keys and values."""
    roles = {x.positions for x in given if x.positions}

    def of_rows(x: Tensor) -> Axes:
        others = {WIDTH}.union(*roles)
        return tuple(() if all(f.role in others for f in own) else own for own in x.axes)

    return len(roles) == 1 and all(
        of_rows(x) == of_rows(main) or not (x.axes or any(of_rows(main))) for x in given
    )


def _subtract(eqn: Equation, a: Tensor, b: Tensor) -> Tensor | None:
    if (a.meaning, b.meaning) == (Meaning.SCORES, Meaning.SHIFT):
        return dataclasses.replace(a, history=a.history + b.history, positions=b.positions)
    if (a.meaning, b.meaning) == (Meaning.SCORES, Meaning.LOG_TOTAL) and a.history == b.history:
        return a.with_meaning(Meaning.LOG_WEIGHTS, positions=b.positions)
    return None


def _add(eqn: Equation, a: Tensor, b: Tensor) -> Tensor | None:
    """Follows the addition by which `logsumexp` restores the shift that it subtracted."""
    total, shift = (a, b) if b.meaning is Meaning.SHIFT else (b, a)
    fits = (total.meaning, shift.meaning) == (Meaning.LOG_TOTAL, Meaning.SHIFT)
    count = len(shift.history)
    if fits and total.history[-count:] == shift.history:
        return dataclasses.replace(total, history=total.history[:-count])
    return None


def _normalize(eqn: Equation, a: Tensor, b: Tensor) -> Tensor | None:
    """Follows the division of the exponentials, or of their weighted sum, by their total."""
    a, b = (b, a) if eqn.name == "mul" and a.meaning is Meaning.RECIPROCAL else (a, b)
    wanted = Meaning.TOTAL if eqn.name == "div" else Meaning.RECIPROCAL
    meaning = {Meaning.EXPONENTIALS: Meaning.WEIGHTS, Meaning.WEIGHTED_SUM: Meaning.RESULT}
    if a.meaning not in meaning or b.meaning is not wanted or a.history != b.history:
        return None
    return a.with_meaning(meaning[a.meaning], positions=b.positions)


_BINARY_RULES: dict[str, Callable[[Equation, Tensor, Tensor], Tensor | None]] = {
    "sub": _subtract,
    "add": _add,
    "div": _normalize,
    "mul": _normalize,
}


def _combine(eqn: Equation, operands: list[Tensor | None], main: Tensor) -> Tensor | None:
    """Follows an elementwise equation of several tensors that depend on the scores."""
    meanings = [x and x.meaning for x in operands]
    if eqn.name == "select_n" and meanings == [Meaning.IS_FINITE, None, Meaning.SHIFT]:
        is_guard = number_in(eqn.inputs[1]) == 0
        return dataclasses.replace(main, history=(*main.history, eqn)) if is_guard else None
    a, b, *_ = operands
    return _BINARY_RULES[eqn.name](eqn, a, b) if eqn.name in _BINARY_RULES and a and b else None


def _weigh_values(eqn: Equation, operands: list[Tensor | None]) -> Tensor | None:
    """Follows the product of the softmax's weights, or of its exponentials, with the values."""
    place = int(operands[0] is None)
    x, var = operands[place], eqn.inputs[1 - place]
    meanings = {Meaning.WEIGHTS: Meaning.RESULT, Meaning.EXPONENTIALS: Meaning.WEIGHTED_SUM}
    if x is None or x.meaning not in meanings or not _are_activations([var, eqn.output]):
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    paired = [*batch[place], *contracted[place]]
    shared = tuple(x.axes[axis] for axis in batch[place])
    free = tuple(own for axis, own in enumerate(x.axes) if axis not in paired)
    roles = _whole_roles([x.axes[axis] for axis in contracted[place]], shared + free, x)
    known = dict(zip([*batch[1 - place], *contracted[1 - place]], paired, strict=True))
    width = _fresh_axes(WIDTH, [n for axis, n in enumerate(var.shape) if axis not in known])
    fresh = iter(width)
    axes = tuple(x.axes[known[i]] if i in known else next(fresh) for i in range(len(var.shape)))
    of_result = shared + (width + free if place else free + width)
    changes = {"axes": of_result, "positions": roles, "value": Labelled(var, axes)}
    return x.with_meaning(meanings[x.meaning], **changes) if roles else None
