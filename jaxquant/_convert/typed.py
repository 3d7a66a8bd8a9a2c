"""Nodes whose tensors have types, and the parameters that follow from their choices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Form, Node
from jaxquant._convert.scales import Choice
from jaxquant._graph.kind import Quantization
from jaxquant._tracing.reproducible import with_gradient_of
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM16
from jaxquant.ops._elementwise.activations import spanning

Holds = Literal["codes", "floats", "indices"]


class TensorType(NamedTuple):
    """What a tensor holds. Indices are ids, masks and positions, which are not quantized."""

    holds: Holds
    bits: int = 0  # Codes have 8 or 16. For floats, it is the width that a cast would give them.


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TypedNode(Node):
    """A node from the second pass on.

    Attributes:
        type: The type of its tensor.
        in_float: Whether it takes the float form of its kind, or else the integer form.
        takes: What each input must hold, or None where anything will do.
        shares_params_with: If it gives the next value of a carry or of state, the name of that
            carry or state, whose parameters it uses.
    """

    type: TensorType
    choice: Choice = dataclasses.field(default_factory=Choice)
    in_float: bool = False
    takes: Sequence[Holds | None] = ()
    shares_params_with: str | None = None

    @property
    def gives_codes(self) -> bool:
        return self.type.holds == "codes"

    @property
    def form(self) -> Form:
        return dataclasses.replace(
            super().form, in_float=self.in_float, gives_codes=self.gives_codes
        )


def quantization_of(node: TypedNode, earlier: Mapping[str, Quantization]) -> Quantization:
    """Returns the parameters of a node, given those of the nodes before it."""
    inputs = [earlier[x.name].result for x in node.inputs]
    result = node.pixels or node.choice.result
    if node.record.fixed_range and not node.choice.in_float:
        source = x.inputs[0] if (x := node.inputs[0]).kind == "dequantize" else x
        result = spanning((result or earlier[source.name].result).qtype, *node.record.fixed_range)
    elif node.shares_params_with is not None:
        result = earlier[node.shares_params_with].result
    elif result is None and node.kind == "requantize":
        # Bytes are widened exactly, whatever their zero point.
        gain, qtype = (256, QASYMM8_SIGNED) if node.type.bits == 8 else (1 / 128, QSYMM16)
        result = QParams(1, 0, qtype)._replace(scale=inputs[0].scale * gain)
    elif result is None and node.is_real and (node.keeps_params or node.kind == "quantize"):
        result = inputs[0]
    return Quantization(inputs, result, _as_stored(node.choice.weights))


def _as_stored(weights: QParams | None) -> QParams | None:
    """Rounds the scales of blocks, which a file holds in float16 and XNNPACK in bfloat16."""
    if weights is None or weights.block_size is None:
        return weights
    scale = jax.lax.stop_gradient(weights.scale).clip(2.0**-24, 2.0**15)
    # Below 2**-14, float16 has only multiples of 2**-24.
    rounded = jnp.round(jax.lax.reduce_precision(scale, 8, 7) * 2**24) * 2.0**-24
    return weights._replace(scale=with_gradient_of(rounded, weights.scale))


def quantizations(
    graph: NodeGraph, gains: Mapping[str, jax.Array] | None = None
) -> dict[str, Quantization]:
    """Returns the parameters of each node. `gains` multiply the scales of the named results."""
    found: dict[str, Quantization] = {}
    for node in graph.nodes:
        own = quantization_of(node, found)
        if own.result is not None and gains and node.name in gains:
            scale = own.result.scale * gains[node.name]
            own = own._replace(result=own.result._replace(scale=scale))
        found[node.name] = own
    return found
