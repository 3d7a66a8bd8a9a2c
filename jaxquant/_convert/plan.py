"""The one analysis that calibrate, simulate, convert and report share."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey

from jaxquant._convert.float_nodes import fill_float_nodes, mark_exact
from jaxquant._convert.nodes import Node, Read, Reading, ancestors, walk
from jaxquant._convert.patterns import apply_patterns
from jaxquant._convert.patterns.pixels import find_pixels
from jaxquant._convert.patterns.plain import place_plain
from jaxquant._convert.placing import Nodes, plain_layout, shape_in
from jaxquant._graph.names import unique_names
from jaxquant._graph.signature import INPUT
from jaxquant._primitives.checks import staged
from jaxquant._tracing.examples import Example
from jaxquant._tracing.functions import path_name
from jaxquant._tracing.program import Step, Var, evaluate
from jaxquant._tracing.reproducible import bind_reproducibly
from jaxquant._tracing.routine import call_compiled
from jaxquant._tracing.statistics import inverts_variance
from jaxquant._types.qarray import QArray

Tensors = dict[str, jax.Array]  # by the name of their node


class Plan(NamedTuple):
    """The layers of `fn(weights, x)`, with the weights still to be filled in."""

    nodes: list[Node]  # inputs first
    outputs: list[Node]
    weights: list[Var]
    structure: Any  # of the function's result
    is_batched: bool  # if not, all of x is one example

    def reader(self, arrays: Sequence[Any]) -> Read:
        """Gives any constant of the function, with gradients, from the arrays among the weights."""
        return _reader(dict(zip(self.weights, map(jnp.asarray, arrays), strict=True)))

    def constants(self, arrays: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Computes each node's float arrays, without gradients.

        One program for all of them would take XLA quadratic time, and one for each step would take
        it long for every new shape. So each node has its own, which nodes of one form share.
        """
        weights = dict(zip(self.weights, map(jnp.asarray, arrays), strict=True))

        def of(node: Node) -> dict[str, Any]:
            if (constants := node.constants) is None:
                return {}
            return call_compiled(lambda: constants(_reader(ChainMap({}, weights))))

        return {node.name: of(node) for node in self.nodes}

    def tensors(self, x: Any) -> Tensors:
        """Those of the inputs."""
        found = {}
        for node, leaf in zip(self.nodes, jax.tree.leaves(x), strict=False):
            reals = leaf if node.pixels is None else QArray(leaf, node.pixels).dequantize()
            found[node.name] = (reals if self.is_batched else reals[None]).astype(node.dtype)
        return found

    def run_in_float(
        self, constants: dict[str, Any], inputs: Tensors
    ) -> Iterator[tuple[Node, Any]]:
        def compute(node: Node, xs: list[jax.Array]) -> Any:
            if node.kind == "input":
                return [inputs[node.name]]
            return _in_float(constants[node.name], xs, form=node.form)

        return ((node, results[0]) for node, results in walk(self.nodes, compute))

    def result(self, tensors: Tensors) -> Any:
        """The outputs among `tensors`, in the structure that the function gives."""
        leaves = [tensors[node.name] for node in self.outputs]
        return self.structure.unflatten(leaves if self.is_batched else [y[0] for y in leaves])


def _reader(values: MutableMapping[Var, Any]) -> Read:
    return lambda var: jnp.asarray(evaluate(var, values, _bind_constant))


@staged("form")
def _in_float(constants: Any, xs: Any, *, form: Any) -> list[jax.Array]:
    return jax.tree.leaves(form(constants, xs))


def _bind_constant(step: Step, *operands: Any) -> Any:
    """A stored variance is not trained, since a step below zero would make all weights NaN."""
    return bind_reproducibly(
        step, *(jax.lax.stop_gradient(operands) if inverts_variance(step) else operands)
    )


def analyse(example: Example, x: Any, reading: Reading) -> Plan:
    program, nodes = example.program, Nodes(reading, place_plain)
    for var, (path, _) in zip(program.inputs, jax.tree.leaves_with_path(x), strict=True):
        _add_input(nodes, var, example.is_batched).name = path_name((DictKey(INPUT), *path))
    for var in example.noise:
        _add_noise(nodes, var)
    apply_patterns(nodes, program.steps)
    outputs = [
        nodes.arrange(var, plain_layout(range(len(var.shape)))[keeps_axis:])
        for var, keeps_axis in zip(program.results, example.keeps_axis, strict=True)
    ]
    fill_float_nodes(nodes)
    needed = ancestors(outputs)
    in_making = [node for node in nodes.all if node in needed or node.kind == "input"]
    _name(in_making)
    ordered = _after_their_inputs(in_making)
    mark_exact(ordered, nodes.as_integers)
    return Plan(ordered, outputs, program.weights, program.structure, example.is_batched)


def _add_input(nodes: Nodes, var: Var, is_batched: bool) -> Node:
    layout = plain_layout(range(len(var.shape)))[is_batched:]
    node = nodes.add("input", [], shape_in(layout, var))
    if not nodes.reading.first_kinds and (pixels := find_pixels(var)):
        var, layout, node.pixels = pixels.value, plain_layout(pixels.order), pixels.params
        nodes.taken.update(pixels.steps)
    nodes.place(var, node, layout)
    node.dtype = np.float32 if var.is_float else var.dtype
    if not nodes.reading.first_kinds:
        nodes.sides[var] = not var.is_float
    return node


def _add_noise(nodes: Nodes, var: Var) -> None:
    node = nodes.give_float(var, "constant")
    node.name, node.first_name, node.has_scale, node.dtype = "noise_#", None, False, var.dtype
    node.constants = lambda read: {"values": read(var).reshape(-1, *node.shape[1:])}


def _name(nodes: Sequence[Node]) -> None:
    """Integer nodes keep the names of the first release. Float nodes take numbers that are left."""
    released = [node for node in nodes if node.first_name is not None]
    wishes = (node.first_name or node.name or f"{node.kind}_#" for node in released)
    for node, name in zip(released, unique_names(wishes), strict=True):
        node.first_name = name
        node.name = node.name if node.kind in ("float", "result") else name
    taken = {node.name for node in nodes}
    for node in nodes:
        if node.name != node.first_name:
            names = (f"{node.name[:-1]}{number}" for number in itertools.count())
            node.name = next(name for name in names if name not in taken)
            taken.add(node.name)


def _after_their_inputs(nodes: Sequence[Node]) -> list[Node]:
    ordered: dict[Node, None] = {}
    pending = list(reversed(nodes))
    while pending:
        if missing := [source for source in pending[-1].inputs if source not in ordered]:
            pending += reversed(missing)
        else:
            ordered.setdefault(pending.pop())
    return list(ordered)


def refuse_floats(nodes: Sequence[Node], reason: str = "") -> None:
    if nodes:
        raise ValueError(
            f"with strict=True every step of fn must have an integer layer, but these would "
            f"run in float: {', '.join(node.name for node in nodes)}{reason}"
        )


def unmatched(plan: Plan) -> list[Node]:
    """The nodes that no pattern made."""
    return [node for node in plan.nodes if node.kind == "float" and not node.keeps_params]
