"""Layers that are still in float, and the walk over them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import REFERENCE, Kind
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._graph.loops import HEADS, Loop, Results, run_loop, with_loops
from jaxquant._tracing.program import Step, Var
from jaxquant._types.qparams import QParams, Shape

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
