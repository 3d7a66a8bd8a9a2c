"""Rules for the equations that work on the blocks of a quantized cache without decoding them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import IDENTITIES, SLICES, keeps_elements, number_in
from jaxquant._rewriting.writes.spellings import write_of
from jaxquant._tracing.primitives import CAST, RESHAPES
from jaxquant._tracing.program import Equation, Var, bind
from jaxquant._types.arguments import FLOAT_DTYPES
from jaxquant.ops._attention.primitive import reading_caches
from jaxquant.ops._movement.write_windows import write_windows
from jaxquant.ops.formats.quantized_cache import QuantizedCache, decoded, encoded_like

# A result counts as an updated cache if only merging and rearranging primitives lead to it from a
# cache, and at least one of them merges.
_MERGING = {"concatenate", "dynamic_update_slice", "gather", "pad", "rev", "scatter", "stack"}
_MERGING |= {"scatter-add", "scatter_add", "select_n"}
_REARRANGING = {*RESHAPES, *IDENTITIES, CAST, "transpose"}
# These return their operands unchanged, whatever their dtype.
_PASSING_THROUGH = {*IDENTITIES, "device_put", "optimization_barrier"}
_MAX_DISTANCE = 6  # in equations, from an update to its one-hot mask


def apply_to_caches(eqn: Equation, operands: Sequence[Any]) -> Any:
    """Returns an equation's outputs, or None if it needs the floats of its caches."""
    cache, *others = operands
    if eqn.name in _PASSING_THROUGH:
        return _on_blocks(eqn, operands)
    if eqn.name == "jaxquant_attention":
        arrays, options = reading_caches(operands)
        return eqn.primitive.bind(*map(decoded, arrays), **(eqn.params | options))
    if eqn.name in ("concatenate", "stack"):
        return _join(eqn, operands)
    if not isinstance(cache, QuantizedCache):
        return None
    if write := write_of(eqn):
        return write_windows(cache, *write.windows(*others), write.clips)
    if keeps_elements(eqn) or eqn.name == "stop_gradient":
        return cache.reshape(eqn.output.shape)
    if eqn.name == "transpose":
        return cache.transpose(eqn.params["permutation"])
    if eqn.name == CAST and eqn.output.dtype in FLOAT_DTYPES:
        return cache._replace(float_dtype=eqn.output.dtype.name)
    if (
        eqn.name == "pad"
        and number_in(eqn.inputs[1]) == 0
        and not any(eqn.params["padding_config"][-1])
    ):
        return cache._replace(blocks=bind(eqn, cache.blocks, np.uint8(0)))
    if eqn.name in _RULES_ON_ROWS and _keeps_rows(eqn):
        blocks = _RULES_ON_ROWS[eqn.name](eqn, cache.blocks, *others)
        return jax.tree.map(lambda x: cache._replace(blocks=x), blocks)
    return None


def _on_blocks(eqn: Equation, operands: Sequence[Any]) -> Any:
    """Applies a pass-through equation to the caches' bytes. Returns None if it shards a row."""
    spec = getattr(eqn.params.get("sharding", eqn.params.get("dst_sharding")), "spec", ())
    if any(spec[len(eqn.output.shape) - 1 :]):
        return None
    leaves, structure = jax.tree.flatten(list(operands))
    outputs = jax.tree.unflatten(
        structure, jax.tree.leaves(eqn.primitive.bind(*leaves, **eqn.params))
    )
    return outputs if eqn.primitive.multiple_results else outputs[0]


def _keeps_rows(eqn: Equation) -> bool:
    """Returns whether a slice or a repetition leaves the last axis whole, and as the last."""
    shape = eqn.inputs[0].shape
    if eqn.name == "broadcast_in_dim" and eqn.params["broadcast_dimensions"][-1] + 1 < len(
        eqn.output.shape
    ):
        return False
    if eqn.name == "gather":
        numbers, last = eqn.params["dimension_numbers"], len(shape) - 1
        fills = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        is_last = numbers.offset_dims[-1:] == (len(eqn.output.shape) - 1,)
        is_kept = last not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return is_last and is_kept and not fills and eqn.params["slice_sizes"][-1] == shape[-1]
    is_whole = all(var.shape[-1:] == shape[-1:] for var in eqn.outputs)
    return is_whole and eqn.params.get("axis") != len(shape) - 1


def _resizing_last_axis(name: str) -> Callable[..., Any]:
    """Returns a rule for a primitive whose parameter `name` ends with the size of the last axis."""

    def rule(eqn: Equation, blocks: jax.Array, *others: Any) -> Any:
        sizes = (*eqn.params[name][:-1], blocks.shape[-1])
        changes = {name: sizes} | ({"fill_value": None} if eqn.name == "gather" else {})
        return eqn.primitive.bind(blocks, *others, **(eqn.params | changes))

    return rule


_RULES_ON_ROWS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _resizing_last_axis("shape"),
    "slice": _resizing_last_axis("limit_indices"),
    **dict.fromkeys(("dynamic_slice", "gather"), _resizing_last_axis("slice_sizes")),
    **dict.fromkeys(("split", "unstack"), bind),
}


def _join(eqn: Equation, parts: Sequence[Any]) -> QuantizedCache | None:
    """Concatenates or stacks caches and floats as a cache, or returns None on the last axis."""
    axis = eqn.params["dimension" if eqn.name == "concatenate" else "axis"]
    if axis == len(eqn.output.shape) - 1:
        return None
    first = next(part for part in parts if isinstance(part, QuantizedCache))
    blocks = [encoded_like(first, part).blocks for part in parts]
    return first._replace(blocks=getattr(jnp, eqn.name)(blocks, axis))


def as_result(
    value: Any, var: Var, values: Mapping[Var, Any], shapes: set[Any], keeps_slices: bool
) -> Any:
    """Returns a result as a quantized cache if it is an updated one, and otherwise as floats.

    `shapes` are those of the caches that the function was given. A slice of a cache is decoded,
    unless it has one of those shapes or `keeps_slices` is set.
    """
    if isinstance(value, QuantizedCache):
        return (
            value if keeps_slices or var.shape in shapes or not _is_slice(var) else decoded(value)
        )
    cache = (
        _updated_cache(var, values) if var.shape in shapes and var.dtype in FLOAT_DTYPES else None
    )
    return value if cache is None else encoded_like(cache, value)


def _is_slice(var: Var) -> bool:
    while var.source is not None and var.source.name in _REARRANGING:
        var = var.source.inputs[0]
    return var.source is not None and var.source.name in SLICES


def _updated_cache(result: Var, values: Mapping[Var, Any]) -> QuantizedCache | None:
    """Returns the cache whose floats were merged with other entries to give `result`, if any."""
    pending, seen = [(result, False)], set()
    while pending:
        var, is_merged = state = pending.pop()
        if is_merged and isinstance(values.get(var), QuantizedCache):
            return values[var]
        if state in seen or (eqn := var.source) is None:
            continue
        seen.add(state)
        merges = eqn.name in _MERGING or (eqn.name in ("add", "mul") and _has_one_hot(var))
        if merges or eqn.name in _REARRANGING:
            pending += [(x, is_merged or merges) for x in eqn.inputs if x.is_float]
    return None


def _has_one_hot(var: Var, distance: int = _MAX_DISTANCE) -> bool:
    """Returns whether a comparison for equality is among the last equations before `var`."""
    if (eqn := var.source) is None or distance == 0:
        return False
    return eqn.name == "eq" or any(_has_one_hot(x, distance - 1) for x in eqn.inputs)


def quantized_like(templates: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Quantizes each value whose template is a quantized cache, and decodes the others."""
    return [
        encoded_like(template, value) if isinstance(template, QuantizedCache) else decoded(value)
        for template, value in zip(templates, values, strict=True)
    ]


def has_caches(values: Sequence[Any]) -> bool:
    return any(isinstance(value, QuantizedCache) for value in values)
