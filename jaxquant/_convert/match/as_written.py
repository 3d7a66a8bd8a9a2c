"""Runs steps of the function as they are written, on the tensors of nodes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.builder import Place
from jaxquant._convert.nodes import GIVEN, Node
from jaxquant._tracing.program import Var, equations_to
from jaxquant._tracing.routine import Routine, operands_of
from jaxquant._types.qparams import Shape


class _Arranged(NamedTuple):
    """How a value of one example lies in a tensor."""

    order: tuple[int, ...]
    shape: Shape


@dataclasses.dataclass(frozen=True)
class AsWritten:
    """The function of a float node. Its routine takes the tensors, and then the constants."""

    routine: Routine
    orders: tuple[tuple[int, ...] | None, ...]  # of each tensor; None if all examples share it
    results: tuple[_Arranged, ...]

    def __call__(self, constants: Sequence[Any], tensors: Sequence[jax.Array]) -> Any:
        described = list(zip(self.routine.inputs, self.orders, strict=False))

        def of_example(*xs: jax.Array) -> list[jax.Array]:
            values = [
                x if order is None else x.transpose(np.argsort(order)).reshape(var.shape)
                for (var, order), x in zip(described, xs, strict=True)
            ]
            cast = [x.astype(var.dtype) for (var, _), x in zip(described, values, strict=True)]
            return self.routine([*cast, *constants])

        examples = [
            x if order is None else x.reshape(-1, *(var.shape[axis] for axis in order))
            for (var, order), x in zip(described, tensors, strict=True)
        ]
        found = jax.vmap(of_example, [None if o is None else 0 for o in self.orders])(*examples)
        results = tuple(map(_as_tensor, found, self.routine.results, self.results))
        return results if len(results) > 1 else results[0]


def _as_tensor(y: jax.Array, var: Var, arranged: _Arranged) -> jax.Array:
    order, shape = arranged
    short = [axis for axis in range(len(var.shape)) if axis not in order]
    y = y.transpose(0, *(axis + 1 for axis in (*order, *short))).reshape(-1, *shape[1:])
    return y.astype(np.float32) if var.is_float else y


def compute_in_float(
    node: Node,
    sources: dict[Var, Place | Node],
    constants: Sequence[Var],
    results: Sequence[tuple[Var, Sequence[int], Shape]],
) -> None:
    """Makes `node` run the steps that lead to `results`, each in that order of axes and shape.

    A source without a place is a constant node that holds the value as it is.
    """
    routine = Routine([*sources, *constants], [var for var, *_ in results])
    orders = tuple(tuple(s.order) if isinstance(s, Place) else None for s in sources.values())
    arranged = tuple(_Arranged(tuple(order), shape) for _, order, shape in results)
    node.kind, node.options = "float", {"function": AsWritten(routine, orders, arranged)}
    node.inputs = [s.node if isinstance(s, Place) else s for s in sources.values()]
    node.constants = lambda read: {"constants": list(map(read, constants))}


def as_written(graph: NodeGraph, chosen: Iterable[Node]) -> NodeGraph:
    """Makes these nodes run the function's own equations, in place of what a pattern made."""
    places: dict[Var, Place] = {}
    copies, wanted = dict[Node, Node](), set(chosen)
    for node in graph.nodes:
        copies[node] = copy = dataclasses.replace(node, inputs=[copies[x] for x in node.inputs])
        if node.value is None:
            continue
        var, order = node.value
        if node in wanted and node.kind not in GIVEN:
            read = operands_of(equations_to([var], places.__contains__))
            sources: Any = {v: places[v] for v in read if v.varies}
            compute_in_float(
                copy, sources, [v for v in read if not v.varies], [(var, order, node.shape)]
            )
        places[var] = Place(copy, list(order))
    return graph.with_nodes(copies.values(), copies)
