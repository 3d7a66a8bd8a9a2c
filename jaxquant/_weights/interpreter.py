"""Runs a traced function in which weight views stand for some of the arrays."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from jaxquant._tracing.primitives import ELEMENTWISE
from jaxquant._tracing.program import PLAIN_CALLS, Equation, Var, equations_to, inline
from jaxquant._weights.control_flow import CONTROL_FLOW, as_written
from jaxquant._weights.packed_view import multiply
from jaxquant._weights.view_rules import VIEW_RULES
from jaxquant._weights.views import Product, WeightView, decoded
from jaxquant.ops._products.block_product import MAX_PRODUCTS


def run(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr on arrays and views. Its results are always arrays."""
    avals = [atom.aval for atom in getattr(jaxpr, "jaxpr", jaxpr).invars]
    inputs = [Var(aval.shape, aval.dtype) for aval in avals]
    eqns, results = inline(jaxpr, inputs, PLAIN_CALLS)
    interpreter = _Interpreter(eqns, dict(zip(inputs, arguments, strict=True)))
    for eqn in eqns:
        interpreter.execute(eqn)
    return [decoded(interpreter.read(var)) for var in results]


def _sharing_key(var: Var) -> Hashable:
    """Returns a key that is equal for tensors made from one by the same reshapes or casts."""
    eqn = var.source
    if eqn is None or eqn.name not in VIEW_RULES or len(eqn.inputs + eqn.outputs) != 2:
        return var
    return eqn.name, repr(eqn.params), _sharing_key(eqn.inputs[0])


def _may_run_early(eqn: Equation) -> bool:
    """Returns whether `eqn` only reshapes, casts or slices a weight, or computes an index."""
    return eqn.name in VIEW_RULES or (eqn.name in ELEMENTWISE and not eqn.output.is_float)


class _Interpreter:
    def __init__(self, eqns: Sequence[Equation], values: dict[Var, Any]) -> None:
        self._values, self._done = values, set[Equation]()
        # The products that read each tensor or their own cast of it, with the weight's position.
        self._products = collections.defaultdict[Hashable, list[tuple[Equation, int]]](list)
        for eqn in eqns:
            for position in (0, 1) if eqn.name == "dot_general" else ():
                self._products[_sharing_key(eqn.inputs[1 - position])].append((eqn, position))

    def read(self, var: Var) -> Any:
        return self._values.get(var, var.value)

    def execute(self, eqn: Equation) -> None:
        if eqn in self._done:
            return
        operands, outputs = list(map(self.read, eqn.inputs)), None
        views = [i for i, operand in enumerate(operands) if isinstance(operand, WeightView)]
        if eqn.name == "dot_general" and len(views) == 1:
            outputs = self._multiply(Product(eqn, operands[views[0]], views[0]))
        elif eqn.name in VIEW_RULES and views == [0]:
            outputs = VIEW_RULES[eqn.name](eqn, *operands)
        elif eqn.name in CONTROL_FLOW and views:
            outputs = CONTROL_FLOW[eqn.name](run, eqn, *operands)
        self._write(eqn, as_written(eqn, *operands) if outputs is None else outputs)

    def _write(self, eqn: Equation, outputs: Any) -> None:
        self._done.add(eqn)
        several = eqn.primitive.multiple_results
        self._values.update(zip(eqn.outputs, outputs if several else [outputs], strict=True))

    def _multiply(self, first: Product) -> Any:
        """Computes a product and later ones of the same rows in one call, if a kernel fits."""
        if (form := first.view.kernel_form(first)) is None:
            return None
        rows, group = first.eqn.inputs[1 - first.position], [first]
        for eqn, position in self._products[_sharing_key(rows)]:
            if eqn is first.eqn or eqn in self._done or len(group) == MAX_PRODUCTS:
                continue
            view = self._read_early(eqn.inputs[position])
            other = Product(eqn, view, position)
            if isinstance(view, WeightView) and view.kernel_form(other) == form:
                group.append(other)
        result, *others = multiply(self.read(rows), group)
        for product, output in zip(group[1:], others, strict=True):
            self._write(product.eqn, output)
        return result

    def _read_early(self, var: Var) -> Any:
        """Computes `var` ahead of its turn, or returns None if an equation may not run early."""
        pending = equations_to([var], self._values.__contains__)
        if not all(map(_may_run_early, pending)):
            return None
        for eqn in pending:
            self.execute(eqn)
        return self.read(var)
