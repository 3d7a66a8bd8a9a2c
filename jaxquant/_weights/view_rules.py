"""The steps that move a view about or pick from it. Each rule gives None where it cannot serve."""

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
    return dataclasses.replace(view, casts=(*view.casts, eqn)) if eqn.output.is_float else None


def _cut_axes(view: WeightView, sizes: Sequence[Any]) -> list[int]:
    """Those on which a slice is smaller than the view."""
    return [axis for axis, size in enumerate(view.shape) if size != sizes[axis]]


def _part(view: WeightView, axis: int, start: int, size: int) -> WeightView | None:
    """Equal parts of an axis count as a stack, as do query, key and value side by side."""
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
    for axis in _cut_axes(view, eqn.output.shape):
        if view is None or (strides and strides[axis] != 1):
            return None
        view = _part(view, axis, starts[axis], eqn.output.shape[axis])
    return view


def _split(eqn: Equation, view: WeightView) -> list[WeightView | None] | None:
    sizes = list(map(int, eqn.params["sizes"]))
    parts = [_part(view, eqn.params["axis"], sum(sizes[:i]), n) for i, n in enumerate(sizes)]
    return None if any(part is None for part in parts) else parts


def _unstack(eqn: Equation, view: WeightView) -> list[WeightView] | None:
    if not view.is_stacked(axis := eqn.params["axis"]):
        return None
    return [view.take(axis, np.array(index)) for index in range(view.shape[axis])]


def _in_range(indices: Any, size: int) -> jax.Array:
    most = min(size - 1, jnp.iinfo(indices.dtype).max)
    return jnp.clip(indices, 0, most).astype(np.int32)


def _dynamic_slice(eqn: Equation, view: WeightView, *starts: Any) -> Any:
    cut = _cut_axes(view, eqn.output.shape)
    if any(eqn.output.shape[axis] != 1 for axis in cut):
        return None
    for axis in cut:
        index = _in_range(starts[axis], view.shape[axis])
        if not view.is_stacked(axis):
            row = view.look_up(axis, index) if axis == cut[-1] else None
            return None if row is None else row.reshape(eqn.output.shape)
        view = view.take(axis, index.reshape(1))
    return view


def _gather(eqn: Equation, view: WeightView, indices: Any) -> Any:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    cut, batch = _cut_axes(view, sizes), indices.shape[:-1]
    if len(cut) != 1 or numbers.operand_batching_dims:
        return None
    if (axis := cut[0]) not in numbers.start_index_map or sizes[axis] != 1:
        return None
    chosen = _in_range(indices[..., numbers.start_index_map.index(axis)], view.shape[axis]).ravel()
    fills = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    found: Any = None
    if not view.is_stacked(axis):
        found = view.look_up(axis, chosen)
    elif not fills and isinstance(chosen.size, int) and chosen.size > 0:
        others = (i for i in range(len(sizes)) if i != axis)
        found = view.take(axis, chosen).transpose((axis, *others))
    kept = [size for i, size in enumerate(sizes) if i not in numbers.collapsed_slice_dims]
    if found is None or (found := found.reshape((*batch, *kept))) is None:
        return None
    if fills:
        is_inside: Any = True
        for place, own in enumerate(numbers.start_index_map):
            index = indices[..., place]
            inside = _in_range(index, view.shape[own] - sizes[own] + 1).astype(index.dtype)
            is_inside &= index == inside
        is_inside = jnp.reshape(is_inside, (*batch, *(1,) * len(kept)))
        found = jnp.where(is_inside, found, jnp.array(eqn.params["fill_value"], found.dtype))
    places = [i for i in range(len(eqn.output.shape)) if i not in numbers.offset_dims]
    return found.transpose(np.argsort([*places, *numbers.offset_dims]).tolist())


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
