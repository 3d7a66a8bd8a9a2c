"""A mask that is applied to a tensor, as in a mean over the tokens, or the pick of one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from jaxquant._convert.patterns import plain
from jaxquant._convert.placing import Nodes
from jaxquant._tracing.deriving import derive
from jaxquant._tracing.primitives import REDUCTIONS, long_axes, moved_axes
from jaxquant._tracing.program import Step


def masking(nodes: Nodes, step: Step) -> bool:
    """It stays in float to the end of a masked mean, since 8 bits could not hold the count."""
    if step.name not in ("mul", "div", "select_n") or not step.output.is_float:
        return False
    if not plain.is_simple(step) or not all(
        nodes.is_placed(x) or x in nodes.sides for x in step.varying
    ):
        return False
    if step.name == "select_n":
        applies = nodes.is_aside(step.inputs[0])
    elif step.name == "div":
        applies = step.inputs[1] in nodes.sides and step.output not in nodes.sides
    else:
        applies = any(nodes.sides.get(x) and not nodes.is_placed(x) for x in step.varying)
    if not applies:
        return False
    steps = [step]
    while (
        (after := steps[-1].output.sole_user) and plain.is_simple(after) and after.output.is_float
    ):
        others = [var for var in after.varying if var is not steps[-1].output]
        scales = after.name in ("mul", "div") and others and others[0] in nodes.sides
        if not (scales or after.name in REDUCTIONS or moved_axes(after) is not None):
            break
        steps.append(after)
    nodes.taken.update(steps)
    plain.place_plain(nodes, steps[-1].output, steps)
    nodes.locate(steps[-1].output).node.origin.name = "masked_#"
    return True


def indexing(nodes: Nodes, step: Step) -> bool:
    """One place that an input picks, such as a text's last token, is a mask of that place."""
    if step.name != "gather" or len(step.varying) != 2 or not step.output.is_float:
        return False
    (x, index), axes = step.inputs, step.params["dimension_numbers"].start_index_map
    picked = [axis for axis in long_axes(x) if step.params["slice_sizes"][axis] != x.shape[axis]]
    is_one_place = len(picked) == 1 and picked[0] in axes and index.size == len(axes)
    if not is_one_place or step.output.size * x.shape[picked[0]] != x.size:
        return False
    if not nodes.is_placed(x) or not nodes.sides.get(index):
        return False
    (axis,), fills = picked, step.params["mode"] == GatherScatterMode.FILL_OR_DROP
    if fills and np.nan_to_num(step.params["fill_value"] or 0):
        return False

    def by_mask(x: Any, index: Any) -> Any:
        place = lax.slice_in_dim(index.ravel().astype(np.int32), column, column + 1)
        mask = (place if fills else place.clip(0, x.shape[axis] - 1)) == np.arange(
            x.shape[axis], dtype=np.int32
        )
        mask = lax.broadcast_in_dim(mask, x.shape, [axis])
        return jnp.where(mask, x, 0).sum(axis).reshape(step.output.shape)

    column = axes.index(axis)
    result = derive(by_mask, x, index)
    plain.place_plain(nodes, result, plain.derived_steps(result, [x, index]))
    nodes.place_alike(step.output, result)
    nodes.locate(result).node.origin.name = "masked_#"
    return True
