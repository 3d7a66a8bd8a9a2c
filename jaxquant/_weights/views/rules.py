"""Rules that take an equation on views to a new view. Each returns None where it cannot apply."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._tracing.primitives import CAST, COPIES, RESHAPES, long_axes
from jaxquant._tracing.program import Equation
from jaxquant._weights.views.base import View, decode_if_view, weight_views
from jaxquant._weights.views.combined import JoinedView, ScaledView, SlicedView
from jaxquant._weights.views.survey import SurveyView


def _reshape(eqn: Equation, view: Any, *sizes: Any) -> View | None:
    order = eqn.params.get("dimensions") if eqn.name == "reshape" else None
    if eqn.name == "broadcast_in_dim":
        order = np.argsort(eqn.params["broadcast_dimensions"]).tolist()
    view = view.transpose(order) if order else view
    return view and view.reshape(eqn.output.shape)


def _cast(eqn: Equation, view: View) -> View | None:
    """Records a cast to a float of 16 bits or more. Any other needs the decoded weights."""
    is_fine = eqn.output.is_float and eqn.output.dtype.itemsize > 1
    return dataclasses.replace(view, casts=(*view.casts, eqn)) if is_fine else None


def _stop_gradient(eqn: Equation, view: View) -> View:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, view)


def _reshard(eqn: Equation, view: View) -> View | None:
    """Leaves the weights where they are, but follows a function that lets XLA partition it."""
    before, after = (var.aval.sharding.mesh for var in (eqn.inputs[0], eqn.output))
    if after == before or after.explicit_axes:
        return view if after == before else None
    automatic = NamedSharding(after, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.reshard(x, automatic) if isinstance(x, jax.Array) else x, view
    )


def _scale(eqn: Equation, *operands: Any) -> View | None:
    """Multiplies or divides a matrix by a number, or by numbers along some of its axes."""
    position = 0 if eqn.name == "div" or eqn.inputs[0].shape == eqn.output.shape else 1
    view, factor = operands[position], eqn.inputs[1 - position]
    is_matrix = isinstance(view, View) and len(long_axes(eqn.output)) > 1
    if not is_matrix or view.shape != eqn.output.shape or factor.shape == view.shape:
        return None
    if factor.dtype != eqn.output.dtype or not all(isinstance(n, int) for n in view.shape):
        return None
    floats = jnp.reshape(
        decode_if_view(operands[1 - position]), factor.shape or (1,) * len(view.shape)
    )
    return ScaledView(view, floats, eqn.name == "div")


def _is_survey(views: Any) -> bool:
    return any(isinstance(view, SurveyView) for view in weight_views(views))


def _join(eqn: Equation, *parts: Any) -> View | None:
    # While every weight is a view, an array among the parts is an activation, such as the tokens
    # after a class token. Later it may be a weight that stayed in float.
    are_views = all(isinstance(part, View) for part in parts)
    if not are_views and _is_survey(parts):
        return None
    if eqn.name == "concatenate":
        return JoinedView(parts, eqn.params["dimension"])
    axis, shape = eqn.params["axis"], eqn.output.shape
    parts = tuple(part.reshape((*shape[:axis], 1, *shape[axis + 1 :])) for part in parts)
    return None if any(part is None for part in parts) else JoinedView(parts, axis)


def _sliced_axes(view: View, sizes: Sequence[Any]) -> list[int]:
    """Returns the axes on which a slice of these sizes is smaller than the view."""
    return [axis for axis, size in enumerate(view.shape) if size != sizes[axis]]


def _slice_axis(view: Any, axis: int, start: int, size: int) -> View | None:
    """Slices one axis. Of its stacked parts, only those that the slice touches are kept."""
    before, (whole, *after) = view.shape[:axis], view.shape[axis:]
    if not all(isinstance(number, int | np.integer) for number in (start, size)) or size == 0:
        return None
    if isinstance(view, ScaledView):  # The rest of its factor may hold zeros or infinities.
        factor = jnp.take(view.factor, np.arange(start, start + size), axis, mode="clip")
        factor = view.factor if view.factor.shape[axis] == 1 else factor
        unscaled: Any = _slice_axis(view.unscaled, axis, start, size)
        return dataclasses.replace(view, unscaled=unscaled, factor=factor)
    # A survey calls every axis stacked that could be, so there only a single index counts as proof.
    if view.is_stacked(axis) and (size == 1 or not _is_survey(view)):
        return view.take(axis, np.arange(start, start + size))
    if (count := view.stack_size(axis, start, size)) > 1:
        part = whole // count
        touched = np.arange(start // part, (start + size - 1) // part + 1)
        parts = view.reshape((*before, count, part, *after))
        if parts is not None and parts.is_stacked(axis):
            view = parts.take(axis, touched).reshape((*before, len(touched) * part, *after))
            start %= part
    return (
        view if size == view.shape[axis] else SlicedView(view, axis, int(start), int(start + size))
    )


def _slice(eqn: Equation, view: Any) -> View | None:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    for axis in _sliced_axes(view, eqn.output.shape):
        if view is None or (strides and strides[axis] != 1):
            return None
        view = _slice_axis(view, axis, starts[axis], eqn.output.shape[axis])
    return view


def _split(eqn: Equation, view: View) -> list[View | None] | None:
    sizes = list(map(int, eqn.params["sizes"]))
    parts = [_slice_axis(view, eqn.params["axis"], sum(sizes[:i]), n) for i, n in enumerate(sizes)]
    return None if any(part is None for part in parts) else parts


def _unstack(eqn: Equation, view: View) -> list[View] | None:
    if not view.is_stacked(axis := eqn.params["axis"]):
        return None
    return [view.take(axis, np.array(index)) for index in range(view.shape[axis])]


def _clipped(indices: Any, size: int) -> jax.Array:
    last = min(size - 1, jnp.iinfo(indices.dtype).max)
    return jnp.clip(indices, 0, last).astype(np.int32)


def _dynamic_slice(eqn: Equation, view: View, *starts: Any) -> Any:
    sliced = _sliced_axes(view, eqn.output.shape)
    if any(eqn.output.shape[axis] != 1 for axis in sliced):
        return None
    for axis in sliced:
        index = _clipped(starts[axis], view.shape[axis])
        if not view.is_stacked(axis):
            row = view.look_up(axis, index) if axis == sliced[-1] else None
            return None if row is None else row.reshape(eqn.output.shape)
        view = view.take(axis, index.reshape(1))
    return view


def _gather(eqn: Equation, view: View, indices: Any) -> Any:
    """Gathers along one axis: whole matrices as a view, or the rows of a table as floats."""
    dims, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    sliced, batch = _sliced_axes(view, sizes), indices.shape[:-1]
    if len(sliced) != 1 or dims.operand_batching_dims:
        return None
    if (axis := sliced[0]) not in dims.start_index_map or sizes[axis] != 1:
        return None
    chosen = _clipped(indices[..., dims.start_index_map.index(axis)], view.shape[axis]).ravel()
    fills = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    found: Any = None
    if not view.is_stacked(axis):
        found = view.look_up(axis, chosen)
    elif not fills and isinstance(chosen.size, int) and chosen.size > 0:
        others = (i for i in range(len(sizes)) if i != axis)
        found = view.take(axis, chosen).transpose((axis, *others))
    kept = [size for i, size in enumerate(sizes) if i not in dims.collapsed_slice_dims]
    if found is None or (found := found.reshape((*batch, *kept))) is None:
        return None
    if fills:
        is_inside: Any = True
        for place, indexed in enumerate(dims.start_index_map):
            index = indices[..., place]
            clipped = _clipped(index, view.shape[indexed] - sizes[indexed] + 1)
            is_inside &= index == clipped.astype(index.dtype)
        is_inside = jnp.reshape(is_inside, (*batch, *(1,) * len(kept)))
        found = jnp.where(is_inside, found, jnp.array(eqn.params["fill_value"], found.dtype))
    places = [i for i in range(len(eqn.output.shape)) if i not in dims.offset_dims]
    return found.transpose(np.argsort([*places, *dims.offset_dims]).tolist())


# These take a view and then arrays. A look-up gives an array.
VIEW_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((CAST, "pvary"), _cast),
    "reshard": _reshard,
    "stop_gradient": _stop_gradient,
    **dict.fromkeys((*COPIES, "sharding_constraint"), lambda eqn, view: view),
    "transpose": lambda eqn, view: view.transpose(eqn.params["permutation"]),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
# These take a view as any operand.
COMBINING_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mul", "div"), _scale),
    **dict.fromkeys(("concatenate", "stack"), _join),
}
