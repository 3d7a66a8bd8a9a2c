"""Describes `dynamic_update_slice` and `scatter` as windows that are written into an array."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import (
    as_index,
    calling,
    is_local,
    keeps_elements,
    number_in,
    picked,
)
from jaxquant._tracing.primitives import CAST
from jaxquant._tracing.probing import known_array
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.arguments import FLOAT_DTYPES, saturate
from jaxquant.ops._movement.write_windows import write_windows
from jaxquant.ops.formats.quantized_cache import decoded

WRITE = "write"
_DTYPES = (*FLOAT_DTYPES, np.dtype(np.int8), np.dtype(np.uint8))


class Write(NamedTuple):
    """An update of an array, described as windows that are written into it."""

    operands: list[Var]
    windows: Callable[..., tuple[Any, jax.Array]]  # from the operands to windows and their starts
    clips: bool  # whether a window that reaches outside is moved inside, instead of being dropped

    def equation(self, array: Var, output: Var) -> Equation:
        def write(into: Any, *operands: Any) -> Any:
            return write_windows(into, *self.windows(*operands), self.clips)

        return calling(WRITE, write, [array, *self.operands], output, write=self)


def write_of(eqn: Equation) -> Write | None:
    """Returns what an equation writes into its first operand, if the kernel can do that."""
    if eqn.name == WRITE:
        return eqn.params["write"]
    if eqn.name != "dynamic_update_slice" and not _overwrites(eqn):
        return None
    if not (is_writable(eqn.output) and all(map(is_local, eqn.inputs))):
        return None
    if eqn.name == "dynamic_update_slice":
        return Write(eqn.inputs[1:], _one_window, True)
    clips = eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return Write(eqn.inputs[1:], lambda *given: _scattered(eqn.params, *given), clips)


def _overwrites(eqn: Equation) -> bool:
    """Returns whether `eqn` is a scatter that sets its windows, and applies no function to them."""
    return eqn.name == "scatter" and eqn.params["update_jaxpr"] is None


def is_writable(var: Var) -> bool:
    return var.dtype in _DTYPES and len(var.shape) > 0 and is_local(var)


def as_starts(indices: Any) -> jax.Array:
    return jnp.asarray(saturate(jnp.asarray(indices), np.int32), np.int32)


def _one_window(update: Any, *starts: Any) -> tuple[Any, jax.Array]:
    return update.reshape((1, *update.shape)), jnp.stack(list(map(as_starts, starts)))[None]


def _window_shape(numbers: Any, updates: Any) -> list[int]:
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    rank = len(single) + len(numbers.update_window_dims)
    return [1 if axis in single else next(sizes) for axis in range(rank)]


def _scattered(params: Any, indices: Any, updates: Any) -> tuple[Any, jax.Array]:
    numbers, lead = params["dimension_numbers"], indices.shape[:-1]
    window = _window_shape(numbers, updates)
    starts = [jnp.zeros(lead, np.int32)] * len(window)
    for place, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis] = as_starts(indices[..., place])
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for axis, place in pairs:
        starts[axis] = jax.lax.broadcasted_iota(np.int32, lead, place)
    others = (axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims)
    updates = decoded(updates).transpose((*others, *numbers.update_window_dims))
    return updates.reshape(math.prod(lead), *window), jnp.stack(starts, -1).reshape(-1, len(window))


def replaced_part(eqn: Equation) -> tuple[Var, dict[int, int | Var]] | None:
    """Recognises an update of one whole part, such as a layer of a stack.

    Returns the new part, and its index on each axis that it does not span.
    """
    if eqn.name == "dynamic_update_slice":
        update, window, starts = eqn.inputs[1], eqn.inputs[1].shape, dict(enumerate(eqn.inputs[2:]))
    elif _overwrites(eqn) and math.prod(eqn.inputs[1].shape[:-1]) == 1:
        numbers, update = eqn.params["dimension_numbers"], eqn.inputs[2]
        window, axes = tuple(_window_shape(numbers, update)), numbers.scatter_dims_to_operand_dims
        entries = _entries(eqn.inputs[1])
        if len(entries) != len(axes) or any(window[axis] > 1 for axis in axes):
            return None
        starts = dict(zip(axes, entries, strict=True))
        known = ((number_in(i) if isinstance(i, Var) else i, axis) for axis, i in starts.items())
        if any(i is not None and not 0 <= i < eqn.output.shape[axis] for i, axis in known):
            return None
    else:
        return None
    whole = eqn.output.shape
    cut = [axis for axis, size in enumerate(window) if size != whole[axis]]
    if any(window[axis] != 1 or axis not in starts for axis in cut):
        return None
    return update, {axis: as_index(starts[axis], whole[axis]) for axis in cut}


def _entries(indices: Var) -> list[Any]:
    """Returns the scalars of which a vector of indices was made, or nothing if that is unknown."""
    eqn = indices.source
    if indices.size == 1:
        return [indices]
    if eqn is not None and eqn.name == "concatenate":
        return [entry for part in eqn.inputs for entry in _entries(part)]
    known = None if indices.varies else known_array(indices)
    return [] if known is None else known.ravel().tolist()


def origin_of(var: Var) -> Var:
    """Follows a tensor back through writes, reshapes, casts and stacks of its own parts."""
    while (eqn := var.source) is not None and (
        eqn.name in (CAST, "concatenate", "stack")
        or keeps_elements(eqn)
        or write_of(eqn)
        or picked(var) is not None
    ):
        var = eqn.inputs[0]
    return var
