"""This module builds nodes, and records how the function's values lie in their tensors.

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

# A layout lists, for each axis of a tensor, the axes of a value that are merged into it.
Layout = list[tuple[int, ...]]


class Place(NamedTuple):
    """Says which node's tensor holds a value of the function, and in which order of axes."""

    node: Node
    order: list[int]  # the value's long axes (of size other than 1), outermost in the tensor first


def shape_in(layout: Layout, var: Var) -> Shape:
    """Returns the shape of the tensor that holds `var` in `layout`. A scalar fits any layout."""
    return tuple(math.prod(var.shape[a] for a in group) if var.shape else 1 for group in layout)


def order_in(layout: Layout, var: Var) -> list[int]:
    """Returns the axes of `var` that are longer than 1, in the order that `layout` gives them."""
    return [axis for group in layout for axis in group if var.shape[axis] != 1]


def plain_layout(axes: Iterable[int]) -> Layout:
    """Returns the layout that has an axis for the examples, and then each of `axes` on its own."""
    return [(), *((axis,) for axis in axes)]


def laid_out(array: jax.Array, layout: Layout, var: Var, dtype: Any = np.float32) -> jax.Array:
    """Returns `array`, which is the value of `var`, transposed and reshaped to `layout`."""
    named = [axis for group in layout for axis in group if var.shape]
    order = named + [axis for axis in range(len(var.shape)) if axis not in named]
    return jnp.transpose(array, order).reshape(shape_in(layout, var)).astype(dtype)


def stand_in(shape: Sequence[int], dtype: Any = np.float32) -> Var:
    """Returns a new value to pass between two nodes, which the function itself does not have."""
    return Var(tuple(shape), np.dtype(dtype), varies=True)


Pattern = Callable[["Nodes", Equation], bool]


class Patterns(NamedTuple):
    """A set of patterns, with the hooks and the tolerance that matching uses them with.

    Attributes:
        place_input: Records that an input's node holds its value in the given layout.
        survey: Notes what the patterns need to know of the equations before any is matched.
        candidates: Returns the patterns to try on an equation, given whether it is in a loop.
        layer_name: Returns the name for a layer, from the path of its weights without any box.
        tolerance: By how much a function may differ from the activation that it is matched to.
    """

    place_input: Callable[["Nodes", Var, Node, Layout], None]
    survey: Callable[["Nodes", Sequence[Equation]], None]
    candidates: Callable[["Nodes", Equation, bool], Sequence[Pattern]]
    layer_name: Callable[[str], str]
    tolerance: float


class Nodes:
    """The graph that the patterns are building, and what they know of the function's values.

    A value is "placed" once the tensor of some node holds it. A varying value that no pattern has
    placed is left in float, unless `place_plain` takes it.

    Attributes:
        all: Every node, in the order in which it was added.
        taken: The equations that a pattern has matched together with an earlier one.
        from_inputs: The values that simple equations compute from the inputs alone, each with
            whether it depends on integers or booleans.
        compacts: The same values with size 1 on each axis along which they are only broadcast.
        as_integers: The nodes whose floats the function uses as integers.
        in_float: The float nodes, whose equations are filled in after the last pattern.
        added_masks: The equations that add a constant attention mask, which a softmax will apply.
        boxed: The paths of the weights that are the `value` of a wrapper, as in Flax NNX.
        kept_whole: The scans that are to run in float, with the names of their layers.
        reasons: Why an equation is in float, if no pattern matched it or one left it there.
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
        self.boxed: frozenset[str] = frozenset()
        self.reasons: dict[Equation, str] = {}
        self._places: dict[Var, Place] = {}

    def add(self, kind: str, inputs: Sequence[Node], shape: Shape, /, **options: Any) -> Node:
        dtype = inputs[0].dtype if KINDS[kind].keeps_params else np.float32
        self.all.append(Node(kind, inputs, shape, options, dtype=dtype))
        return self.all[-1]

    def place(self, var: Var, node: Node, layout: Layout) -> None:
        """Records that the tensor of `node` holds `var` in `layout`."""
        self._places[var] = Place(node, order := order_in(layout, var))
        if not node.value and (var.source or node.kind in GIVEN):
            node.value = var, tuple(order)

    def place_input(self, var: Var, node: Node, layout: Layout) -> None:
        self.place(var, node, layout)
        node.dtype = np.float32 if var.is_float else var.dtype

    def place_alike(self, var: Var, other: Var) -> None:
        """Records that `var` is held by the same tensor as `other`, in the same order of axes."""
        node, order = self.locate(other)
        self.place(var, node, plain_layout(order))

    def give(
        self, var: Var, layout: Layout, kind: str, inputs: Sequence[Node], /, **options: Any
    ) -> Node:
        """Adds and returns a node whose tensor holds `var` in `layout`."""
        node = self.add(kind, inputs, shape_in(layout, var), **options)
        self.place(var, node, layout)
        return node

    def is_unquantized(self, var: Var) -> bool:
        """Returns whether `var` is constant or comes from the inputs with no quantized layer."""
        return not var.varies or var in self.from_inputs

    def is_placed(self, var: Var) -> bool:
        return var in self._places

    def locate(self, var: Var) -> Place:
        """Returns the place of `var`, first adding plain or float nodes if it has none."""
        if var not in self._places and not self._place_plain(self, var):
            self._add_float(var)
        return self._places[var]

    def layout(self, var: Var, with_axes: Iterable[int] = ()) -> Layout:
        """Returns a layout of the long axes and `with_axes`, the tensor's own if possible."""
        node, order = self.locate(var)
        if not set(with_axes) <= set(order):
            return plain_layout(sorted({*order, *with_axes}))
        if node.shape[0] != 1 or not _has_sizes(node, var, order):
            return plain_layout(order)
        axes = iter(order)
        return [() if size == 1 else (next(axes),) for size in node.shape]

    def image_layout(self, var: Var, spatial: Iterable[int]) -> Layout:
        """Returns an NHWC layout with at most two `spatial` axes, the tensor's own if possible."""
        layout = self.layout(var, axes := set(spatial))
        if len(layout) == 4 and axes <= {*layout[1], *layout[2]}:
            return layout
        groups: Layout = [(), (), *(group for group in layout if set(group) & axes)]
        return [(), *groups[-2:], tuple(a for a in self.locate(var).order if a not in axes)]

    def arrange(self, var: Var, layout: Layout) -> Node:
        """Returns a node whose tensor holds `var` in `layout`."""
        if not var.varies:
            node = self.add("constant", [], shape_in(layout, var))
            node.constants = lambda read: {"values": laid_out(read(var), layout, var)}
            return node
        wanted = [axis for group in layout for axis in group if axis in long_axes(var)]
        return self._reshaped(self.in_order(var, wanted), shape_in(layout, var))

    def in_order(self, var: Var, wanted: list[int]) -> Node:
        """Returns a node of any shape whose tensor has the long axes of `var` in that order."""
        node, order = self.locate(var)
        if wanted == order:
            return node
        layout = self.layout(var)
        node, queue = self._reshaped(node, shape_in(layout, var)), iter(wanted)
        axes = tuple(layout.index((next(queue),)) if group else i for i, group in enumerate(layout))
        return self.add("transpose", [node], tuple(node.shape[i] for i in axes), axes=axes)

    def _reshaped(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        return self.add("reshape", [node], shape, shape=(-1, *shape[1:]))

    def give_float(self, var: Var, kind: str = "float") -> Node:
        """Adds and returns a node for `var` with no inputs yet, and with its axes in order."""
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
