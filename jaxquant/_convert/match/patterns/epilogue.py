"""This module folds the equations after a layer into it: gains and offsets, and then a clamp."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.match.builder import Layout, Nodes, Place, laid_out, order_in, shape_in
from jaxquant._convert.match.patterns.activations import identify, pointwise_regions
from jaxquant._convert.match.patterns.dropout import add_dropout
from jaxquant._convert.nodes import Node, Read
from jaxquant._graph.kinds.activations import FUSED_BOUNDS, RELU
from jaxquant._tracing.noise import DROPOUT, NOISY_PRIMITIVES
from jaxquant._tracing.primitives import is_affine, moved_axes, varying_axes
from jaxquant._tracing.program import Equation, Var
from jaxquant._tracing.reproducible import combine


class Epilogue:
    """The equations that are folded into a layer.

    It takes equations one at a time, as long as each is the only reader of `result`, which is the
    value that the layer gives so far.
    """

    def __init__(self, nodes: Nodes, result: Var, layout: Layout) -> None:
        self.nodes, self._shape = nodes, shape_in(layout, result)
        self.result, self._layout = result, layout
        self._affine: list[tuple[Equation, tuple[int, ...]]] = []
        self._slack = 0.0
        # The equation, its axis order in the tensor, and how many affine equations precede it.
        self._dropout: tuple[Equation, list[int], int] | None = None

    def next_equation(self) -> Equation | None:
        """Takes the equations that only rearrange axes, and returns the one after them."""
        while (eqn := self.result.sole_user) and (new := moved_axes(eqn)) is not None:
            self._layout = [tuple(new[a] for a in group if a in new) for group in self._layout]
            self.take(eqn)
        return eqn

    def take(self, eqn: Equation) -> None:
        self.nodes.taken.add(eqn)
        self.result = eqn.output

    def _take_dropout(self, eqn: Equation | None, names: Sequence[str]) -> Equation | None:
        """Takes a dropout and returns the next equation, which calibration saw without it."""
        if eqn is None or eqn.name not in names or self._dropout:
            return eqn
        self._dropout = eqn, order_in(self._layout, self.result), len(self._affine)
        self.take(eqn)
        return self.next_equation()

    def take_affine(self, eqn: Equation | None) -> None:
        """Takes gains and offsets from `eqn` on, while they vary only by output channel."""
        while (eqn := self._take_dropout(eqn, [DROPOUT])) is not None and is_affine(eqn):
            channels = self._layout[-1]
            if any(not var.varies and varying_axes(var) - set(channels) for var in eqn.inputs):
                break
            if eqn in self.nodes.added_masks:
                break
            self._affine.append((eqn, channels))
            self.take(eqn)
            eqn = self.next_equation()

    def take_clamp(self) -> tuple[float, float] | None:
        """Takes the next activation if it is a clamp that can be fused, and returns its bounds."""
        self._take_dropout(self.next_equation(), NOISY_PRIMITIVES)
        for region in pointwise_regions(self.result):
            if not region.eqns.issuperset(self.result.users):
                continue
            kind, options, slack = identify(region, self.nodes) or ("", {}, 0)
            if kind == "clip" and (bounds := (options["min"], options["max"])) in FUSED_BOUNDS:
                self.nodes.taken |= region.eqns
                self.result, self._slack = region.result, slack
                return bounds
            if kind not in ("", "silu"):
                break
        return None

    def give(self, kind: str, inputs: Sequence[Node], /, **options: Any) -> Node:
        """Adds and returns the layer's node, and adds a dropout node after it if one was taken."""
        last = node = self.nodes.add(kind, inputs, self._shape, **options)
        node.slack = self._slack
        if self._dropout:
            eqn, order, start = self._dropout
            ones = jnp.ones(self._shape[-1], np.float32)
            x = Place(node, order)
            last = add_dropout(self.nodes, eqn, x, lambda r: self.folded(ones, r, start)["bias"])
            # A dropout mask commutes with a ReLU. Any other clamp must come after the dropout.
            bounds = options.get("activation")
            if start < len(self._affine) or eqn.name != DROPOUT or bounds != RELU:
                node.precedes_dropout = start < len(self._affine) or bounds is not None
                if bounds is not None:
                    node.options["activation"], last.options["activation"] = None, bounds
        self.nodes.place(self.result, last, self._layout)
        return node

    def folded(self, w: jax.Array, read: Read, start: int = 0) -> dict[str, jax.Array]:
        """Returns `w` (channels last) and a bias, with gains and offsets from `start` folded in."""
        gain: Any = None  # None is a gain of 1 or a bias of 0, with no equation to compile.
        bias: Any = None
        for eqn, channels in self._affine[start:]:
            negates = eqn.name == "neg" or (eqn.name == "sub" and not eqn.inputs[0].varies)
            if negates:
                gain = np.float32(-1) if gain is None else -gain
                bias = None if bias is None else -bias
            for var in (var for var in eqn.inputs if not var.varies):
                vector = by_channel(read(var), var, eqn.output, channels).astype(np.float32)
                name = "add" if negates else eqn.name
                if bias is not None:
                    bias = combine(name, bias, vector)
                elif name in ("add", "sub"):
                    bias = vector if name == "add" else -vector
                if name in ("mul", "div"):
                    gain = combine(name, np.float32(1) if gain is None else gain, vector)
        bias = jnp.broadcast_to(np.float32(0) if bias is None else bias, w.shape[-1:])
        return {"w": w if gain is None else combine("mul", w, gain), "bias": bias}

    def folded_into(self, table: jax.Array, read: Read) -> jax.Array:
        """Returns an embedding's table with the gains and offsets applied."""
        if not self._affine:
            return table
        return combine("add", *self.folded(table, read).values())


def by_channel(array: jax.Array, var: Var, result: Var, channels: tuple[int, ...]) -> jax.Array:
    """Returns `array`, the value of `var`, as one number per channel of `result`, or a scalar."""
    if not var.shape:
        return array
    sizes = tuple(size if axis in channels else 1 for axis, size in enumerate(result.shape))
    line = jnp.broadcast_to(jnp.asarray(array)[tuple(map(slice, sizes))], sizes)
    return laid_out(line, [channels], Var(sizes, var.dtype))
