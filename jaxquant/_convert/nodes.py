"""Layers that are still in float, and how the function's values lie in their tensors.

The function is traced for one example. Every node's tensor has the examples on axis 0, so the
nodes serve any batch. Reshapes and transposes are only noted, and become nodes when a layer needs
another layout.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import REFERENCE, Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._graph.loops import HEADS, Loop, Results, run_loop, with_loops
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Step, Var, steps_to
from jaxquant._types.qparams import QParams, Shape

# For each axis of a tensor, the axes of a value that are merged into it.
Layout = list[tuple[int, ...]]
Read = Callable[[Var], jax.Array]
GIVEN = ("input", *HEADS)  # the kinds whose values no step of the function computes


class Reading(NamedTuple):
    """The choices in reading a function that its steps alone do not settle."""

    # An activation must be as near to a named one as float32 allows. Otherwise 1e-6 will do, which
    # no code tells apart unless the values are tiny.
    exact_activations: bool = False
    mask_inputs: bool = False  # an input that is added before a softmax is a mask
    first_kinds: bool = False  # only the kinds of layer that the first release made
    first_release: bool = False  # and also its mistakes, and so its scales


@dataclasses.dataclass(frozen=True)
class Form:
    """What a node computes, apart from its arrays. Nodes of one form share their compiled code."""

    kind: str
    options: tuple[tuple[str, Any], ...]
    stops_gradient: bool
    runs_in_float: bool
    gives_codes: bool
    target: str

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
    is_plain: bool = False  # it neither reads nor gives codes
    is_silu: bool = False  # a table that two operators of an NPU can stand for
    pixels: QParams | None = None  # of an input of bytes, which are its codes
    has_params_of: str | None = None  # the name of a carry that it replaces

    # These are known once the scales are.
    target: str = REFERENCE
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
    def is_norm(self) -> bool:
        return self.kind in ("layer_norm", "rms_norm")

    @property
    def is_clamped(self) -> bool:
        return self.options.get("activation") is not None

    @property
    def mask(self) -> "Node | None":
        return self.inputs[1] if self.kind == "softmax" and len(self.inputs) > 1 else None

    @property
    def operands(self) -> Sequence["Node"]:
        """The inputs that it computes with, but for a mask. The others only frame a loop."""
        if self.kind in ("carry", "collect", "softmax"):
            return self.inputs[:1]
        return () if self.kind == "loop" else self.inputs

    @property
    def origin(self) -> "Node":
        """The node whose parameters it has."""
        is_kept = (self.keeps_params and not self.is_exact) or self.kind == "quantize"
        return self.inputs[0].origin if is_kept else self

    @property
    def form(self) -> Form:
        flags = self.stops_gradient, self.runs_in_float, self.gives_codes
        return Form(self.kind, tuple(self.options.items()), *flags, self.target)


def walk(
    nodes: Sequence[Node],
    compute: Callable[[Node, list[Any]], Sequence[Any]],
    is_eager: bool = True,
) -> Iterator[tuple[Node, Sequence[Any]]]:
    """Gives each node's results, which are `compute(node, inputs)`, and keeps none for too long.

    Those of a node in a loop have all its steps along axis 1.
    """

    def advance(run: Sequence[Node], found: Results) -> Results:
        for node in run:
            if node.kind == "result":
                found[node.name] = found[node.inputs[0].name][node.options["index"] :]
            else:
                found[node.name] = compute(node, [found[source.name][0] for source in node.inputs])
        return found

    items = with_loops(nodes)
    runs = [item.body if isinstance(item, Loop) else [item] for item in items]
    last_reader = {x.name: run for run in runs for node in run for x in node.inputs}
    found: Results = {}
    for item, run in zip(items, runs, strict=True):
        if isinstance(item, Loop):
            inner = functools.partial(advance, item.inner)
            found |= run_loop(item, advance(item.heads("carry"), found), inner, is_eager=is_eager)
        else:
            advance(run, found)
        yield from ((node, found[node.name]) for node in run)
        for source in (x for node in run for x in node.inputs if last_reader[x.name] is run):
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


def laid_out(array: jax.Array, layout: Layout, var: Var, dtype: Any = np.float32) -> jax.Array:
    """`array` is the value of `var`."""
    named = [axis for group in layout for axis in group if var.shape]
    order = named + [axis for axis in range(len(var.shape)) if axis not in named]
    return jnp.transpose(array, order).reshape(shape_in(layout, var)).astype(dtype)


def stand_in(shape: Sequence[int], dtype: Any = np.float32) -> Var:
    """A value between two nodes that the function itself never has."""
    return Var(tuple(shape), np.dtype(dtype), varies=True)


class Nodes:
    """What the patterns build.

    A varying value that no pattern has placed is left in float, unless `place_plain` takes it.
    """

    def __init__(self, reading: Reading, place_plain: Callable[["Nodes", Var], bool]) -> None:
        self.reading, self._place_plain = reading, place_plain
        # What simple steps make of the inputs alone, and whether integers or booleans lead to it.
        self.sides: dict[Var, bool] = {}
        self.compacts: dict[Var, Var] = {}  # such values, without the axes that only repeat them
        self.as_integers: set[Node] = set()  # whose floats must not be rounded
        self.all: list[Node] = []
        self.in_float: dict[Var, Node] = {}  # their steps are filled in after the last pattern
        self.taken: set[Step] = set()
        self.reasons: dict[Step, str] = {}  # why a step is in float, if not for its primitive
        self._places: dict[Var, Place] = {}

    def add(self, kind: str, inputs: Sequence[Node], shape: Shape, /, **options: Any) -> Node:
        dtype = inputs[0].dtype if KINDS[kind].keeps_params else np.float32
        self.all.append(Node(kind, inputs, shape, options, dtype=dtype))
        return self.all[-1]

    def place(self, var: Var, node: Node, layout: Layout) -> None:
        self._places[var] = Place(node, order := order_in(layout, var))
        if not node.value and (var.source or node.kind in GIVEN):
            node.value = var, tuple(order)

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
        steps = steps_to([result], lambda var: var in self._places or not var.varies)
        reason = next((self.reasons[step] for step in steps if step in self.reasons), "float")
        self.in_float[result] = self.give_float(result)
        self.in_float[result].first_name = f"{reason}_#"


def _has_sizes(node: Node, var: Var, order: list[int]) -> bool:
    return [size for size in node.shape if size != 1] == [var.shape[axis] for axis in order]
