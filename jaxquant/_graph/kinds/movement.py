"""Layers that rearrange or repeat elements: reshape, transpose, slice, gather, pad and so on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant import ops
from jaxquant._graph.kind import Kind, Usage, always, on_any_target
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.sharding import with_rows_like
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._movement.resize import resize_floats


def _slice(x: jax.Array, *, bounds: Any, shape: Any) -> jax.Array:
    return x[tuple(slice(*triple) for triple in bounds)].reshape(shape)


def _broadcast(x: jax.Array, *, shape: Any) -> jax.Array:
    """Broadcasts `x` to `shape`, in which a first size of -1 keeps the size of axis 0."""
    return jnp.broadcast_to(x, (x.shape[0], *shape[1:]) if shape[:1] == (-1,) else shape)


def _pad_floats(x: jax.Array, *, widths: Any, value: Any = 0, mode: str = "constant") -> jax.Array:
    """Pads like `jnp.pad`, but without the empty slices that a native plan does not take."""
    if mode == "constant":
        return jnp.pad(x, widths, constant_values=value)
    for axis, (before, after) in enumerate(widths):
        size, skipped, pieces = x.shape[axis], int(mode == "reflect"), [x]
        for position, width in ((0, before), (2, after)):
            if width:
                length = 1 if mode == "edge" else width
                start = size - skipped - length if position else skipped
                piece = lax.slice_in_dim(x, start, start + length, axis=axis)
                border = piece.repeat(width, axis) if mode == "edge" else jnp.flip(piece, axis)
                pieces.insert(position, border)
        x = jnp.concatenate(pieces, axis)
    return x


def _pad(
    x: QArray, *, to: QParams, code: Any = None, value: float = 0, **options: Any
) -> jax.Array:
    """Pads codes with the real number `value`, or with `code` if a file gives one."""
    if code is None:
        code = quantize(np.float32(value), x.params).values if value else x.zero_point.reshape(())
    return _pad_floats(x.values, value=jnp.asarray(code).astype(x.values.dtype), **options)


def _resize(target: Any, x: QArray, *, to: QParams, size: Any, method: str, **flags: Any) -> Any:
    return ops.resize(x, size, method, rounding="double", **flags)


def _with_common_batch(xs: Any) -> list[Any]:
    """Broadcasts each tensor of one example, such as a constant, to the batch of the others."""
    whole: Any = next((x for x in xs if x.shape[0] != 1), None)

    def repeated(x: jax.Array) -> jax.Array:
        return with_rows_like(_broadcast(x, shape=(whole.shape[0], *x.shape[1:])), whole)

    return [repeated(x) if whole is not None and x.shape[0] == 1 else x for x in xs]


def _concatenate_floats(*xs: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate(_with_common_batch(xs) if axis else xs, axis)


def _concatenate(target: Any, *xs: Any, axis: int, to: QParams | None = None) -> jax.Array:
    """Requantizes and joins tensors. As in a file, uint8 is requantized by the operator itself."""

    def codes_of(x: QArray) -> jax.Array:
        if x.values.dtype == np.uint8 and x.qtype == to.qtype:  # type: ignore[union-attr]
            return ops.concatenate([x], to=to, rounding="double").values
        return target.compute("requantize", x, to=to).values

    return _concatenate_floats(*(xs if to is None else map(codes_of, xs)), axis=axis)


def _joins_examples_apart(use: Usage) -> bool:
    pairs = zip(use.input_shapes, use.inputs_vary, strict=True)
    return use.options["axis"] != 0 and all(varies or shape[0] == 1 for shape, varies in pairs)


def _gather(x: jax.Array, indices: Any, *, axis: int) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")


def _gather_nd(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[tuple(jnp.moveaxis(indices, -1, 0))].get(mode="clip", wrap_negative_indices=False)


def _rearranging(
    name: str, operator: Any, keeps_examples_apart: Any, in_integers: Any = None
) -> Kind:
    def on_codes(x: QArray, *others: Any, to: QParams, **options: Any) -> jax.Array:
        return operator(x.values, *others, **options)

    return Kind(
        name=name,
        in_integers=in_integers or on_any_target(on_codes),
        in_float=operator,
        result_params="kept",
        input_widths=("any",),
        keeps_examples_apart=keeps_examples_apart,
    )


KINDS = [
    _rearranging("reshape", jnp.reshape, always),
    _rearranging("transpose", jnp.transpose, lambda use: use.options["axes"][0] == 0),
    *(
        _rearranging(name, _slice, lambda use: use.options["bounds"][0] == (None, None, 1))
        for name in ("slice", "split")
    ),
    _rearranging("broadcast", _broadcast, lambda use: use.options["shape"][0] == -1),
    _rearranging("gather", _gather, lambda use: use.options["axis"] > 0 and not use.inputs_vary[1]),
    _rearranging("gather_nd", _gather_nd, lambda use: False),
    _rearranging(
        "pad", _pad_floats, lambda use: use.options["widths"][0] == (0, 0), on_any_target(_pad)
    ),
    _rearranging("resize", resize_floats, always, _resize),
    Kind(
        name="concatenate",
        in_integers=_concatenate,
        in_float=_concatenate_floats,
        input_widths=("same",),
        keeps_examples_apart=_joins_examples_apart,
    ),
]
