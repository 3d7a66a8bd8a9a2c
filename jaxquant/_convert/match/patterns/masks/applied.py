"""This module matches masks applied to a tensor, as in a mean over tokens or the choice of one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns import plain
from jaxquant._tracing.deriving import derive
from jaxquant._tracing.primitives import REDUCTIONS, long_axes, moved_axes
from jaxquant._tracing.program import Equation


def applied_mask(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a mask that selects or scales a tensor, with any reduction and rescaling after it.

    These run as plain layers, since 8 bits cannot hold the count by which a masked mean divides.
    """
    if eqn.name not in ("mul", "div", "select_n") or not eqn.output.is_float:
        return False
    is_available = (nodes.is_placed(x) or x in nodes.from_inputs for x in eqn.varying)
    if not plain.is_simple(eqn) or not all(is_available):
        return False
    if eqn.name == "select_n":
        applies = nodes.is_unquantized(eqn.inputs[0])
    elif eqn.name == "div":
        applies = eqn.inputs[1] in nodes.from_inputs and eqn.output not in nodes.from_inputs
    else:
        applies = any(nodes.from_inputs.get(x) and not nodes.is_placed(x) for x in eqn.varying)
    if not applies:
        return False
    eqns = [eqn]
    while (after := eqns[-1].output.sole_user) and plain.is_simple(after) and after.output.is_float:
        others = [var for var in after.varying if var is not eqns[-1].output]
        scales = after.name in ("mul", "div") and others and others[0] in nodes.from_inputs
        if not (scales or after.name in REDUCTIONS or moved_axes(after) is not None):
            break
        eqns.append(after)
    nodes.taken.update(eqns)
    plain.place_plain(nodes, eqns[-1].output, eqns)
    nodes.locate(eqns[-1].output).node.origin.name = "masked_#"
    return True


def gather_as_mask(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a gather at one position that an input gives, such as the last token, as a mask."""
    if eqn.name != "gather" or len(eqn.varying) != 2 or not eqn.output.is_float:
        return False
    (x, index), axes = eqn.inputs, eqn.params["dimension_numbers"].start_index_map
    picked = [axis for axis in long_axes(x) if eqn.params["slice_sizes"][axis] != x.shape[axis]]
    is_one_position = len(picked) == 1 and picked[0] in axes and index.size == len(axes)
    if not is_one_position or eqn.output.size * x.shape[picked[0]] != x.size:
        return False
    if not nodes.is_placed(x) or not nodes.from_inputs.get(index):
        return False
    (axis,), fills = picked, eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
    if fills and np.nan_to_num(eqn.params["fill_value"] or 0):
        return False

    def by_mask(x: Any, index: Any) -> Any:
        position = lax.slice_in_dim(index.ravel().astype(np.int32), column, column + 1)
        position = position if fills else position.clip(0, x.shape[axis] - 1)
        mask = position == np.arange(x.shape[axis], dtype=np.int32)
        mask = lax.broadcast_in_dim(mask, x.shape, [axis])
        return jnp.where(mask, x, 0).sum(axis).reshape(eqn.output.shape)

    column = axes.index(axis)
    result = derive(by_mask, x, index)
    plain.place_plain(nodes, result, plain.derived_equations(result, [x, index]))
    nodes.place_alike(eqn.output, result)
    nodes.locate(result).node.origin.name = "masked_#"
    return True
