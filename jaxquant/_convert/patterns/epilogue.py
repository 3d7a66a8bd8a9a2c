"""What a layer takes in from the steps after it: gains and offsets, and then a clamp."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.nodes import Node, Read
from jaxquant._convert.patterns.activations import identify, pointwise_regions
from jaxquant._convert.patterns.dropout import add_dropout
from jaxquant._convert.patterns.masks import adds_constant_mask
from jaxquant._convert.placing import Layout, Nodes, Place, laid_out, order_in, shape_in
from jaxquant._graph.kinds.activations import FUSED_BOUNDS, RELU
from jaxquant._tracing.noise import DROPOUT, NOISY_STEPS
from jaxquant._tracing.primitives import is_affine, moved_axes, varying_axes
from jaxquant._tracing.program import Step, Var
from jaxquant._tracing.reproducible import combine


class Epilogue:
    """Follows a layer's result for as long as nothing else uses it."""

    def __init__(self, nodes: Nodes, result: Var, layout: Layout) -> None:
        self._nodes, self._shape = nodes, shape_in(layout, result)
        self.result, self._layout = result, layout
        self._affine: list[tuple[Step, tuple[int, ...]]] = []
        self._slack = 0.0
        # The step, the order of its axes in the tensor, and how many affine steps come before it.
        self._dropout: tuple[Step, list[int], int] | None = None

    def next_step(self) -> Step | None:
        """Takes the steps that only move axes, and gives the one after them."""
        while (step := self.result.sole_user) and (moved := moved_axes(step)) is not None:
            self._layout = [tuple(moved[a] for a in group if a in moved) for group in self._layout]
            self.take(step)
        return step

    def take(self, step: Step) -> None:
        self._nodes.taken.add(step)
        self.result = step.output

    def _take_dropout(self, step: Step | None, names: Sequence[str]) -> Step | None:
        """Calibration did not see it, so the steps after it must still be taken in."""
        if step is None or step.name not in names or self._dropout:
            return step
        self._dropout = step, order_in(self._layout, self.result), len(self._affine)
        self.take(step)
        return self.next_step()

    def take_affine(self, step: Step | None) -> None:
        """Takes steps from this one on, while their constants vary only by output channel."""
        while (step := self._take_dropout(step, [DROPOUT])) is not None and is_affine(step):
            channels = self._layout[-1]
            if any(not var.varies and varying_axes(var) - set(channels) for var in step.inputs):
                break
            if adds_constant_mask(self._nodes, step):
                break
            self._affine.append((step, channels))
            self.take(step)
            step = self.next_step()

    def take_clamp(self) -> tuple[float, float] | None:
        self._take_dropout(self.next_step(), NOISY_STEPS)
        for region in pointwise_regions(self.result):
            if not region.steps.issuperset(self.result.users):
                continue
            kind, options, slack = identify(region, self._nodes.reading) or ("", {}, 0)
            if kind == "clip" and (bounds := (options["min"], options["max"])) in FUSED_BOUNDS:
                self._nodes.taken |= region.steps
                self.result, self._slack = region.result, slack
                return bounds
            if kind not in ("", "silu"):
                break
        return None

    def give(self, kind: str, inputs: Sequence[Node], /, **options: Any) -> Node:
        last = node = self._nodes.add(kind, inputs, self._shape, **options)
        node.slack = self._slack
        if self._dropout:
            step, order, start = self._dropout
            channels = jnp.ones(self._shape[-1], np.float32)
            last = add_dropout(
                self._nodes,
                step,
                Place(node, order),
                lambda read: self.folded(channels, read, start)["bias"],
            )
            # A mask gives the same before a ReLU as after it. Other steps must wait for it.
            bounds = options.get("activation")
            if start < len(self._affine) or step.name != DROPOUT or bounds != RELU:
                node.is_unrounded = start < len(self._affine) or bounds is not None
                if bounds is not None:
                    node.options["activation"], last.options["activation"] = None, bounds
        self._nodes.place(self.result, last, self._layout)
        return node

    def folded(self, w: jax.Array, read: Read, start: int = 0) -> dict[str, jax.Array]:
        """The weights and bias, with the gains and offsets from `start` on. Channels are last."""
        gain: Any = None  # None stands for 1, and as a bias for 0, which saves steps to compile.
        bias: Any = None
        for step, channels in self._affine[start:]:
            if step.name == "neg" or (step.name == "sub" and not step.inputs[0].varies):
                gain = np.float32(-1) if gain is None else -gain
                bias = None if bias is None else -bias
            for var in (var for var in step.inputs if not var.varies):
                vector = by_channel(read(var), var, step.output, channels).astype(np.float32)
                name = step.name if step.inputs[0].varies else _SWAPPED[step.name]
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
