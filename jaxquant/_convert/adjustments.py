"""Applies the changes to a node's constants that the scales ask for, and that cost no time to run.

Equalization divides each channel of a tensor by a factor in the layer that computes it, and
multiplies the weights that read it by the same. A correction adds to a bias what the rounding of
the weights takes away on average.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node, Read, copy_nodes
from jaxquant._convert.scales import Choice, Choices
from jaxquant._tracing.reproducible import combine


def by_input_channel(factors: Any, weights_shape: tuple[int, ...]) -> Any:
    """Arranges one factor per input channel so that it broadcasts to the weights' last two axes."""
    depth, columns = weights_shape[-2:]
    by_group = factors.reshape(-1, depth).T
    return by_group if by_group.shape[1] == 1 else by_group.repeat(columns // by_group.shape[1], 1)


def _adjusted(node: Node, choice: Choice, read: Read) -> dict[str, Any]:
    assert node.constants is not None
    # Adjustments get no gradient: the weights can learn the same, and factors must stay paired.
    given = choice.input_factors, choice.result_factors, choice.correction
    own, (of_input, of_result, correction) = node.constants(read), jax.lax.stop_gradient(given)
    if of_input:
        factors = jnp.broadcast_to(of_input.scale, node.inputs[0].shape[-1:])
        own = own | {"w": combine("mul", own["w"], by_input_channel(factors, own["w"].shape))}
    if of_result:
        own = {name: combine("div", x, of_result.scale) for name, x in own.items()}
    if correction:
        added = combine("mul", correction.scale, correction.zero_point)
        own = own | {"bias": combine("add", own["bias"], added)}
    return own


def with_adjustments(graph: NodeGraph, choices: Choices) -> NodeGraph:
    """Returns the graph with each node's constants equalized and corrected."""
    copies = copy_nodes(graph.nodes)
    for node, copy in copies.items():
        choice = choices[node.name]
        if choice.input_factors or choice.result_factors or choice.correction:
            copy.constants = functools.partial(_adjusted, node, choice)
    return graph.with_nodes(copies.values(), copies)


def factors_of_tensors(graph: NodeGraph, choices: Choices) -> dict[str, np.ndarray]:
    """Returns the factors by which each equalized tensor is smaller than the function's value."""
    found: dict[str, Any] = {}
    for node in graph.nodes:
        choice, given = choices[node.name], [found[x.name] for x in node.inputs if x.name in found]
        if choice.result_factors:
            found[node.name] = np.asarray(choice.result_factors.scale)
        elif given and not choice.input_factors:
            found[node.name] = math.prod(given) if node.kind == "multiply" else given[0]
    return found
