"""Layers that move or repeat elements."""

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
    """A size of -1 is the tensor's own."""
    return jnp.broadcast_to(x, (x.shape[0], *shape[1:]) if shape[:1] == (-1,) else shape)


def _pad_floats(x: jax.Array, *, widths: Any, value: Any = 0, mode: str = "constant") -> jax.Array:
    """`jnp.pad` would make empty pieces, which a prepared plan does not take."""
    if mode == "constant":
        return jnp.pad(x, widths, constant_values=value)
    for axis, (before, after) in enumerate(widths):
        size, skipped, pieces = x.shape[axis], int(mode == "reflect"), [x]
        for place, width in ((0, before), (2, after)):
            if width:
                length = 1 if mode == "edge" else width
                start = size - skipped - length if place else skipped
                piece = lax.slice_in_dim(x, start, start + length, axis=axis)
                pieces.insert(
                    place, piece.repeat(width, axis) if mode == "edge" else jnp.flip(piece, axis)
                )
        x = jnp.concatenate(pieces, axis)
    return x


def _pad(
    x: QArray, *, to: QParams, code: Any = None, value: float = 0, **options: Any
) -> jax.Array:
    """It pads with the real `value`, unless a file names the `code`."""
    if code is None:
        code = quantize(np.float32(value), x.params).values if value else x.zero_point.reshape(())
    return _pad_floats(x.values, value=jnp.asarray(code).astype(x.values.dtype), **options)


def _resize(target: Any, x: QArray, *, to: QParams, size: Any, method: str, **flags: Any) -> Any:
    return ops.resize(x, size, method, rounding="double", **flags)


def _at_one_batch(xs: Any) -> list[Any]:
    """A constant holds one example, which serves all."""
    whole: Any = next((x for x in xs if x.shape[0] != 1), None)

    def repeated(x: jax.Array) -> jax.Array:
        return with_rows_like(_broadcast(x, shape=(whole.shape[0], *x.shape[1:])), whole)

    return [repeated(x) if whole is not None and x.shape[0] == 1 else x for x in xs]


def _concatenate_floats(*xs: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate(_at_one_batch(xs) if axis else xs, axis)


def _concatenate(target: Any, *xs: Any, axis: int, to: QParams | None = None) -> jax.Array:
    """The operator itself requantizes uint8, and an operator before it does so for the others."""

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


def _moving(name: str, move: Any, keeps_examples_apart: Any, in_integers: Any = None) -> Kind:
    def move_codes(x: QArray, *others: Any, to: QParams, **options: Any) -> jax.Array:
        return move(x.values, *others, **options)

    return Kind(
        name=name,
        in_integers=in_integers or on_any_target(move_codes),
        in_float=move,
        result_params="kept",
        input_widths=("any",),
        keeps_examples_apart=keeps_examples_apart,
    )


KINDS = [
    _moving("reshape", jnp.reshape, always),
    _moving("transpose", jnp.transpose, lambda use: use.options["axes"][0] == 0),
    *(
        _moving(name, _slice, lambda use: use.options["bounds"][0] == (None, None, 1))
        for name in ("slice", "split")
    ),
    _moving("broadcast", _broadcast, lambda use: use.options["shape"][0] == -1),
    _moving("gather", _gather, lambda use: use.options["axis"] > 0 and not use.inputs_vary[1]),
    _moving("gather_nd", _gather_nd, lambda use: False),
    _moving(
        "pad", _pad_floats, lambda use: use.options["widths"][0] == (0, 0), on_any_target(_pad)
    ),
    _moving("resize", resize_floats, always, _resize),
    Kind(
        name="concatenate",
        in_integers=_concatenate,
        in_float=_concatenate_floats,
        input_widths=("same",),
        keeps_examples_apart=_joins_examples_apart,
    ),
]
