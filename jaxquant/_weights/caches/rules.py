"""Rules for the equations that work on the blocks of a quantized cache without decoding them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._rewriting.program import Function, keeps_elements
from jaxquant._tracing.primitives import CAST
from jaxquant._tracing.program import Equation, Var, bind
from jaxquant._types.arguments import FLOAT_DTYPES
from jaxquant.ops._attention.primitive import reading_caches
from jaxquant.ops.formats.quantized_cache import QuantizedCache, decoded, encoded_like

# An update that no kernel took is made of these, and has one of the first kind.
_MERGING = {"add", "concatenate", "dynamic_update_slice", "gather", "pad", "rev", "scatter"}
_MERGING |= {"scatter-add", "scatter_add", "select_n", "stack"}
_PASSING = {CAST, "broadcast_in_dim", "copy", "mul", "reshape", "squeeze", "transpose"}


def apply_to_caches(eqn: Equation, operands: Sequence[Any]) -> Any:
    """Returns an equation's outputs, or None if it needs the floats of its caches."""
    cache, *others = operands
    if isinstance(eqn.primitive, Function):
        return eqn.primitive.bind(*operands)
    if eqn.name == "jaxquant_attention":
        arrays, options = reading_caches(operands)
        return eqn.primitive.bind(*map(decoded, arrays), **(eqn.params | options))
    if eqn.name in ("concatenate", "stack"):
        return _join(eqn, operands)
    if not isinstance(cache, QuantizedCache):
        return None
    if keeps_elements(eqn) or eqn.name == "stop_gradient":
        return cache.reshape(eqn.output.shape)
    if eqn.name == "transpose":
        return cache.transpose(eqn.params["permutation"])
    if eqn.name == CAST and eqn.output.dtype in FLOAT_DTYPES:
        return cache._replace(float_dtype=eqn.output.dtype.name)
    if eqn.name in _SLICES and _keeps_rows(eqn):
        blocks = _SLICES[eqn.name](eqn, cache.blocks, *others)
        return jax.tree.map(lambda x: cache._replace(blocks=x), blocks)
    return None


def _keeps_rows(eqn: Equation) -> bool:
    """Returns whether a slice leaves the last axis whole, and as the last."""
    shape = eqn.inputs[0].shape
    if eqn.name == "gather":
        numbers, last = eqn.params["dimension_numbers"], len(shape) - 1
        fills = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        is_last = numbers.offset_dims[-1:] == (len(eqn.output.shape) - 1,)
        is_kept = last not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return is_last and is_kept and not fills and eqn.params["slice_sizes"][-1] == shape[-1]
    is_whole = all(var.shape[-1:] == shape[-1:] for var in eqn.outputs)
    return is_whole and eqn.params.get("axis") != len(shape) - 1


def _with_last(name: str) -> Callable[..., Any]:
    """Returns a rule for a primitive whose parameter `name` ends with the size of the last axis."""

    def rule(eqn: Equation, blocks: jax.Array, *others: Any) -> Any:
        sizes = (*eqn.params[name][:-1], blocks.shape[-1])
        changes = {name: sizes} | ({"fill_value": None} if eqn.name == "gather" else {})
        return eqn.primitive.bind(blocks, *others, **(eqn.params | changes))

    return rule


_SLICES: dict[str, Callable[..., Any]] = {
    "slice": _with_last("limit_indices"),
    **dict.fromkeys(("dynamic_slice", "gather"), _with_last("slice_sizes")),
    **dict.fromkeys(("split", "unstack"), bind),
}


def _join(eqn: Equation, parts: Sequence[Any]) -> QuantizedCache | None:
    axis = eqn.params["dimension" if eqn.name == "concatenate" else "axis"]
    if axis == len(eqn.output.shape) - 1:
        return None
    first = next(part for part in parts if isinstance(part, QuantizedCache))
    blocks = [encoded_like(first, part).blocks for part in parts]
    return first._replace(blocks=getattr(jnp, eqn.name)(blocks, axis))


def as_result(value: Any, var: Var, values: Mapping[Var, Any], shapes: set[Any]) -> Any:
    """Returns a result as a quantized cache if it is an updated one, and otherwise as floats.

    `shapes` are those of the caches that the function was given.
    """
    if isinstance(value, QuantizedCache):
        is_joined = var.source is not None and var.source.name in ("concatenate", "stack")
        return value if var.shape in shapes or is_joined else decoded(value)
    cache = _updated(var, values) if var.shape in shapes and var.dtype in FLOAT_DTYPES else None
    return value if cache is None else encoded_like(cache, value)


def _updated(result: Var, values: Mapping[Var, Any]) -> QuantizedCache | None:
    """Returns the cache whose floats were merged with other entries to give `result`, if any."""
    pending, seen = [(result, False)], set()
    while pending:
        var, is_merged = state = pending.pop()
        if is_merged and isinstance(values.get(var), QuantizedCache):
            return values[var]
        if state not in seen and (eqn := var.source) and eqn.name in _MERGING | _PASSING:
            seen.add(state)
            adds_number = eqn.name == "add" and min(x.size for x in eqn.inputs) == 1
            is_merged |= eqn.name in _MERGING and not adds_number
            pending += [(x, is_merged) for x in eqn.inputs if x.is_float]
    return None


def alike(models: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Quantizes each value whose model is a quantized cache, and decodes the others."""
    return [
        encoded_like(model, value) if isinstance(model, QuantizedCache) else decoded(value)
        for model, value in zip(models, values, strict=True)
    ]


def has_caches(values: Sequence[Any]) -> bool:
    return any(isinstance(value, QuantizedCache) for value in values)
