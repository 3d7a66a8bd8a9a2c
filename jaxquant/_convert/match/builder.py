"""How the function's values lie in the tensors of nodes.

The function is traced for one example. Every node's tensor has the examples on axis 0, so the
nodes serve any batch. Reshapes and transposes are only noted, and become nodes when a layer needs
another layout.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.nodes import GIVEN, Node
from jaxquant._graph.kinds import KINDS
from jaxquant._recipe.options import Options
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Equation, Var, equations_to
from jaxquant._types.qparams import Shape

# For each axis of a tensor, the axes of a value that are merged into it.
Layout = list[tuple[int, ...]]


class Place(NamedTuple):
    node: Node
    order: list[int]  # the value's long axes, from the slowest in the tensor to the fastest


def shape_in(layout: Layout, var: Var) -> Shape:
    """A scalar takes any layout."""
    return tuple(math.prod(var.shape[a] for a in group) if var.shape else 1 for group in layout)


def order_in(layout: Layout, var: Var) -> list[int]:
    return [axis for group in layout for axis in group if var.shape[axis] != 1]


def plain_layout(axes: Iterable[int]) -> Layout:
    return [(), *((axis,) for axis in axes)]


def laid_out(array: jax.Array, layout: Layout, var: Var, dtype: Any = np.float32) -> jax.Array:
    """`array` is the value of `var`."""
    named = [axis for group in layout for axis in group if var.shape]
    order = named + [axis for axis in range(len(var.shape)) if axis not in named]
    return jnp.transpose(array, order).reshape(shape_in(layout, var)).astype(dtype)


def stand_in(shape: Sequence[int], dtype: Any = np.float32) -> Var:
    """A value between two nodes that the function itself never has."""
    return Var(tuple(shape), np.dtype(dtype), varies=True)


Pattern = Callable[["Nodes", Equation], bool]


class Patterns(NamedTuple):
    """What the matching knows.

    Attributes:
        place_input: Places the value of an input in its node, which has that layout.
        survey: Notes what the patterns need to know of some equations before any is taken.
        candidates: Returns the patterns to try on an equation. It is told if that lies in a loop.
        tolerance: By how much a function may differ from the activation that it is taken for.
    """

    place_input: Callable[["Nodes", Var, Node, Layout], None]
    survey: Callable[["Nodes", Sequence[Equation]], None]
    candidates: Callable[["Nodes", Equation, bool], Sequence[Pattern]]
    tolerance: float


class Nodes:
    """What the patterns build.

    A varying value that no pattern has placed is left in float, unless `place_plain` takes it.

    Attributes:
        from_inputs: The values that simple equations make of the inputs alone. Each says whether
            integers or booleans lead to it.
        compacts: Such values without the axes that only repeat them.
        as_integers: The nodes whose floats the function takes as integers.
        in_float: The float nodes, whose equations are filled in after the last pattern.
        added_masks: The equations that add a constant mask, which belongs to the softmax after it.
        kept_whole: The scans that are to run in float, with the names of their layers.
        reasons: Why an equation is in float, if no pattern knew it or one left it there.
    """

    def __init__(
        self, options: Options, patterns: Patterns, place_plain: Callable[["Nodes", Var], bool]
    ) -> None:
        self.options, self.patterns, self._place_plain = options, patterns, place_plain
        self.from_inputs: dict[Var, bool] = {}
        self.compacts: dict[Var, Var] = {}
        self.as_integers: set[Node] = set()
        self.all: list[Node] = []
        self.in_float: dict[Var, Node] = {}
        self.taken: set[Equation] = set()
        self.added_masks: set[Equation] = set()
        self.kept_whole: dict[Equation, str] = {}
        self.reasons: dict[Equation, str] = {}
        self._places: dict[Var, Place] = {}

    def add(self, kind: str, inputs: Sequence[Node], shape: Shape, /, **options: Any) -> Node:
        dtype = inputs[0].dtype if KINDS[kind].keeps_params else np.float32
        self.all.append(Node(kind, inputs, shape, options, dtype=dtype))
        return self.all[-1]

    def place(self, var: Var, node: Node, layout: Layout) -> None:
        self._places[var] = Place(node, order := order_in(layout, var))
        if not node.value and (var.source or node.kind in GIVEN):
            node.value = var, tuple(order)

    def place_input(self, var: Var, node: Node, layout: Layout) -> None:
        self.place(var, node, layout)
        node.dtype = np.float32 if var.is_float else var.dtype

    def place_alike(self, var: Var, other: Var) -> None:
        node, order = self.locate(other)
        self.place(var, node, plain_layout(order))

    def give(
        self, var: Var, layout: Layout, kind: str, inputs: Sequence[Node], /, **options: Any
    ) -> Node:
        """Adds the node whose tensor holds `var`."""
        node = self.add(kind, inputs, shape_in(layout, var), **options)
        self.place(var, node, layout)
        return node

    def is_aside(self, var: Var) -> bool:
        """Whether no layer of codes is needed to compute it."""
        return not var.varies or var in self.from_inputs

    def is_placed(self, var: Var) -> bool:
        return var in self._places

    def locate(self, var: Var) -> Place:
        if var not in self._places and not self._place_plain(self, var):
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

    def image_layout(self, var: Var, spatial: Iterable[int]) -> Layout:
        """NHWC, with at most two axes among H and W. It is the tensor's if it can."""
        layout = self.layout(var, axes := set(spatial))
        if len(layout) == 4 and axes <= {*layout[1], *layout[2]}:
            return layout
        groups: Layout = [(), (), *(group for group in layout if set(group) & axes)]
        return [(), *groups[-2:], tuple(a for a in self.locate(var).order if a not in axes)]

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
        return self.add("reshape", [node], shape, shape=(-1, *shape[1:]))

    def give_float(self, var: Var, kind: str = "float") -> Node:
        node = self.give(var, plain_layout(long_axes(var)), kind, [])
        node.dtype = np.float32 if var.is_float else var.dtype
        return node

    def _add_float(self, result: Var) -> None:
        eqns = equations_to([result], lambda var: var in self._places or not var.varies)
        reason = next((self.reasons[eqn] for eqn in eqns if eqn in self.reasons), "float")
        self.in_float[result] = self.give_float(result)
        self.in_float[result].numbered_as = f"{reason}_#"


def _has_sizes(node: Node, var: Var, order: list[int]) -> bool:
    return [size for size in node.shape if size != 1] == [var.shape[axis] for axis in order]
