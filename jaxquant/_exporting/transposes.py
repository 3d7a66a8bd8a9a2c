"""Rewrites a float product `a @ b` as `(b.T @ a.T).T` where that saves a large transpose.

Attention often multiplies its values by its transposed probabilities, which are its largest tensor.
"""

import collections
import math
from collections.abc import Sequence

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.passes import rewritten


def last_axes_swapped(rank: int) -> tuple[int, ...]:
    """Returns the order of axes that transposes each matrix of a tensor of this rank."""
    return *range(rank - 2), rank - 1, rank - 2


def _transposed(graph: Graph, x: Layer, axes: Sequence[int]) -> Layer:
    """Returns `x` with these axes. A transposition that made `x` becomes part of the new one."""
    if x.kind == "transpose":
        axes = [dict(x.options)["axes"][axis] for axis in axes]
        x = graph.layers[x.inputs[0]]
    if list(axes) == sorted(axes):
        return x
    return graph.add(f"{x.name}/transposed", "transpose", [x], {}, axes=tuple(axes))


def with_fewer_transposes(layers: Sequence[Layer]) -> list[Layer]:
    """Returns layers that compute the same under the same names. Some may no longer be used."""
    uses = collections.Counter(name for layer in layers for name in layer.inputs)
    turned = set()  # the names of the products that were rewritten

    def is_needless(x: Layer, others: Sequence[Layer]) -> bool:
        """Returns whether `x` is a transposition that costs more than those of the others would."""
        swap = last_axes_swapped(len(x.shape))
        is_swap = x.kind == "transpose" and dict(x.options)["axes"] == swap
        size, *sizes = (math.prod(y.shape) for y in (x, *others))
        return is_swap and uses[x.name] == 1 and size >= sum(sizes)

    def replace(graph: Graph, layer: Layer) -> Layer:
        inputs, swap = [graph.layers[x] for x in layer.inputs], last_axes_swapped(len(layer.shape))
        if layer.kind == "matmul" and not layer.holds_codes:
            a, b = inputs
            is_alike = len(a.shape) == len(b.shape) and not (a.holds_codes or b.holds_codes)
            if is_alike and (is_needless(a, [b, layer]) or is_needless(b, [a, layer])):
                operands = [_transposed(graph, x, swap) for x in (b, a)]
                product = graph.add(f"{layer.name}/turned", "matmul", operands, {})
                turned.add(layer.name)
                options = (("axes", swap),)
                return layer._replace(kind="transpose", inputs=(product.name,), options=options)
        elif layer.kind == "transpose" and layer.inputs[0] in turned:
            axes = tuple(swap[axis] for axis in dict(layer.options)["axes"])
            return layer._replace(inputs=inputs[0].inputs, options=(("axes", axes),))
        return layer

    return list(rewritten(layers, replace).values())
