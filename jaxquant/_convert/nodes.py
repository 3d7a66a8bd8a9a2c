"""Layers that are still in float, and how the function's values lie in their tensors.

The function is traced for one example. Every node's tensor has the examples on axis 0, so the
nodes serve any batch. Reshapes and transposes are only noted, and become nodes when a layer needs
another layout.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Step, Var, steps_to
from jaxquant._types.qparams import Shape

# For each axis of a tensor, the axes of a value that are merged into it.
Layout = list[tuple[int, ...]]
Read = Callable[[Var], jax.Array]
# How near to a named activation a function must be: within 1e-6, which no code tells apart unless
# the values are tiny; as near as float32 allows; or only where the first release looked.
Reading = Literal["usual", "exact", "first release"]


@dataclasses.dataclass(frozen=True)
class Form:
    """What a node computes, apart from its arrays. Nodes of one form share their compiled code."""

    kind: str
    options: tuple[tuple[str, Any], ...]
    stops_gradient: bool
    runs_in_float: bool
    gives_codes: bool

    @property
    def has_integer_weights(self) -> bool:
        return KINDS[self.kind].has_weights and not self.runs_in_float

    def before_clamp(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> Any:
        options = {name: value for name, value in self.options if name != "activation"}
        in_float = KINDS[self.kind].in_float
        assert in_float is not None
        result = in_float(*xs, **constants, **options)
        return jax.lax.stop_gradient(result) if self.stops_gradient else result

    def clamp(self, x: jax.Array) -> jax.Array:
        return clamp(x, dict(self.options).get("activation"))

    def __call__(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> Any:
        """Computes in float. Several results come as a tuple."""
        return self.clamp(self.before_clamp(constants, xs))


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A layer whose constants are still floats, and whose scales are not chosen."""

    kind: str
    inputs: Sequence["Node"]
    shape: Shape
    options: dict[str, Any]
    constants: Callable[[Read], dict[str, Any]] | None = None  # its float arrays
    name: str = ""  # a wish, until the plan makes it unique
    first_name: str | None = ""  # its name in the first release, or None if that had no such node
    dtype: Any = np.float32
    value: tuple[Var, tuple[int, ...]] | None = None  # of fn, and the order of its axes here
    slack: float = 0  # by how much the kind that it was taken for may differ from that value
    dropout: Step | None = None  # that it ends in, whose gain widens its range

    stops_gradient: bool = False
    is_affine: bool = False  # a depthwise layer that holds only gains and offsets
    has_scale: bool = True  # False if only float nodes read it, or if it takes its input's
    is_exact: bool = False  # it holds numbers that fn takes as integers, or others beside them
    is_unrounded: bool = False  # a later node of its epilogue rounds for it

    # These two are known once the scales are.
    runs_in_float: bool = False
    gives_codes: bool = False

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def record(self) -> Kind:
        return KINDS[self.kind]

    @property
    def keeps_params(self) -> bool:
        return self.record.keeps_params or (self.dropout is not None and not self.has_scale)

    @property
    def is_product(self) -> bool:
        return self.kind == "matmul" or (self.record.has_weights and not self.is_affine)

    @property
    def is_clamped(self) -> bool:
        return self.options.get("activation") is not None

    @property
    def origin(self) -> "Node":
        """The node whose parameters it has."""
        return self.inputs[0].origin if self.keeps_params and not self.is_exact else self

    @property
    def form(self) -> Form:
        options = tuple(self.options.items())
        return Form(self.kind, options, self.stops_gradient, self.runs_in_float, self.gives_codes)


def walk(
    nodes: Sequence[Node], compute: Callable[[Node, list[Any]], Sequence[Any]]
) -> Iterator[tuple[Node, Any]]:
    """Gives each node's tensor, and keeps none longer than it is needed.

    `compute(node, inputs)` gives all results of a node.
    """
    last_reader = {source.name: node for node in nodes for source in node.inputs}
    found: dict[str, Sequence[Any]] = {}
    for node in nodes:
        if node.kind == "result":
            found[node.name] = found[node.inputs[0].name][node.options["index"] :]
        else:
            found[node.name] = compute(node, [found[source.name][0] for source in node.inputs])
        yield node, found[node.name][0]
        for source in node.inputs:
            if last_reader[source.name] is node:
                found.pop(source.name, None)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """They include `nodes`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    return found


def before_products(nodes: Sequence[Node]) -> set[Node]:
    """Those that only prepare the inputs, since no product leads to them."""
    found: set[Node] = set()
    for node in nodes:
        if not node.is_product and found.issuperset(node.inputs):
            found.add(node)
    return found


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


def laid_out(array: jax.Array, layout: Layout, var: Var) -> jax.Array:
    """The value of `var` as float32."""
    named = [axis for group in layout for axis in group if var.shape]
    order = named + [axis for axis in range(len(var.shape)) if axis not in named]
    return jnp.transpose(array, order).reshape(shape_in(layout, var)).astype(np.float32)


class Nodes:
    """What the patterns build. A varying value that no pattern has placed is left in float."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.all: list[Node] = []
        self.in_float: dict[Var, Node] = {}  # their steps are filled in after the last pattern
        self.taken: set[Step] = set()
        self.reasons: dict[Step, str] = {}  # why a step is in float, if not for its primitive
        self._places: dict[Var, Place] = {}

    def add(self, kind: str, inputs: Sequence[Node], shape: Shape, /, **options: Any) -> Node:
        self.all.append(Node(kind, inputs, shape, options))
        return self.all[-1]

    def place(self, var: Var, node: Node, layout: Layout) -> None:
        self._places[var] = Place(node, order := order_in(layout, var))
        node.value = node.value or (var, tuple(order))

    def give(
        self, var: Var, layout: Layout, kind: str, inputs: Sequence[Node], /, **options: Any
    ) -> Node:
        """Adds the node whose tensor holds `var`."""
        node = self.add(kind, inputs, shape_in(layout, var), **options)
        self.place(var, node, layout)
        return node

    def is_placed(self, var: Var) -> bool:
        return var in self._places

    def locate(self, var: Var) -> Place:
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

    def give_float(self, var: Var, kind: str = "float") -> Node:
        node = self.give(var, plain_layout(long_axes(var)), kind, [])
        node.dtype = np.float32 if var.is_float else var.dtype
        return node

    def _add_float(self, result: Var) -> None:
        steps = steps_to([result], lambda var: var in self._places or not var.varies)
        reason = next((self.reasons[step] for step in steps if step in self.reasons), "float")
        self.in_float[result] = self.give_float(result)
        self.in_float[result].first_name = f"{reason}_#"


def _has_sizes(node: Node, var: Var, order: list[int]) -> bool:
    return [size for size in node.shape if size != 1] == [var.shape[axis] for axis in order]
