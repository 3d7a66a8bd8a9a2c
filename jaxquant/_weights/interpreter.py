"""Runs a traced function in which views stand for some of the arrays."""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxquant._rewriting.program import Function, Program, has_sizes
from jaxquant._rewriting.rewrite import may_change, rewrite
from jaxquant._rewriting.writes.loop_indices import counters_of
from jaxquant._runtime.sharding import mesh_of, on_automatic_mesh, with_type
from jaxquant._tracing.primitives import ELEMENTWISE
from jaxquant._tracing.program import Equation, Var, equations_to
from jaxquant._weights.caches.rules import apply_to_caches, as_result, has_caches
from jaxquant._weights.control_flow import (
    CONTROL_FLOW,
    CUSTOM_DERIVATIVES,
    as_written,
    decoded_for,
    without_views,
)
from jaxquant._weights.dots import PRODUCTS, Dot, multiply
from jaxquant._weights.views.base import View, WeightView, weight_views
from jaxquant._weights.views.rules import COMBINING_RULES, VIEW_RULES
from jaxquant._weights.views.trained import Trained, as_array, view_in, with_floats
from jaxquant.ops.formats.quantized_cache import QuantizedCache


def run(
    jaxpr: Any,
    arguments: Sequence[Any],
    *,
    rewrites: bool,
    is_body: bool = False,
    scan: Equation | None = None,
) -> list[Any]:
    """Evaluates a jaxpr on arrays, views and quantized caches. No result is a view.

    With `rewrites`, attention and the updates of caches run on their kernels. The body of control
    flow keeps even a slice of a cache quantized. If it is the body of a scan, `scan` is that
    equation, which tells the rewriting what values the loop's counters take.
    """
    inputs = inputs_of(jaxpr, arguments)
    program = Program.of(jaxpr, inputs)
    if rewrites:
        if scan is not None:
            program.counters = {inputs[i]: values for i, values in counters_of(scan).items()}
        rewrite(program)
    interpreter = Interpreter(dict(zip(inputs, arguments, strict=True)), program.eqns, rewrites)
    for eqn in program.eqns:
        interpreter.execute(eqn)
    shapes = {x.shape for x in arguments if isinstance(x, QuantizedCache)}
    return [
        as_result(as_array(interpreter.read(var), var), var, interpreter.values, shapes, is_body)
        for var in program.results
    ]


def inputs_of(jaxpr: Any, arguments: Sequence[Any]) -> list[Var]:
    """Returns a tensor for each argument of a jaxpr. Views are weights, and all others vary."""
    avals = (atom.aval for atom in getattr(jaxpr, "jaxpr", jaxpr).invars)
    are_views = (isinstance(view_in(argument), View) for argument in arguments)
    return [
        Var(aval.shape, aval.dtype, varies=not is_view, weight="" if is_view else None, aval=aval)
        for aval, is_view in zip(avals, are_views, strict=True)
    ]


def _sharing_key(var: Var) -> Hashable:
    """Returns a key that is equal for tensors made from one by the same reshapes or casts."""
    eqn = var.source
    if eqn is None or eqn.name not in VIEW_RULES or len(eqn.inputs + eqn.outputs) != 2:
        return var
    return eqn.name, repr(eqn.params), _sharing_key(eqn.inputs[0])


def _may_run_early(eqn: Equation) -> bool:
    """Returns whether `eqn` only reshapes, casts or slices a weight, or computes an index."""
    return eqn.name in VIEW_RULES or (eqn.name in ELEMENTWISE and not eqn.output.is_float)


def _call_function(eqn: Equation, operands: Sequence[Any]) -> Any:
    """Computes an equation that a rewriting pass inserted, with the sharding of its output."""
    given, aval = [without_views(eqn, *pair) for pair in enumerate(operands)], eqn.output.aval
    spec = jax.P() if aval is None else aval.sharding.spec
    result = on_automatic_mesh(eqn.primitive.bind, spec, *given)
    return result if aval is None else jax.tree.map(lambda x: with_type(x, aval), result)


class Interpreter:
    """Executes equations, and keeps their results in `values`.

    Those products among `eqns` that multiply the same rows are computed together.
    """

    def __init__(
        self, values: dict[Var, Any], eqns: Sequence[Equation] = (), rewrites: bool = False
    ) -> None:
        self.values, self._done, self._rewrites = values, set[Equation](), rewrites
        # The products that read each tensor or their own cast of it, with the weight's position.
        self._products = collections.defaultdict[Hashable, list[tuple[Equation, int]]](list)
        for eqn in eqns:
            for position in (0, 1) if eqn.name == "dot_general" else ():
                self._products[_sharing_key(eqn.inputs[1 - position])].append((eqn, position))

    def read(self, var: Var) -> Any:
        return self.values.get(var, var.value)

    def execute(self, eqn: Equation) -> None:
        if eqn not in self._done:
            with mesh_of([var.aval for var in eqn.outputs]):
                self._execute(eqn)

    def _execute(self, eqn: Equation) -> None:
        operands = list(map(self.read, eqn.inputs))
        plain = list(map(view_in, operands))
        views = [i for i, operand in enumerate(plain) if isinstance(operand, View)]
        if eqn.name in CONTROL_FLOW and (views or self._looks_inside(eqn, operands)):
            run_body = functools.partial(run, rewrites=self._rewrites, is_body=True)
            if (outputs := CONTROL_FLOW[eqn.name](run_body, eqn, *operands)) is not None:
                return self._write(eqn, outputs)
        elif isinstance(eqn.primitive, Function):
            return self._write(eqn, _call_function(eqn, operands))
        elif has_caches(operands) and not views:
            if (outputs := apply_to_caches(eqn, operands)) is not None:
                return self._write(eqn, outputs)
        elif eqn.name in PRODUCTS and views:
            self._multiply(eqn, plain, views)
        elif eqn.name in VIEW_RULES and views == [0]:
            self._write_derived(eqn, VIEW_RULES[eqn.name](eqn, *plain))
        elif eqn.name in COMBINING_RULES and views:
            self._write_derived(eqn, COMBINING_RULES[eqn.name](eqn, *plain))
        if eqn not in self._done:
            self._write(eqn, as_written(eqn, *operands))

    def _looks_inside(self, eqn: Equation, operands: list[Any]) -> bool:
        """Returns whether control flow without weights has a cache, or something to rewrite."""
        if eqn.name in CUSTOM_DERIVATIVES:
            return False
        is_static = all(map(has_sizes, eqn.inputs + eqn.outputs))
        return has_caches(operands) or (self._rewrites and is_static and may_change(eqn.params))

    def _write(self, eqn: Equation, outputs: Any) -> None:
        self._done.add(eqn)
        several = eqn.primitive.multiple_results
        self.values.update(zip(eqn.outputs, outputs if several else [outputs], strict=True))

    def _write_derived(self, eqn: Equation, outputs: Any) -> None:
        """Stores the outputs of a rule on views, unless it gave None.

        In training, they get the derivative of the same equation on the float weights.
        """
        if outputs is None:
            return
        if isinstance(outputs, jax.Array):
            outputs = with_type(outputs, eqn.output.aval)
        operands = list(map(self.read, eqn.inputs))
        if any(isinstance(operand, Trained) for operand in operands):
            # The derivatives in all other operands have already passed through the views.
            held = (
                x.floats if isinstance(x, Trained) else jax.lax.stop_gradient(as_array(x, var))
                for x, var in zip(operands, eqn.inputs, strict=True)
            )
            floats = as_written(eqn, *held)
            several = eqn.primitive.multiple_results
            outputs = (
                list(map(with_floats, outputs, floats)) if several else with_floats(outputs, floats)
            )
        self._write(eqn, outputs)

    def _multiply(self, eqn: Equation, operands: list[Any], views: list[int]) -> None:
        """Computes a product and later ones of the same rows, if a kernel fits."""
        if len(views) > 1 and all(isinstance(operands[i], WeightView) for i in views):
            return
        position = max(views, key=lambda i: math.prod(operands[i].shape))
        if position > 1:
            return
        dots = [Dot(eqn, position, operands[position], operands[2:])]
        for other, own in self._products[_sharing_key(eqn.inputs[1 - position])]:
            if other is not eqn and other not in self._done and eqn.name == other.name:
                view = view_in(self._read_early(other.inputs[own]))
                has_rows = (
                    isinstance(view, View) and self._read_early(other.inputs[1 - own]) is not None
                )
                if has_rows and len(views) == 1:
                    dots.append(Dot(other, own, view, ()))
        for dot in dots:
            for view in weight_views(dot.view):
                view.note(dot.eqn, is_decoded=False)
        rows = decoded_for(eqn, 1 - position, operands[1 - position])
        for dot, result in zip(dots, multiply(rows, dots), strict=True):
            self._write_derived(dot.eqn, result)

    def _read_early(self, var: Var) -> Any:
        """Computes `var` ahead of its turn, or returns None if an equation may not run early."""
        pending = equations_to([var], self.values.__contains__)
        if not all(map(_may_run_early, pending)):
            return None
        for eqn in pending:
            self.execute(eqn)
        return self.read(var)
