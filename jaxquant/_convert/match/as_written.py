"""This module runs equations of the function as they are written, on the tensors of nodes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.builder import Place
from jaxquant._convert.nodes import GIVEN, Node, copy_nodes
from jaxquant._tracing.program import Var, equations_to
from jaxquant._tracing.routine import Routine, operands_of
from jaxquant._types.qparams import Shape


class _ResultLayout(NamedTuple):
    """The order of a result's axes in its tensor, and the shape of that tensor."""

    order: tuple[int, ...]
    shape: Shape


@dataclasses.dataclass(frozen=True)
class AsWritten:
    """The callable of a float node. Its routine takes the tensors, and then the constants."""

    routine: Routine
    orders: tuple[tuple[int, ...] | None, ...]  # of each tensor; None if all examples share it
    results: tuple[_ResultLayout, ...]

    def __call__(self, constants: Sequence[Any], tensors: Sequence[jax.Array]) -> Any:
        inputs = list(zip(self.routine.inputs, self.orders, strict=False))

        def run_example(*xs: jax.Array) -> list[jax.Array]:
            values = [
                x if order is None else x.transpose(np.argsort(order)).reshape(var.shape)
                for (var, order), x in zip(inputs, xs, strict=True)
            ]
            cast = [x.astype(var.dtype) for (var, _), x in zip(inputs, values, strict=True)]
            return self.routine([*cast, *constants])

        examples = [
            x if order is None else x.reshape(-1, *(var.shape[axis] for axis in order))
            for (var, order), x in zip(inputs, tensors, strict=True)
        ]
        batched = jax.vmap(run_example, [None if o is None else 0 for o in self.orders])(*examples)
        results = tuple(map(_as_tensor, batched, self.routine.results, self.results))
        return results if len(results) > 1 else results[0]


def _as_tensor(y: jax.Array, var: Var, layout: _ResultLayout) -> jax.Array:
    order, shape = layout
    unit_axes = [axis for axis in range(len(var.shape)) if axis not in order]
    y = y.transpose(0, *(axis + 1 for axis in (*order, *unit_axes))).reshape(-1, *shape[1:])
    return y.astype(np.float32) if var.is_float else y


def compute_in_float(
    node: Node,
    sources: dict[Var, Place | Node],
    constants: Sequence[Var],
    results: Sequence[tuple[Var, Sequence[int], Shape]],
) -> None:
    """Makes `node` run the equations that lead to `results`, each in its axis order and shape.

    A source that is a bare node, and not a `Place`, is a constant that holds the value as it is.
    """
    routine = Routine([*sources, *constants], [var for var, *_ in results])
    orders = tuple(tuple(s.order) if isinstance(s, Place) else None for s in sources.values())
    layouts = tuple(_ResultLayout(tuple(order), shape) for _, order, shape in results)
    node.kind, node.options = "float", {"function": AsWritten(routine, orders, layouts)}
    node.inputs = [s.node if isinstance(s, Place) else s for s in sources.values()]
    node.constants = lambda read: {"constants": list(map(read, constants))}


def as_written(graph: NodeGraph, chosen: Iterable[Node]) -> NodeGraph:
    """Returns a graph in which the chosen nodes run the function's own equations in float."""
    places: dict[Var, Place] = {}
    copies, wanted = copy_nodes(graph.nodes), set(chosen)
    for node, copy in copies.items():
        if node.value is None:
            continue
        var, order = node.value
        if node in wanted and node.kind not in GIVEN:
            operands = operands_of(equations_to([var], places.__contains__))
            sources: Any = {v: places[v] for v in operands if v.varies}
            constants = [v for v in operands if not v.varies]
            compute_in_float(copy, sources, constants, [(var, order, node.shape)])
        places[var] = Place(copy, list(order))
    return graph.with_nodes(copies.values(), copies)
