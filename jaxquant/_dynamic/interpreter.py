"""Runs a traced function in which views stand for some of the arrays."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from jaxquant._dynamic.control_flow import CONTROL_FLOW, as_written
from jaxquant._dynamic.moves import MOVES
from jaxquant._dynamic.packed_view import multiply
from jaxquant._dynamic.views import Product, View, decoded
from jaxquant._tracing.primitives import ELEMENTWISE
from jaxquant._tracing.program import PLAIN_CALLS, Step, Var, inline, steps_to
from jaxquant.ops._block_product import MAX_PRODUCTS


def run(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """Gives arrays, whichever of the arguments are views."""
    avals = [atom.aval for atom in getattr(jaxpr, "jaxpr", jaxpr).invars]
    inputs = [Var(aval.shape, aval.dtype) for aval in avals]
    steps, results = inline(jaxpr, inputs, PLAIN_CALLS)
    interpreter = _Interpreter(steps, dict(zip(inputs, arguments, strict=True)))
    for step in steps:
        interpreter.execute(step)
    return [decoded(interpreter.read(var)) for var in results]


def _identity(var: Var) -> Hashable:
    """Equal for values that the same moves made of one value, as when each layer casts it."""
    step = var.source
    if step is None or step.name not in MOVES or len(step.inputs + step.outputs) != 2:
        return var
    return step.name, repr(step.params), _identity(step.inputs[0])


def _may_run_early(step: Step) -> bool:
    """Whether it moves a weight, or computes an index."""
    return step.name in MOVES or (step.name in ELEMENTWISE and not step.output.is_float)


class _Interpreter:
    def __init__(self, steps: Sequence[Step], values: dict[Var, Any]) -> None:
        self._values, self._done = values, set[Step]()
        # The products that have a value as their rows, each with the side of its other operand.
        self._products = collections.defaultdict[Hashable, list[tuple[Step, int]]](list)
        for step in steps:
            for side in (0, 1) if step.name == "dot_general" else ():
                self._products[_identity(step.inputs[1 - side])].append((step, side))

    def read(self, var: Var) -> Any:
        return self._values.get(var, var.value)

    def execute(self, step: Step) -> None:
        if step in self._done:
            return
        operands, outputs = list(map(self.read, step.inputs)), None
        views = [side for side, operand in enumerate(operands) if isinstance(operand, View)]
        if step.name == "dot_general" and len(views) == 1:
            outputs = self._multiply(Product(step, operands[views[0]], views[0]))
        elif step.name in MOVES and views == [0]:
            outputs = MOVES[step.name](step, *operands)
        elif step.name in CONTROL_FLOW and views:
            outputs = CONTROL_FLOW[step.name](run, step, *operands)
        self._write(step, as_written(step, *operands) if outputs is None else outputs)

    def _write(self, step: Step, outputs: Any) -> None:
        self._done.add(step)
        several = step.primitive.multiple_results
        self._values.update(zip(step.outputs, outputs if several else [outputs], strict=True))

    def _multiply(self, first: Product) -> Any:
        """Later products of the same rows are computed now, in the same call."""
        if (form := first.view.kernel_form(first)) is None:
            return None
        rows, group = first.step.inputs[1 - first.side], [first]
        for step, side in self._products[_identity(rows)]:
            if step is first.step or step in self._done or len(group) == MAX_PRODUCTS:
                continue
            view = self._read_early(step.inputs[side])
            if (
                isinstance(view, View)
                and view.kernel_form(other := Product(step, view, side)) == form
            ):
                group.append(other)
        result, *others = multiply(self.read(rows), group)
        for product, output in zip(group[1:], others, strict=True):
            self._write(product.step, output)
        return result

    def _read_early(self, var: Var) -> Any:
        pending = steps_to([var], self._values.__contains__)
        if not all(map(_may_run_early, pending)):
            return None
        for step in pending:
            self.execute(step)
        return self.read(var)
