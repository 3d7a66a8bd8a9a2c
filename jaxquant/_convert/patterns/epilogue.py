"""What a layer takes in from the steps after it: gains and offsets, and then a clamp."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.nodes import Layout, Node, Nodes, Read, laid_out, shape_in
from jaxquant._convert.patterns.activations import identify, pointwise_regions
from jaxquant._graph.kinds.activations import FUSED_BOUNDS
from jaxquant._tracing.primitives import is_affine, long_axes, moved_axes, unbroadcast
from jaxquant._tracing.program import Step, Var
from jaxquant._tracing.reproducible import combine


def varying_axes(constant: Var) -> set[int]:
    """The axes along which `constant` may hold different numbers."""
    step = constant.source
    if unbroadcast(constant).size == 1:
        return set()
    if step is not None and step.name == "broadcast_in_dim":
        return {step.params["broadcast_dimensions"][i] for i in varying_axes(step.inputs[0])}
    return set(long_axes(constant))


class Epilogue:
    """Follows a layer's result for as long as nothing else uses it."""

    def __init__(self, nodes: Nodes, result: Var, layout: Layout) -> None:
        self._nodes, self._shape = nodes, shape_in(layout, result)
        self.result, self._layout = result, layout
        self._affine: list[tuple[Step, tuple[int, ...]]] = []

    def next_step(self) -> Step | None:
        """Takes the steps that only move axes, and gives the one after them."""
        while (step := self.result.sole_user) and (moved := moved_axes(step)) is not None:
            self._layout = [tuple(moved[a] for a in group if a in moved) for group in self._layout]
            self.take(step)
        return step

    def take(self, step: Step) -> None:
        self._nodes.taken.add(step)
        self.result = step.output

    def take_affine(self, step: Step | None) -> None:
        """Takes steps from this one on, while their constants vary only by output channel."""
        while step is not None and is_affine(step):
            channels = self._layout[-1]
            if any(not var.varies and varying_axes(var) - set(channels) for var in step.inputs):
                break
            self._affine.append((step, channels))
            self.take(step)
            step = self.next_step()

    def take_clamp(self) -> tuple[float, float] | None:
        self.next_step()
        for region in pointwise_regions(self.result):
            if not region.steps.issuperset(self.result.users):
                continue
            kind, options = identify(region) or ("", {})
            if kind == "clip" and (bounds := (options["min"], options["max"])) in FUSED_BOUNDS:
                self._nodes.taken |= region.steps
                self.result = region.result
                return bounds
            if kind:
                break
        return None

    def give(self, kind: str, inputs: Sequence[Node], /, **options: Any) -> Node:
        node = self._nodes.add(kind, inputs, self._shape, **options)
        self._nodes.place(self.result, node, self._layout)
        return node

    def folded(self, w: jax.Array, read: Read) -> dict[str, jax.Array]:
        """The weights and bias, with all gains and offsets. Output channels are last."""
        gain: Any = None
        bias = jnp.zeros(w.shape[-1], np.float32)
        for step, channels in self._affine:
            constants = [var for var in step.inputs if not var.varies]
            if step.name == "neg" or (step.name == "sub" and not step.inputs[0].varies):
                gain, bias = -(np.float32(1) if gain is None else gain), -bias
            for var in constants:
                vector = _by_channel(read(var), var, step.output, channels)
                bias = combine(
                    step.name if step.inputs[0].varies else _SWAPPED[step.name], bias, vector
                )
                if step.name in ("mul", "div"):
                    gain = combine(step.name, np.float32(1) if gain is None else gain, vector)
        return {"w": w if gain is None else combine("mul", w, gain), "bias": bias}


_SWAPPED = {"add": "add", "sub": "add", "mul": "mul"}


def _by_channel(array: jax.Array, var: Var, result: Var, channels: tuple[int, ...]) -> jax.Array:
    if not var.shape:
        return array
    sizes = tuple(size if axis in channels else 1 for axis, size in enumerate(result.shape))
    line = jnp.broadcast_to(jnp.asarray(array)[tuple(map(slice, sizes))], sizes)
    return laid_out(line, [channels], Var(sizes, var.dtype))
