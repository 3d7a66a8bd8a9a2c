"""The graph of nodes that the passes of a conversion hand on."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxquant._convert.nodes import Node, Read, copy_nodes, walk
from jaxquant._primitives.checks import staged
from jaxquant._recipe.options import Options
from jaxquant._tracing.program import Equation, Var, evaluate
from jaxquant._tracing.reproducible import bind_reproducibly
from jaxquant._tracing.routine import call_compiled
from jaxquant._tracing.statistics import inverts_variance
from jaxquant._types.qarray import QArray

Tensors = dict[str, jax.Array]  # by the name of their node


class NodeGraph(NamedTuple):
    """The layers of `fn(weights, x)`, with the weights still to be filled in."""

    nodes: list[Any]  # The inputs come first. From the second pass on, all are TypedNodes.
    outputs: list[Any]
    options: Options
    weights: list[Var]
    structure: Any  # the tree structure of the function's result
    is_batched: bool  # If False, all of x is one example.

    def with_nodes(self, nodes: Iterable[Node], replaced: Mapping[Any, Node]) -> Self:
        """Returns a graph of these nodes, with each output mapped through `replaced`."""
        return self._replace(nodes=list(nodes), outputs=[replaced[y] for y in self.outputs])

    def reader(self, arrays: Sequence[Any]) -> Read:
        """Returns a function that computes any constant, with gradients, from these weights."""
        return _reader(dict(zip(self.weights, map(jnp.asarray, arrays), strict=True)))

    def constants(self, arrays: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Computes each node's float arrays, without gradients.

        XLA would take quadratic time to compile one program for all, and long to compile each
        equation for every new shape. So each node has a program, which nodes of one form share.
        """
        weights = dict(zip(self.weights, map(jnp.asarray, arrays), strict=True))

        def constants_of(node: Node) -> dict[str, Any]:
            if (constants := node.constants) is None:
                return {}
            if getattr(constants, "func", None) is _given:
                return constants(_reader({}))
            return call_compiled(lambda: constants(_reader(ChainMap({}, weights))))

        return {node.name: constants_of(node) for node in self.nodes}

    def with_constants(self, constants: Mapping[str, dict[str, Any]]) -> Self:
        """Returns a graph whose nodes hold these constants, and so need no weights."""
        copies = copy_nodes(self.nodes)
        for node, copy in copies.items():
            copy.constants = node.constants and functools.partial(_given, constants[node.name])
        return self.with_nodes(copies.values(), copies)._replace(weights=[])

    def tensors(self, x: Any) -> Tensors:
        """Returns each input node's tensor from `x`, with a batch axis and pixels dequantized."""
        found = {}
        for node, leaf in zip(self.nodes, jax.tree.leaves(x), strict=False):
            reals = leaf if node.pixels is None else QArray(leaf, node.pixels).dequantize()
            found[node.name] = (reals if self.is_batched else reals[None]).astype(node.dtype)
        return found

    def run_in_float(self, constants: dict[str, Any], inputs: Tensors) -> Iterator[tuple[Any, Any]]:
        """Runs the graph in float, and yields each node with its tensor."""

        def compute(node: Node, xs: list[jax.Array]) -> Any:
            if node.kind == "input":
                return [inputs[node.name]]
            return run_form(constants[node.name], xs, form=node.form)

        return ((node, results[0]) for node, results in walk(self.nodes, compute))

    def result(self, tensors: Tensors) -> Any:
        """Returns the outputs among `tensors`, in the structure of the function's result."""
        leaves = [tensors[node.name] for node in self.outputs]
        return self.structure.unflatten(leaves if self.is_batched else [y[0] for y in leaves])


def _given(constants: dict[str, Any], read: Read) -> dict[str, Any]:
    return constants


def _reader(values: MutableMapping[Var, Any]) -> Read:
    return lambda var: jnp.asarray(evaluate(var, values, _bind_constant))


@staged("form")
def run_form(constants: Any, xs: Any, *, form: Any) -> list[jax.Array]:
    """Returns the results of a node in float. Nodes of one form share the compiled code."""
    return jax.tree.leaves(form(constants, xs))


def _bind_constant(eqn: Equation, *operands: Any) -> Any:
    """Evaluates an equation, but freezes a stored variance: below zero it would make NaN."""
    return bind_reproducibly(
        eqn, *(jax.lax.stop_gradient(operands) if inverts_variance(eqn) else operands)
    )
