"""This module matches gains and offsets that cannot be folded into another layer."""

import jax.numpy as jnp
import numpy as np

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._tracing.primitives import is_affine, varying_axes
from jaxquant._tracing.program import Equation


def affine(nodes: Nodes, eqn: Equation) -> bool:
    """Matches gains and offsets per channel as a depthwise layer, which holds them exactly."""
    if not is_affine(eqn):
        return False
    (x,) = eqn.varying
    axes = set().union(*(varying_axes(var) for var in eqn.inputs if not var.varies))
    if len(axes) > 1:
        return False
    order = nodes.locate(x).order
    channels = tuple(axes or nodes.layout(x)[-1])
    others = [axis for axis in order if axis not in channels]
    layout = [(), tuple(others[:-1]), tuple(others[-1:]), channels]
    images, epilogue = nodes.arrange(x, layout), Epilogue(nodes, x, layout)
    epilogue.take_affine(eqn)
    count = images.shape[-1]
    options = {"strides": (1, 1), "dilation": (1, 1), "padding": "VALID", "groups": count}
    node = epilogue.give("conv", [images], activation=epilogue.take_clamp(), **options)
    node.constants = lambda read: epilogue.folded(jnp.ones((1, 1, 1, count), np.float32), read)
    node.name, node.is_affine, node.weights_shape = "affine_#", True, (1, 1, 1, count)
    return True
