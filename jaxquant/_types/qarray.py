"""QArray: integer codes together with what they mean."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._types.arguments import (
    ArrayLike,
    as_axis,
    as_integers,
    cast,
    in_range,
    is_concrete,
    on_host,
    require_instance,
)
from jaxquant._types.indexing import index_parameter, normalize_index
from jaxquant._types.pytree import Pytree, summarize
from jaxquant._types.qparams import QParams, Shape, lay_out, nearest_zero_point
from jaxquant._types.qtype import QType, name_of


class QArray(Pytree):
    """Codes that stand for the real numbers `scale * (values - zero_point)`. A pytree.

    `scale` (float32) and `zero_point` (int32) have the rank of `values`, and each of their sizes
    divides its size there: 1 is shared by the whole axis, and `k` cuts the axis into `k` blocks.
    The shapes alone carry the granularity, so a QArray that `vmap`, `scan` or `shard_map` has
    stacked still means the same numbers.

    Args:
        values: Codes in the dtype and range of `params.qtype`.
        params: Their parameters.

    Example:
        >>> QArray([1, 3, 5], QParams(0.5, 1))
        QArray([1, 3, 5], scale=0.5, zero_point=1, qtype=QASYMM8_SIGNED)
    """

    _leaves = ("values", "scale", "zero_point")
    _static = ("qtype",)

    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array
    qtype: QType
    # `_primitives/dequantize.py` sets this, since importing it from here would form a cycle.
    _dequantize: ClassVar[Callable[["QArray", DTypeLike], jax.Array]]

    def __init__(self, values: ArrayLike, params: QParams) -> None:
        require_instance("params", params, QParams)
        qtype = params.qtype
        codes = as_integers("values", values, qtype.dtype)
        if qtype.narrow or qtype.bits % 8:
            in_range("values", qtype.qmin, qtype.qmax, repr(qtype)).enforce(codes)
        are_concrete = all(map(is_concrete, jax.tree.leaves(params)))
        convert = _parameters_on_host if are_concrete else _parameters_for_shape
        scale, zero_point = convert(params, codes.shape)
        vars(self).update(values=codes, scale=scale, zero_point=zero_point, qtype=qtype)

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def params(self) -> QParams:
        """The parameters in their simplest form: per tensor, per axis or per block."""
        check_structure("this QArray", self)
        parameters = (self.scale, self.zero_point)
        counts = [
            next((p.shape[i] for p in parameters if p.shape[i] != 1), 1) for i in range(self.ndim)
        ]
        varying = [i for i, count in enumerate(counts) if count != 1]
        blocked = [i for i in varying if counts[i] != self.shape[i]]
        axis = blocked[-1] if blocked else varying[0] if len(varying) == 1 else None

        def simplify(parameter: Any) -> Any:
            if parameter.size == 1:
                return parameter.reshape(())
            if axis is not None and not blocked:
                return parameter.reshape(-1)
            # A QParams has blocks along one axis only.
            for i in blocked:
                wanted = counts[i] if i == axis else self.shape[i]
                parameter = parameter.repeat(wanted // parameter.shape[i], i)
            return parameter

        scale, zero_point = (simplify(on_host(p)) for p in parameters)
        return QParams._unchecked(
            scale=cast(scale, np.float32),
            zero_point=cast(zero_point, np.float32),
            qtype=self.qtype,
            axis=axis,
            block_size=self.shape[blocked[-1]] // counts[blocked[-1]] if blocked else None,
        )

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The real numbers; the same as `jaxquant.dequantize(self, dtype)`."""
        return self._dequantize(dtype)

    def in_axes(self, axis: int = 0) -> Self:
        """The `in_axes` entry that maps `jax.vmap` over `axis`, sharing what is shared along it.

        Example:
            >>> q = QArray([[1, 2], [3, 4]], QParams(0.5))
            >>> jax.vmap(lambda row: row.dequantize().sum(), in_axes=(q.in_axes(0),))(q)
            Array([1.5, 3.5], dtype=float32)
        """
        axis = as_axis("axis", axis, self.ndim)

        def mapped_axis(parameter: jax.Array) -> int | None:
            if parameter.shape[axis] not in (1, self.shape[axis]):
                raise ValueError(f"axis must be one without blocks to map over it, got {axis}")
            return axis if parameter.shape[axis] == self.shape[axis] else None

        return self._replace(
            values=axis, scale=mapped_axis(self.scale), zero_point=mapped_axis(self.zero_point)
        )

    def _type_name(self) -> str | None:
        """Gives signed 8-bit types no name, since their leaves all stand for the same numbers."""
        return None if self.qtype.signed and self.qtype.bits == 8 else name_of(self.qtype)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        values, *parameters = leaves
        # Entering `vmap` through `in_axes`, shared parameters still have the axis that the values
        # lost. Shapes cannot tell which one that was, but `batch_dim` of the values' tracer can. It
        # is not public, so the tests of `in_axes` run on the oldest and the newest jax.
        if isinstance(values, jax.core.Tracer):
            axis = getattr(values, "batch_dim", None)
            parameters = [
                p.squeeze(axis)
                if axis is not None and jnp.ndim(p) == values.ndim + 1 and p.shape[axis] == 1
                else p
                for p in parameters
            ]
        return super()._unflatten(static, (values, *parameters))

    def __getitem__(self, index: Any) -> "QArray":
        """Indexes as `jax.numpy` does. Per-axis parameters follow their axis."""
        check_structure("this QArray", self)
        entries = normalize_index(index, self.shape)
        scale, zero_point = (
            index_parameter(p, self.shape, entries) for p in (self.scale, self.zero_point)
        )
        return self._replace(
            values=jnp.asarray(self.values)[entries], scale=scale, zero_point=zero_point
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a QArray is not a plain array: take .dequantize() for its real numbers, "
            "or .values for its codes"
        )

    def __repr__(self) -> str:
        return (
            f"QArray({summarize(self.values)}, scale={summarize(self.scale, squeeze=True)}, "
            f"zero_point={summarize(self.zero_point, squeeze=True)}, qtype={self.qtype})"
        )


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _parameters_for_shape(params: QParams, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Returns the scale and the int32 zero point that a QArray of `shape` holds for `params`."""
    scale, zero_point = lay_out(params, shape)
    return scale, nearest_zero_point(zero_point, params.qtype)


def _parameters_on_host(params: QParams, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Computes `_parameters_for_shape` in NumPy, which avoids a compilation for each shape."""
    scale, zero_point = lay_out(params, shape, np)
    return cast(scale, np.float32), cast(nearest_zero_point(zero_point, params.qtype, np), np.int32)


def check_structure(name: str, q: QArray) -> None:
    """Checks the dtypes and shapes of the leaves of `q`, which `jax.tree.map` can change."""
    require_instance(name, q, QArray)
    for field, dtype in zip(q._leaves, (q.qtype.dtype.name, "float32", "int32"), strict=True):
        leaf = getattr(q, field)
        if (got := getattr(leaf, "dtype", type(leaf).__name__)) != np.dtype(dtype):
            raise TypeError(f"the {field} of {name} must be {np.dtype(dtype)}, got {got}")
        if leaf.ndim != q.ndim or not all(map(_divides, leaf.shape, q.shape)):
            raise ValueError(
                f"the {field} of {name} must have the rank of its values and sizes that divide "
                f"their shape {q.shape}, got shape {leaf.shape}"
            )


def _divides(count: Any, size: Any) -> bool:
    return count in (1, size) or (count != 0 and size % count == 0)
