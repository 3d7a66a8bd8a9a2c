"""What a layer takes in from the steps after it: gains and offsets, and then a clamp."""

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
from jaxquant._tracing.noise import DROPOUT, NOISY_STEPS
from jaxquant._tracing.primitives import is_affine, moved_axes, varying_axes
from jaxquant._tracing.program import Equation, Var
from jaxquant._tracing.reproducible import combine


class Epilogue:
    """Follows a layer's result for as long as nothing else uses it."""

    def __init__(self, nodes: Nodes, result: Var, layout: Layout) -> None:
        self._nodes, self._shape = nodes, shape_in(layout, result)
        self.result, self._layout = result, layout
        self._affine: list[tuple[Equation, tuple[int, ...]]] = []
        self._slack = 0.0
        # The step, the order of its axes in the tensor, and how many affine steps come before it.
        self._dropout: tuple[Equation, list[int], int] | None = None

    def next_equation(self) -> Equation | None:
        """Takes the steps that only move axes, and gives the one after them."""
        while (eqn := self.result.sole_user) and (moved := moved_axes(eqn)) is not None:
            self._layout = [tuple(moved[a] for a in group if a in moved) for group in self._layout]
            self.take(eqn)
        return eqn

    def take(self, eqn: Equation) -> None:
        self._nodes.taken.add(eqn)
        self.result = eqn.output

    def _take_dropout(self, eqn: Equation | None, names: Sequence[str]) -> Equation | None:
        """Calibration did not see it, so the steps after it must still be taken in."""
        if eqn is None or eqn.name not in names or self._dropout:
            return eqn
        self._dropout = eqn, order_in(self._layout, self.result), len(self._affine)
        self.take(eqn)
        return self.next_equation()

    def take_affine(self, eqn: Equation | None) -> None:
        """Takes steps from this one on, while their constants vary only by output channel."""
        while (eqn := self._take_dropout(eqn, [DROPOUT])) is not None and is_affine(eqn):
            channels = self._layout[-1]
            if any(not var.varies and varying_axes(var) - set(channels) for var in eqn.inputs):
                break
            if eqn in self._nodes.added_masks:
                break
            self._affine.append((eqn, channels))
            self.take(eqn)
            eqn = self.next_equation()

    def take_clamp(self) -> tuple[float, float] | None:
        self._take_dropout(self.next_equation(), NOISY_STEPS)
        for region in pointwise_regions(self.result):
            if not region.eqns.issuperset(self.result.users):
                continue
            kind, options, slack = identify(region, self._nodes) or ("", {}, 0)
            if kind == "clip" and (bounds := (options["min"], options["max"])) in FUSED_BOUNDS:
                self._nodes.taken |= region.eqns
                self.result, self._slack = region.result, slack
                return bounds
            if kind not in ("", "silu"):
                break
        return None

    def give(self, kind: str, inputs: Sequence[Node], /, **options: Any) -> Node:
        last = node = self._nodes.add(kind, inputs, self._shape, **options)
        node.slack = self._slack
        if self._dropout:
            eqn, order, start = self._dropout
            channels = jnp.ones(self._shape[-1], np.float32)
            last = add_dropout(
                self._nodes,
                eqn,
                Place(node, order),
                lambda read: self.folded(channels, read, start)["bias"],
            )
            # A mask gives the same before a ReLU as after it. Other steps must wait for it.
            bounds = options.get("activation")
            if start < len(self._affine) or eqn.name != DROPOUT or bounds != RELU:
                node.precedes_dropout = start < len(self._affine) or bounds is not None
                if bounds is not None:
                    node.options["activation"], last.options["activation"] = None, bounds
        self._nodes.place(self.result, last, self._layout)
        return node

    def folded(self, w: jax.Array, read: Read, start: int = 0) -> dict[str, jax.Array]:
        """The weights and bias, with the gains and offsets from `start` on. Channels are last."""
        gain: Any = None  # None stands for 1, and as a bias for 0, which saves steps to compile.
        bias: Any = None
        for eqn, channels in self._affine[start:]:
            if eqn.name == "neg" or (eqn.name == "sub" and not eqn.inputs[0].varies):
                gain = np.float32(-1) if gain is None else -gain
                bias = None if bias is None else -bias
            for var in (var for var in eqn.inputs if not var.varies):
                vector = by_channel(read(var), var, eqn.output, channels).astype(np.float32)
                name = eqn.name if eqn.inputs[0].varies else _SWAPPED[eqn.name]
                if bias is not None:
                    bias = combine(name, bias, vector)
                elif name in ("add", "sub"):
                    bias = vector if name == "add" else -vector
                if name in ("mul", "div"):
                    gain = combine(name, np.float32(1) if gain is None else gain, vector)
        bias = jnp.broadcast_to(np.float32(0) if bias is None else bias, w.shape[-1:])
        return {"w": w if gain is None else combine("mul", w, gain), "bias": bias}

    def folded_into(self, table: jax.Array, read: Read) -> jax.Array:
        if not self._affine:
            return table
        return combine("add", *self.folded(table, read).values())


_SWAPPED = {"add": "add", "sub": "add", "mul": "mul"}


def by_channel(array: jax.Array, var: Var, result: Var, channels: tuple[int, ...]) -> jax.Array:
    if not var.shape:
        return array
    sizes = tuple(size if axis in channels else 1 for axis, size in enumerate(result.shape))
    line = jnp.broadcast_to(jnp.asarray(array)[tuple(map(slice, sizes))], sizes)
    return laid_out(line, [channels], Var(sizes, var.dtype))
