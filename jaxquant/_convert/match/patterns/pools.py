"""This module matches max pooling and average pooling."""

import math
from typing import Any

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._tracing.primitives import last_moved
from jaxquant._tracing.probing import divides_by, known_number
from jaxquant._tracing.program import Equation


def _window(eqn: Equation) -> dict[int, Any]:
    """Returns the size, stride, padding and input extent on each axis that the window acts on."""
    names = ("window_dimensions", "window_strides", "padding")
    per_axis = zip(*(eqn.params[name] for name in names), eqn.inputs[0].shape, strict=True)
    return {
        axis: (int(size), int(stride), tuple(map(int, padding)), extent)
        for axis, (size, stride, padding, extent) in enumerate(per_axis)
        if (size, stride, *padding) != (1, 1, 0, 0)
    }


def _counts_pixels(eqn: Equation | None, pooling: Equation) -> bool:
    """Returns whether `eqn` divides by the same pooling of ones, which counts unpadded pixels."""
    source = eqn.inputs[1].source if eqn is not None and eqn.name == "div" else None
    while source is not None and source.name == "broadcast_in_dim":
        source = source.inputs[0].source
    return (
        source is not None
        and source.name == pooling.name
        and known_number(source.inputs[0]) == 1
        and list(_window(source).values()) == list(_window(pooling).values())
    )


def pool(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in ("reduce_window_max", "reduce_window_sum"):
        return False
    x, window = eqn.inputs[0], _window(eqn)
    if len(window) > 2 or {*eqn.params["base_dilation"], *eqn.params["window_dilation"]} != {1}:
        return False
    if not all(0 <= pad < size for size, _, padding, _ in window.values() for pad in padding):
        return False
    total, area = last_moved(eqn.output)[0], math.prod(size for size, *_ in window.values())
    after = total.sole_user
    counts_padding = divides_by(after, total, area)
    if eqn.name == "reduce_window_sum" and not (counts_padding or _counts_pixels(after, eqn)):
        return False

    layout = nodes.image_layout(x, window)
    options = [window.get(next(iter(group), -1), (1, 1, (0, 0), 1)) for group in layout[1:3]]
    sizes, strides, padding, _ = zip(*options, strict=True)
    images, epilogue = nodes.arrange(x, layout), Epilogue(nodes, eqn.output, layout)
    kind = "max_pool" if eqn.name == "reduce_window_max" else "avg_pool"
    if kind == "avg_pool" and after is not None:
        epilogue.next_equation()
        epilogue.take(after)
        if counts_padding and any(map(any, padding)):
            widths = ((0, 0), *padding, (0, 0))
            shape = tuple(n + sum(pair) for n, pair in zip(images.shape, widths, strict=True))
            images, padding = nodes.add("pad", [images], shape, widths=widths), ((0, 0),) * 2
    epilogue.give(kind, [images], window=sizes, strides=strides, padding=padding)
    return True
