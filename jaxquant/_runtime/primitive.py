"""Makes a JAX primitive from a jnp definition and a native kernel.

This module and assertion.py are the only users of JAX's extension API.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxquant._runtime import backend as backends
from jaxquant._types.qtype import QType

BatchAxes = Sequence[int | None]

_ATTRIBUTE_TYPES: dict[type, Callable[[Any], Any]] = {
    int: np.int64,
    float: np.float32,
    tuple: functools.partial(np.array, dtype=np.int64),
}


class Operation:
    """A primitive whose operands have one rank and broadcast against each other.

    Args:
        name: The primitive is `jaxquant_<name>`, and its kernel the custom-call target
            `jaxquant_<name>_v<version>`.
        definition: What it computes, in jnp, with 64-bit types enabled. It takes the operands, and
            static options by keyword. It gives the abstract evaluation, and the lowering wherever
            the kernel does not run. An option whose name ends in "axes" is a tuple of axes, which
            follows `vmap`.
        has_kernel: Whether there is a kernel for the given options.
        multiple_results: Whether the definition returns a tuple.
        batches_in_front: Whether the last axes have roles, so that only those before them
            broadcast. `vmap` then adds its axis in front.
        implied: The options that the kernel reads from its buffers instead, as it does dtypes
            and axes.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        *,
        version: int = 1,
        has_kernel: Callable[..., bool] = lambda **options: True,
        multiple_results: bool = False,
        batches_in_front: bool = False,
        implied: Sequence[str] = (),
    ) -> None:
        self._batches_in_front, self._implied = batches_in_front, implied
        self._definition, self._has_kernel = definition, has_kernel
        self._kernel = jax.ffi.ffi_lowering(f"jaxquant_{name}_v{version}")
        self._primitive = primitive = Primitive(f"jaxquant_{name}")
        primitive.multiple_results = multiple_results
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, self._lower_definition)
        mlir.register_lowering(primitive, self._lower_for_cpu, platform="cpu")

    def __call__(self, *operands: jax.Array, **options: Any) -> Any:
        return self._primitive.bind(*_vary_alike(operands), backend=backends.requested(), **options)

    def define_jvp(self, tangent: Callable[..., Any]) -> None:
        """`tangent(operands, tangents, **options)` gets None for each tangent that is zero."""

        def jvp(operands: Any, tangents: Any, *, backend: str, **options: Any) -> Any:
            nonzero = [None if _is_zero(t) else t for t in tangents]
            result = self._primitive.bind(*operands, backend=backend, **options)
            with backends.use_backend(backend):
                return result, tangent(operands, nonzero, **options)

        ad.primitive_jvps[self._primitive] = jvp

    def define_transpose(self, transpose: Callable[..., Any]) -> None:
        """`transpose(cotangent, operands, **options)` gives a cotangent for each linear operand.

        It sees those operands as ShapeDtypeStructs. Its cotangents may be broadcast against them.
        """

        def rule(cotangent: Any, *operands: Any, backend: str, **options: Any) -> Any:
            described = [
                jax.ShapeDtypeStruct(o.aval.shape, o.aval.dtype) if ad.is_undefined_primal(o) else o
                for o in operands
            ]
            with backends.use_backend(backend):
                found = transpose(
                    jax.tree.map(ad.instantiate_zeros, cotangent, is_leaf=_is_zero),
                    described,
                    **options,
                )
            return [
                sum_to(result, operand.aval.shape) if ad.is_undefined_primal(operand) else None
                for operand, result in itertools.zip_longest(operands, found)
            ]

        ad.primitive_transposes[self._primitive] = rule

    def refuse_gradients(self, name: str) -> None:
        """For an integer result, whose gradient JAX would silently take to be zero."""

        def refuse(*args: Any, **options: Any) -> None:
            raise TypeError(
                f"jaxquant.{name} gives integers, which have no gradient. To train through it, use "
                "jaxquant.fake_quantize; to hold it constant, pass its arguments through "
                "jax.lax.stop_gradient."
            )

        self.define_jvp(refuse)

    def _run_eagerly(self, *operands: jax.Array, **options: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(self._primitive, **options)(*operands)

    def _abstract_eval(self, *avals: Any, backend: str, **options: Any) -> Any:
        with jax.enable_x64(True):
            traced = jax.make_jaxpr(functools.partial(self._definition, **options))(*avals)
        return traced.out_avals if self._primitive.multiple_results else traced.out_avals[0]

    def _batch(self, operands: Sequence[jax.Array], axes: BatchAxes, /, **options: Any) -> Any:
        # The data keeps its layout, and what is not mapped gets an axis of size 1.
        place = 0 if self._batches_in_front else axes[0] or 0
        aligned = [
            jnp.expand_dims(operand, place) if axis is None else jnp.moveaxis(operand, axis, place)
            for operand, axis in zip(operands, axes, strict=True)
        ]
        for name in filter(lambda name: name.endswith("axes"), options):
            options[name] = tuple(axis + (axis >= place) for axis in options[name])
        result = self._primitive.bind(*aligned, **options)
        return result, [place] * len(result) if self._primitive.multiple_results else place

    def _lower_definition(self, ctx: Any, *operands: Any, backend: str, **options: Any) -> Any:
        # Symbolic sizes have the default integer type, which 64-bit mode changes.
        int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        ctx = ctx.replace(dim_var_values=[stablehlo.convert(int64, v) for v in ctx.dim_var_values])
        with jax.enable_x64(True):
            lower = mlir.lower_fun(
                self._definition, multiple_results=self._primitive.multiple_results
            )
            return lower(ctx, *operands, **options)

    def _lower_for_cpu(self, ctx: Any, *operands: Any, backend: str, **options: Any) -> Any:
        # XLA cannot partition a custom call, and would gather its operands on every device.
        is_whole = _sees_whole_operands(ctx.module_context.axis_context)
        if backend == backends.JNP or not (is_whole and self._has_kernel(**options)):
            return self._lower_definition(ctx, *operands, backend=backend, **options)
        stated = {name: option for name, option in options.items() if name not in self._implied}
        return self._kernel(ctx, *operands, backend=backend, **_attributes(stated))


def no_kernel(**options: Any) -> bool:
    return False


def sum_to(array: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    """The transpose of broadcasting from `shape`."""
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(axes, keepdims=True) if axes else array


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


@functools.cache
def _compiled(primitive: Primitive, **options: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(primitive.bind, **options))


def _attributes(options: dict[str, Any]) -> dict[str, Any]:
    """Options as the handlers take them."""
    attributes: dict[str, Any] = {}
    for name, option in options.items():
        if isinstance(option, QType):
            attributes.update(qmin=np.int32(option.qmin), qmax=np.int32(option.qmax))
        elif not (isinstance(option, np.dtype) or name.endswith("axes")):
            convert = _ATTRIBUTE_TYPES.get(type(option))
            attributes[name] = convert(option) if convert else option
    return attributes


def _sees_whole_operands(context: Any) -> bool:
    """True on one device, and inside a `shard_map` over every axis of its mesh."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(size == 1 or axis in context.manual_axes for axis, size in sizes.items())
    return context.num_devices == 1


def _vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks every operand as varying over the axes that any of them does."""
    axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*axes)
    return [
        operand if own == union else jax.lax.pcast(operand, tuple(union - own), to="varying")
        for operand, own in zip(operands, axes, strict=True)
    ]
