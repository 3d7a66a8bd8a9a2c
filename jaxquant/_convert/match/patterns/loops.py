"""This module matches `lax.scan`, as a loop of layers if its steps are alike, or else unrolled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxquant._convert.match.builder import Layout, Nodes, laid_out, plain_layout
from jaxquant._convert.nodes import Node, Read
from jaxquant._tracing.deriving import copy_of, jaxpr_of
from jaxquant._tracing.primitives import long_axes, scan_counts
from jaxquant._tracing.program import Equation, Var, equations_to, flatten, inline
from jaxquant._tracing.routine import operands_of

# A scan that cannot be a loop, as over stacked weights, runs in float if it is longer than this.
_MAX_UNROLLED = 128
ApplyPatterns = Callable[[Nodes, Sequence[Equation], bool], None]


class _Scan(NamedTuple):
    eqn: Equation
    fixed: int  # the number of operands that are the same at every time step
    carries: int  # the number of carries, which come after those and before the sequences

    @property
    def body(self) -> Any:
        return self.eqn.params["jaxpr"]

    def heads(self, vary: Sequence[bool]) -> list[Var]:
        """Returns new values for the body's carries and sequence elements, varying as stated."""
        avals = self.body.in_avals[self.fixed :]
        return [Var(a.shape, a.dtype, varies=varies) for a, varies in zip(avals, vary, strict=True)]

    def varying_heads(self) -> list[bool]:
        """Returns which carries and sequences depend on the function's input at any step."""
        fixed = self.eqn.inputs[: self.fixed]
        vary = [var.varies for var in self.eqn.inputs[self.fixed :]]
        for _ in range(self.carries):
            carried = inline(self.body, fixed + self.heads(vary))[1][: self.carries]
            vary[: self.carries] = [a or y.varies for a, y in zip(vary, carried, strict=False)]
        return vary

    def unrolled(self, *operands: Any) -> list[Any]:
        start = self.fixed + self.carries
        carried, ys = list(operands[self.fixed : start]), {}
        for step in self.steps:
            elements = [x[step] for x in operands[start:]]
            results = jaxpr_as_fun(self.body)(*operands[: self.fixed], *carried, *elements)
            carried, ys[step] = results[: self.carries], results[self.carries :]
        return [*carried, *map(jnp.stack, zip(*(ys[step] for step in sorted(ys)), strict=True))]

    @property
    def steps(self) -> range:
        return range(self.eqn.params["length"])[:: -1 if self.eqn.params["reverse"] else 1]


def scan(nodes: Nodes, eqn: Equation, apply_patterns: ApplyPatterns, is_in_loop: bool) -> bool:
    found, length = _Scan(eqn, *scan_counts(eqn)), eqn.params["length"]
    if not length:
        return False
    if length > 1 and not is_in_loop and _as_loop(nodes, found, apply_patterns):
        return True
    if length > _MAX_UNROLLED:
        return False
    eqns, results = flatten(jaxpr_of(found.unrolled, eqn.inputs), _body_operands(nodes, eqn.inputs))
    apply_patterns(nodes, eqns, is_in_loop)
    for output, result in zip(eqn.outputs, results, strict=True):
        if output.users and result.varies:
            nodes.place_alike(output, result)
    return True


def _body_operands(nodes: Nodes, values: Sequence[Var]) -> list[Var]:
    """Returns copies of a scan's operands for its body, which share the originals' tensors."""
    copies = list(map(copy_of, values))
    for copy, var in zip(copies, values, strict=True):
        if var in nodes.from_inputs:
            nodes.from_inputs[copy] = nodes.from_inputs[var]
        if var.varies and not nodes.from_inputs.get(var):
            nodes.place_alike(copy, var)
    return copies


def _as_loop(nodes: Nodes, scan: _Scan, apply_patterns: ApplyPatterns) -> bool:
    """Adds the scan as a loop of layers, and returns whether that was possible.

    Each result of the body must depend on a carry or a sequence, and on none that is constant.
    """
    eqn, heads = scan.eqn, scan.heads(scan.varying_heads())
    carried = [index for index in range(scan.carries) if heads[index].varies]
    wanted = [index for index, var in enumerate(eqn.outputs) if var.users]
    trial = inline(scan.body, eqn.inputs[: scan.fixed] + heads)[1]
    for result in (trial[index] for index in {*carried, *wanted}):
        used = [var for var in operands_of(equations_to([result])) or [result] if var in heads]
        if not used or not all(var.varies for var in used):
            return False

    eqns, results = flatten(scan.body, _body_operands(nodes, eqn.inputs[: scan.fixed]) + heads)
    starts: dict[int, tuple[Node, Layout]] = {}
    for index, (head, given) in enumerate(zip(heads, eqn.inputs[scan.fixed :], strict=True)):
        if not head.varies:
            continue
        if index < scan.carries:
            layout = plain_layout(long_axes(head))
            node = nodes.give(head, layout, "carry", [nodes.arrange(given, layout), nodes.all[0]])
            starts[index] = node, layout
            if not head.is_float:
                node.dtype = node.inputs[0].dtype = head.dtype
                if not given.varies:
                    node.inputs[0].constants = functools.partial(_integers, given, layout)
        else:
            order = [axis - 1 for axis in nodes.locate(given).order if axis]
            sequence = nodes.arrange(given, _with_steps(order))
            nodes.give(head, plain_layout(order), "step", [sequence])
        if not head.is_float:
            nodes.from_inputs[head] = True
    apply_patterns(nodes, eqns, True)

    pairs: list[Node] = []
    for index, (carry, layout) in starts.items():
        pairs += carry, nodes.arrange(results[index], layout)
    orders = {index: nodes.locate(results[index]).order for index in wanted}
    collected = {i: nodes.arrange(results[i], plain_layout(order)) for i, order in orders.items()}
    options = {"length": eqn.params["length"], "reverse": eqn.params["reverse"]}
    loop = nodes.add("loop", [*pairs, *collected.values()], (1,), carries=len(starts), **options)
    loop.dtype = jnp.int32
    for index, order in orders.items():
        is_carry = index < scan.carries
        layout = plain_layout(order) if is_carry else _with_steps(order)
        step = scan.steps[-1] if is_carry else None
        nodes.give(eqn.outputs[index], layout, "collect", [collected[index], loop], index=step)
    return True


def _integers(var: Var, layout: Layout, read: Read) -> dict[str, Any]:
    """Returns the arrays of a constant that keeps its own dtype."""
    return {"values": laid_out(read(var), layout, var, var.dtype)}


def _with_steps(order: Sequence[int]) -> Layout:
    """Returns the layout of a sequence, given the axis order of one time step's value."""
    return plain_layout([0, *(axis + 1 for axis in order)])
