"""The nodes of a conversion, which are layers whose constants are still floats."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._graph.loops import HEADS, LayerResults, Loop, run_loop, with_loops
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.qparams import QParams, Shape

Read = Callable[[Var], jax.Array]
GIVEN = ("input", *HEADS)  # the kinds whose values no equation of the function computes


def weights_key(kind: str) -> str:
    """Returns the name of the constant that the parameters of a node's weights are for."""
    return "table" if kind == "embedding" else "w"


@dataclasses.dataclass(frozen=True)
class Form:
    """What a node computes, apart from its arrays. Nodes of one form share their compiled code."""

    kind: str
    options: tuple[tuple[str, Any], ...]
    stops_gradient: bool
    in_float: bool = False  # Whether it takes the float form of its kind.
    gives_codes: bool = False

    @property
    def has_integer_weights(self) -> bool:
        return KINDS[self.kind].has_weights and not self.in_float

    @property
    def has_own_float_form(self) -> bool:
        """Returns whether it runs in float as a layer of its own kind, not the kind "float"."""
        return self.in_float and KINDS[self.kind].has_float_form

    def before_clamp(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> Any:
        """Computes the node in float, without its fused activation."""
        options = {
            name: value for name, value in self.options if name not in ("activation", "dynamic")
        }
        in_float = KINDS[self.kind].in_float
        assert in_float is not None
        result = in_float(*xs, **constants, **options)
        return jax.lax.stop_gradient(result) if self.stops_gradient else result

    def clamp(self, x: jax.Array) -> jax.Array:
        return clamp(x, dict(self.options).get("activation"))

    def __call__(self, constants: dict[str, Any], xs: Sequence[jax.Array]) -> Any:
        """Computes the node in float. Several results come as a tuple."""
        return self.clamp(self.before_clamp(constants, xs))


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A layer as a pattern found it, before any tensor has a type.

    Attributes:
        constants: Computes its float arrays from the constants of the function.
        name: Its name. Until the graph is named, a "#" in it stands for a number.
        numbered_as: The name under which it is counted when layers are numbered, or "" for its own
            name. With None it is not counted, and so does not shift the numbers of other layers.
        value: The value of the function that it holds, and the order of that value's axes.
        slack: The greatest difference between that value and the activation it was matched to.
        dropout: The dropout that it ends in, whose gain widens its range.
        pixels: The parameters of an input of bytes, which are its codes.
        has_scale: False if only float layers read it, or if it takes the parameters of its input.
        holds_ids: Whether the function takes its numbers as integers, so they must not be rounded.
        is_plain: Whether it computes on ids and masks as they are, without quantization.
        weights_shape: The shape of its constant `w`, if it has weights.
        lines: The line of the user's source for each primitive, if it runs the equations of `fn`.
        precedes_dropout: Whether it gives floats to a dropout, which applies the rest of its
            epilogue and then rounds.
    """

    kind: str
    inputs: Sequence[Any]
    shape: Shape
    options: dict[str, Any]
    constants: Callable[[Read], dict[str, Any]] | None = None
    name: str = ""
    numbered_as: str | None = ""
    dtype: Any = np.float32
    value: tuple[Var, tuple[int, ...]] | None = None
    slack: float = 0
    dropout: Equation | None = None
    pixels: QParams | None = None
    has_scale: bool = True
    holds_ids: bool = False
    is_plain: bool = False
    precedes_dropout: bool = False
    stops_gradient: bool = False
    is_affine: bool = False  # It is a depthwise layer that holds only gains and offsets.
    is_silu: bool = False
    weights_shape: Shape = ()
    lines: Mapping[str, str] = dataclasses.field(default_factory=dict)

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
    def is_depthwise(self) -> bool:
        return self.kind == "conv" and self.options["groups"] > 1 and self.weights_shape[-2] == 1

    @property
    def products(self) -> int:
        """Returns about how many multiplications one example takes in a product, or else 0."""
        depth = self.inputs[0].shape[-1] if self.kind == "matmul" else 0
        return math.prod(self.shape) * (
            math.prod(self.weights_shape[:-1]) if self.weights_shape else depth
        )

    @property
    def is_norm(self) -> bool:
        return self.kind in ("layer_norm", "rms_norm", "group_norm")

    @property
    def is_clamped(self) -> bool:
        return self.options.get("activation") is not None

    @property
    def mask(self) -> Self | None:
        return self.inputs[1] if self.kind == "softmax" and len(self.inputs) > 1 else None

    @property
    def operands(self) -> Sequence[Self]:
        """Returns its inputs, without an attention mask and those that only tie it to a loop."""
        if self.kind in ("carry", "collect", "softmax"):
            return self.inputs[:1]
        return () if self.kind == "loop" else self.inputs

    @property
    def origin(self) -> Self:
        """Returns the node that its quantization parameters come from, which may be itself."""
        is_kept = (self.keeps_params and not self.holds_ids) or self.kind == "quantize"
        return self.inputs[0].origin if is_kept else self

    @property
    def form(self) -> Form:
        return Form(self.kind, tuple(self.options.items()), self.stops_gradient)


def walk(
    nodes: Sequence[Any],
    compute: Callable[[Any, list[Any]], Sequence[Any]],
    is_eager: bool = True,
) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Yields each node with `compute(node, inputs)`, and frees results after their last use.

    The results of a node in a loop have all time steps along axis 1.
    """

    def advance(run: Sequence[Node], found: LayerResults) -> LayerResults:
        for node in run:
            if node.kind == "result":
                found[node.name] = found[node.inputs[0].name][node.options["index"] :]
            else:
                found[node.name] = compute(node, [found[source.name][0] for source in node.inputs])
        return found

    items = with_loops(nodes)
    runs = [item.body if isinstance(item, Loop) else [item] for item in items]
    last_reader = {x.name: run for run in runs for node in run for x in node.inputs}
    found: LayerResults = {}
    for item, run in zip(items, runs, strict=True):
        if isinstance(item, Loop):
            inner = functools.partial(advance, item.inner)
            found |= run_loop(item, advance(item.heads("carry"), found), inner, is_eager=is_eager)
        else:
            advance(run, found)
        yield from ((node, found[node.name]) for node in run)
        for source in (x for node in run for x in node.inputs if last_reader[x.name] is run):
            found.pop(source.name, None)


def copy_nodes(nodes: Iterable[Node]) -> dict[Node, Node]:
    """Maps each node to a copy that reads the copies of its inputs, which must come before it."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = dataclasses.replace(node, inputs=[copies[x] for x in node.inputs])
    return copies


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Returns these nodes and all the nodes that they depend on."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    return found


def before_products(nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that only prepare the inputs: no product is among their ancestors."""
    found: set[Node] = set()
    for node in nodes:
        if not node.is_product and found.issuperset(node.inputs):
            found.add(node)
    return found
