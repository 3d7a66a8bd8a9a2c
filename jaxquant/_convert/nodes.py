"""Layers that are still in float, and how the function's values lie in their tensors.

The function is traced for one example. Every node's tensor has the examples on axis 0, so the
nodes serve any batch. Reshapes and transposes are only noted, and become nodes when a layer needs
another layout.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Step, Var, evaluate, steps_to
from jaxquant._types.qparams import Shape

# For each axis of a tensor, the axes of a value that are merged into it.
Layout = list[tuple[int, ...]]
Read = Callable[[Var], jax.Array]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A layer whose constants are still floats, and whose scales are not chosen."""

    kind: str
    inputs: Sequence["Node"]
    shape: Shape
    options: dict[str, Any]
    constants: Callable[[Read], dict[str, Any]] | None = None  # its float arrays
    name: str = ""  # a wish, until the plan makes it unique
    dtype: Any = np.float32
    stops_gradient: bool = False

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def record(self) -> Kind:
        return KINDS[self.kind]

    def before_clamp(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> jax.Array:
        options = {name: value for name, value in self.options.items() if name != "activation"}
        assert self.record.in_float is not None
        result = self.record.in_float(*xs, **constants, **options)
        return jax.lax.stop_gradient(result) if self.stops_gradient else result

    def in_float(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> jax.Array:
        return clamp(self.before_clamp(constants, xs), self.options.get("activation"))


class _Place(NamedTuple):
    node: Node
    order: list[int]  # the value's long axes, from the slowest in the tensor to the fastest


def shape_in(layout: Layout, var: Var) -> Shape:
    """A scalar takes any layout."""
    return tuple(math.prod(var.shape[a] for a in group) if var.shape else 1 for group in layout)


def plain_layout(axes: Iterable[int]) -> Layout:
    return [(), *((axis,) for axis in axes)]


def laid_out(array: jax.Array, layout: Layout, var: Var) -> jax.Array:
    """The value of `var` as float32."""
    named = [axis for group in layout for axis in group if var.shape]
    order = named + [axis for axis in range(len(var.shape)) if axis not in named]
    return jnp.transpose(array, order).reshape(shape_in(layout, var)).astype(np.float32)


class Nodes:
    """What the patterns build. A varying value that no pattern has placed is left in float."""

    def __init__(self) -> None:
        self.all: list[Node] = []
        self.taken: set[Step] = set()
        self.reasons: dict[Step, str] = {}  # why a step is in float, if not for its primitive
        self._places: dict[Var, _Place] = {}

    def add(self, kind: str, inputs: Sequence[Node], shape: Shape, /, **options: Any) -> Node:
        self.all.append(Node(kind, inputs, shape, options))
        return self.all[-1]

    def place(self, var: Var, node: Node, layout: Layout) -> None:
        order = [axis for group in layout for axis in group if var.shape[axis] != 1]
        self._places[var] = _Place(node, order)

    def give(
        self, var: Var, layout: Layout, kind: str, inputs: Sequence[Node], /, **options: Any
    ) -> Node:
        """Adds the node whose tensor holds `var`."""
        node = self.add(kind, inputs, shape_in(layout, var), **options)
        self.place(var, node, layout)
        return node

    def is_placed(self, var: Var) -> bool:
        return var in self._places

    def locate(self, var: Var) -> _Place:
        if var not in self._places:
            self._add_float(var)
        return self._places[var]

    def layout(self, var: Var, with_axes: Iterable[int] = ()) -> Layout:
        """Has an axis for each long axis and each of `with_axes`. It is the tensor's if it can."""
        node, order = self.locate(var)
        if not set(with_axes) <= set(order):
            return plain_layout(sorted({*order, *with_axes}))
        if node.shape[0] != 1 or not _has_sizes(node, var, order):
            return plain_layout(order)
        axes = iter(order)
        return [() if size == 1 else (next(axes),) for size in node.shape]

    def arrange(self, var: Var, layout: Layout) -> Node:
        """A node whose tensor is `var` in that layout."""
        if not var.varies:
            node = self.add("constant", [], shape_in(layout, var))
            node.constants = lambda read: {"values": laid_out(read(var), layout, var)}
            return node
        wanted = [axis for group in layout for axis in group if axis in long_axes(var)]
        return self._reshaped(self.in_order(var, wanted), shape_in(layout, var))

    def in_order(self, var: Var, wanted: list[int]) -> Node:
        """A node whose tensor has the long axes of `var` in that order, whatever its shape."""
        node, order = self.locate(var)
        if wanted == order:
            return node
        layout = self.layout(var)
        node, moved = self._reshaped(node, shape_in(layout, var)), iter(wanted)
        axes = tuple(layout.index((next(moved),)) if group else i for i, group in enumerate(layout))
        return self.add("transpose", [node], tuple(node.shape[i] for i in axes), axes=axes)

    def _reshaped(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        reshaped = self.add("reshape", [node], shape, shape=(-1, *shape[1:]))
        reshaped.dtype = node.dtype
        return reshaped

    def _add_float(self, result: Var) -> None:
        steps = steps_to([result], lambda var: var in self._places or not var.varies)
        inner = {var for step in steps for var in step.outputs}
        outer = list(dict.fromkeys(v for step in steps for v in step.inputs if v not in inner))
        sources = {var: self._places[var] for var in outer if var.varies}
        constants = [var for var in outer if not var.varies]

        def of_example(arrays: Sequence[Any], tensors: Sequence[jax.Array]) -> jax.Array:
            values = dict(zip(constants, arrays, strict=True))
            for (var, (_, order)), x in zip(sources.items(), tensors, strict=True):
                values[var] = x.transpose(np.argsort(order)).reshape(var.shape).astype(var.dtype)
            y = evaluate(result, values).squeeze()
            return y.astype(np.float32) if result.is_float else y

        def function(arrays: Sequence[Any], tensors: Sequence[jax.Array]) -> jax.Array:
            examples = [
                x.reshape(-1, *(var.shape[axis] for axis in order))
                for (var, (_, order)), x in zip(sources.items(), tensors, strict=True)
            ]
            return jax.vmap(of_example, (None, 0))(arrays, examples)

        inputs = [place.node for place in sources.values()]
        node = self.give(
            result, plain_layout(long_axes(result)), "float", inputs, function=function
        )
        node.constants = lambda read: {"constants": list(map(read, constants))}
        node.dtype = np.float32 if result.is_float else result.dtype
        reason = next((self.reasons[step] for step in steps if step in self.reasons), "float")
        node.name = f"{reason}_#"


def _has_sizes(node: Node, var: Var, order: list[int]) -> bool:
    return [size for size in node.shape if size != 1] == [var.shape[axis] for axis in order]
