"""Rules that reshape, cast, slice or index a view. Each returns None where it cannot apply."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._tracing.primitives import CAST, COPIES, RESHAPES
from jaxquant._tracing.program import Equation
from jaxquant._weights.views import WeightView


def _reshape(eqn: Equation, view: WeightView, *sizes: Any) -> WeightView | None:
    order = eqn.params.get("dimensions") if eqn.name == "reshape" else None
    if eqn.name == "broadcast_in_dim":
        order = np.argsort(eqn.params["broadcast_dimensions"]).tolist()
    return view.transpose(order or range(len(view.axes))).reshape(eqn.output.shape)


def _cast(eqn: Equation, view: WeightView) -> WeightView | None:
    """Records a cast to a float of 16 bits or more. Any other needs the decoded weights."""
    is_fine = eqn.output.is_float and eqn.output.dtype.itemsize > 1
    return dataclasses.replace(view, casts=(*view.casts, eqn)) if is_fine else None


def _sliced_axes(view: WeightView, sizes: Sequence[Any]) -> list[int]:
    """Returns the axes on which a slice of these sizes is smaller than the view."""
    return [axis for axis, size in enumerate(view.shape) if size != sizes[axis]]


def _slice_axis(view: WeightView, axis: int, start: int, size: int) -> WeightView | None:
    """Slices one axis. Its equal parts count as a stack, as in a fused query, key and value."""
    before, (whole, *after) = view.shape[:axis], view.shape[axis:]
    if not all(isinstance(number, int | np.integer) for number in (start, size)) or size == 0:
        return None
    if whole % size == start % size == 0:
        parts = view.reshape((*before, whole // size, size, *after))
        if parts is not None and parts.is_stacked(axis):
            return parts.take(axis, np.array(start // size))
    if view.is_stacked(axis):
        return view.take(axis, np.arange(start, start + size))
    return None


def _slice(eqn: Equation, view: Any) -> WeightView | None:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    for axis in _sliced_axes(view, eqn.output.shape):
        if view is None or (strides and strides[axis] != 1):
            return None
        view = _slice_axis(view, axis, starts[axis], eqn.output.shape[axis])
    return view


def _split(eqn: Equation, view: WeightView) -> list[WeightView | None] | None:
    sizes = list(map(int, eqn.params["sizes"]))
    parts = [_slice_axis(view, eqn.params["axis"], sum(sizes[:i]), n) for i, n in enumerate(sizes)]
    return None if any(part is None for part in parts) else parts


def _unstack(eqn: Equation, view: WeightView) -> list[WeightView] | None:
    if not view.is_stacked(axis := eqn.params["axis"]):
        return None
    return [view.take(axis, np.array(index)) for index in range(view.shape[axis])]


def _clipped(indices: Any, size: int) -> jax.Array:
    last = min(size - 1, jnp.iinfo(indices.dtype).max)
    return jnp.clip(indices, 0, last).astype(np.int32)


def _dynamic_slice(eqn: Equation, view: WeightView, *starts: Any) -> Any:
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


def _gather(eqn: Equation, view: WeightView, indices: Any) -> Any:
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


VIEW_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((CAST, "pvary", "stop_gradient"), _cast),
    **dict.fromkeys((*COPIES, "sharding_constraint"), lambda eqn, view: view),
    "transpose": lambda eqn, view: view.transpose(eqn.params["permutation"]),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
