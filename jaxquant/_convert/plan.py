"""The one analysis that calibrate, simulate, convert and report share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.nodes import Layout, Node, Nodes, plain_layout
from jaxquant._convert.patterns import apply_patterns
from jaxquant._graph.names import unique_names
from jaxquant._graph.passes import without_unused
from jaxquant._graph.signature import INPUT
from jaxquant._tracing.functions import (
    Function,
    Program,
    check_function,
    path_name,
    trace,
    trace_if_batched,
)
from jaxquant._tracing.program import Var, evaluate
from jaxquant._tracing.reproducible import bind_reproducibly


class Plan(NamedTuple):
    """The layers of `fn(weights, x)`, with the weights still to be filled in."""

    nodes: list[Node]  # inputs first
    outputs: list[Node]
    weights: list[Var]
    structure: Any  # of the function's result
    is_batched: bool  # if not, all of x is one example

    def constants(self, arrays: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Each node's float arrays, from the arrays among the weights."""
        values = dict(zip(self.weights, map(jnp.asarray, arrays), strict=True))

        def read(var: Var) -> jax.Array:
            return jnp.asarray(evaluate(var, values, bind_reproducibly))

        return {node.name: node.constants(read) if node.constants else {} for node in self.nodes}

    def tensors(self, x: Any) -> dict[str, jax.Array]:
        """The inputs by name."""
        return {
            node.name: (leaf if self.is_batched else leaf[None]).astype(node.dtype)
            for node, leaf in zip(self.nodes, jax.tree.leaves(x), strict=False)
        }

    def run_in_float(self, constants: dict[str, Any], x: Any) -> dict[str, jax.Array]:
        """Every node's tensor."""
        found = self.tensors(x)
        for node in self.nodes[len(found) :]:
            found[node.name] = node.in_float(
                constants[node.name], [found[n.name] for n in node.inputs]
            )
        return found

    def result(self, tensors: dict[str, jax.Array]) -> Any:
        """The outputs among `tensors`, in the structure that the function gives."""
        leaves = [tensors[node.name] for node in self.outputs]
        return self.structure.unflatten(leaves if self.is_batched else [y[0] for y in leaves])

    def refuse_floats(self) -> None:
        if names := [node.name for node in self.nodes if node.kind == "float"]:
            raise ValueError(
                f"with strict=True every step of fn must have an integer layer, but these would "
                f"run in float: {', '.join(names)}"
            )


def analyse(fn: Function, weights: Any, x: Any) -> Plan:
    check_function(fn)
    if traced := _trace_one_example(fn, weights, x):
        program, layouts = traced
    else:
        program = trace(fn, weights, x)
        layouts = [plain_layout(range(len(var.shape))) for var in program.results]
    if not program.results or not all(var.varies and var.size for var in program.results):
        shapes = [var.shape for var in program.results]
        raise ValueError(f"fn must give arrays that depend on x and are not empty, got {shapes}")

    nodes = Nodes()
    for var, (path, _) in zip(program.inputs, jax.tree.leaves_with_path(x), strict=True):
        node = nodes.give(var, plain_layout(range(len(var.shape)))[bool(traced) :], "input", [])
        node.name = path_name((jax.tree_util.DictKey(INPUT), *path))
        node.dtype = np.float32 if var.is_float else var.dtype
    apply_patterns(nodes, program.steps)
    outputs = list(map(nodes.arrange, program.results, layouts))
    needed = without_unused(nodes.all, outputs, lambda node: node)
    for node, name in zip(
        needed, unique_names(n.name or f"{n.kind}_#" for n in needed), strict=True
    ):
        node.name = name
    return Plan(needed, outputs, program.weights, program.structure, bool(traced))


def _trace_one_example(fn: Function, weights: Any, x: Any) -> tuple[Program, list[Layout]] | None:
    """Also gives each result's layout. None if the shapes show no batch on axis 0."""
    one = trace_if_batched(fn, weights, x, 1)
    if one is None or (two := trace_if_batched(fn, weights, x, 2)) is None:
        return None
    layouts = []
    for single, double in zip(one.results, two.results, strict=True):
        layout = plain_layout(range(len(single.shape)))
        if single.shape and double.shape == (2 * single.shape[0], *single.shape[1:]):
            layouts.append(layout[1:])
        elif double.shape == (2, *single.shape):
            layouts.append(layout)
        else:
            return None
    return one, layouts
