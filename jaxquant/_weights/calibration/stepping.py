"""Runs a function one equation at a time, so that its weights can change between two products."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxquant._tracing.program import Var, flatten
from jaxquant._weights.calibration.observed import ObservedWeight
from jaxquant._weights.call import FlatCall
from jaxquant._weights.control_flow import CONTROL_FLOW
from jaxquant._weights.interpreter import Interpreter, inputs_of

# One matrix of a weight, by its index.
Matrix = tuple[ObservedWeight, int]


class UnrolledProgram:
    """The equations of a call, with its loops of known length unrolled."""

    def __init__(self, call: FlatCall, weights: Mapping[int, ObservedWeight]) -> None:
        with jax.disable_jit():
            jaxpr, _ = call.trace()
        self._views = {index: weight.view() for index, weight in weights.items()}
        self._inputs = inputs_of(jaxpr, call.operands(self._views))
        self.eqns, _ = flatten(jaxpr, self._inputs)
        self.last_readers = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.inputs}
        # For each equation, the matrices that it may multiply.
        self.reached: list[list[Matrix]] = []
        arrays = {i: leaf for i, leaf in call.traced.items() if i not in weights}
        jax.eval_shape(lambda given: self._find_products(call.with_leaves(given), weights), arrays)
        # For each matrix, where those equations stand.
        self.places: dict[Matrix, list[int]] = {}
        for place, matrices in enumerate(self.reached):
            for matrix in matrices:
                self.places.setdefault(matrix, []).append(place)

    def start(self, call: FlatCall) -> "Run":
        return Run(self, dict(zip(self._inputs, call.operands(self._views), strict=True)))

    def _find_products(self, call: FlatCall, weights: Mapping[int, ObservedWeight]) -> None:
        run, distinct = self.start(call), list(dict.fromkeys(weights.values()))
        for eqn in self.eqns:
            # Known indices are computed, since they say which layer of a stack is read.
            if not (eqn.varying or eqn.name in CONTROL_FLOW):
                with jax.ensure_compile_time_eval():
                    run.step()
            else:
                run.step()
            self.reached.append([(x, i) for x in distinct for i in sorted(x.reached)])
            for weight in {weight for weight, _ in self.reached[-1]}:
                weight.reached.clear()
                weight.forget_floats()


class Run:
    """The state of a program on one batch. It holds only the tensors that are still needed."""

    def __init__(self, program: UnrolledProgram, values: dict[Var, Any], position: int = 0) -> None:
        self.program, self._values, self.position = program, values, position

    def fork(self) -> "Run":
        return Run(self.program, dict(self._values), self.position)

    def step(self) -> None:
        eqn = self.program.eqns[self.position]
        Interpreter(self._values).execute(eqn)
        for var in (*eqn.inputs, *eqn.outputs):
            if self.program.last_readers.get(var, 0) <= self.position:
                self._values.pop(var, None)
        self.position += 1

    def run_to(self, position: int) -> None:
        while self.position < position:
            self.step()


def start_runs(calls: list[FlatCall], weights: Mapping[int, ObservedWeight]) -> list[Run]:
    """Returns a run for each call. Calls that differ only in their arrays' values share a trace."""
    programs: dict[Any, UnrolledProgram] = {}
    runs = []
    for call in calls:
        if call.signature not in programs:
            programs[call.signature] = UnrolledProgram(call, weights)
        runs.append(programs[call.signature].start(call))
    return runs
