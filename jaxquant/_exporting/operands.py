"""Operands and shapes that the writers of every format derive from a layer in the same way."""

from collections.abc import Sequence
from typing import Any

from jaxquant._graph.layer import Layer
from jaxquant._types.qparams import Shape

# Without an epsilon, the normalization of a row of equal codes would give NaN.
LEAST_EPSILON = 1e-30


def batch_source(inputs: Sequence[Layer]) -> Layer:
    """Returns the input of a concatenation whose batch size its constants are broadcast to."""
    return max(inputs, key=lambda x: (x.kind != "constant", x.shape[0]))


def sliced_shape(shape: Shape, bounds: Sequence[Any]) -> Shape:
    """Returns the shape of a slice that has a (start, stop, step) for each axis."""
    return tuple(len(range(n)[slice(*triple)]) for n, triple in zip(shape, bounds, strict=True))
