"""Makes a JAX primitive from a jnp definition and a native kernel."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxquant._runtime import backend as backends
from jaxquant._runtime.partitioning import is_on_automatic_mesh, on_each_shard, request_for_devices
from jaxquant._runtime.sharding import Partition, explicit_mesh, unsharded, vary_alike
from jaxquant._types.qtype import QType

BatchAxes = Sequence[int | None]

_ATTRIBUTE_TYPES: dict[type, Callable[[Any], Any]] = {
    int: np.int64,
    float: np.float32,
    tuple: functools.partial(np.array, dtype=np.int64),
}

# This parameter of a primitive holds `request_for_devices()`. Definitions and kernels never see it.
_DEVICES = "devices"

_OPERATIONS: dict[Primitive, "Operation"] = {}


class CudaKernel(NamedTuple):
    """A kernel for Ampere and later, which accepts only some operands and has its own layout."""

    # Says whether to use the kernel, given the abstract operands, `is_forced` and the options.
    # Unless the user has forced the CUDA back end, it also declines what XLA does faster.
    serves: Callable[..., bool]
    call: Callable[..., Any]  # This takes and returns what the definition does.


class Operation:
    """A primitive whose operands have one rank and broadcast against each other.

    Args:
        name: The primitive is `jaxquant_<name>`, and its kernel the custom-call target
            `jaxquant_<name>_v<version>`.
        definition: What it computes, in jnp, with 64-bit types enabled. It takes the operands, and
            static options by keyword. It gives the abstract evaluation, and the lowering wherever
            the kernel does not run. An option whose name ends in "axes" is a tuple of axes, which
            follows `vmap`.
        sketch: A function that takes the abstract operands and the options, and returns the shape
            and dtype of the result, or a list of those. That is quicker than tracing `definition`.
        has_kernel: Whether there is a kernel for the given options.
        multiple_results: Whether the definition returns a tuple.
        roles: For a primitive that is not elementwise, a mark for each of the last axes of its
            operands and result, as in "##.,###->##.", or a function from the options to that text.
            "#" marks an axis that must not be sharded, and "." one that only broadcasts. The last
            operand's marks serve for any further operands. `vmap` then adds its axis in front.
        prefers_cuda: The roundings for which its CUDA kernel is faster in a model than what XLA
            fuses.
        cuda_kernel: Its CUDA kernel, if that takes other operands than the CPU's kernel.
        implied: The options that are not passed to the kernel, which infers them from its buffers
            as it does dtypes and axes.
        attributes: A function from the options to the kernel's attributes, where the two differ.
        flattened: The operands that are passed as vectors if one of them is bfloat16, since XLA
            copies such an array when a reshape adds axes of size 1. Their shapes are appended to
            the attribute `numbers`.
        in_place: Whether the kernel's result shares the memory of its first operand.
        whole_axes: If given, the kernel also runs on the shards of an automatic mesh, which may
            split all but so many last axes.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        *,
        version: int = 1,
        sketch: Callable[..., Any] | None = None,
        has_kernel: Callable[..., bool] = lambda **options: True,
        multiple_results: bool = False,
        roles: str | Callable[..., str] = "->",
        prefers_cuda: Sequence[str] = (),
        cuda_kernel: CudaKernel | None = None,
        implied: Sequence[str] = (),
        attributes: Callable[..., dict[str, Any]] = dict,
        flattened: Sequence[int] = (),
        in_place: bool = False,
        whole_axes: int | None = None,
    ) -> None:
        self._whole_axes, self._attributes, self._flattened = whole_axes, attributes, flattened
        self._roles, self._prefers_cuda, self._implied = roles, prefers_cuda, implied
        self._definition, self._has_kernel = definition, has_kernel
        self._sketch, self._cuda_kernel = sketch, cuda_kernel
        target = f"jaxquant_{name}_v{version}"
        self._kernel = jax.ffi.ffi_lowering(
            target, operand_output_aliases={0: 0} if in_place else {}
        )
        self._primitive = primitive = Primitive(f"jaxquant_{name}")
        primitive.multiple_results = multiple_results
        _OPERATIONS[primitive] = self
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, self._lower_for_others)
        mlir.register_lowering(primitive, self._lower_for_cpu, platform="cpu")
        if cuda_kernel:
            mlir.register_lowering(primitive, self._lower_with_cuda_kernel, platform="cuda")
        elif target in backends.cuda_targets:
            mlir.register_lowering(primitive, self._lower_for_cuda, platform="cuda")

    def __call__(self, *operands: jax.Array, **options: Any) -> Any:
        backend = backends.requested()
        if self._whole_axes and backend != backends.JNP and is_on_automatic_mesh(operands):
            options[_DEVICES] = request_for_devices()
        return self._primitive.bind(*vary_alike(operands), backend=backend, **options)

    def define_jvp(self, tangent: Callable[..., Any]) -> None:
        """Sets the JVP to `tangent(operands, tangents, **options)`. Zero tangents are None."""

        def jvp(operands: Any, tangents: Any, *, backend: str, **options: Any) -> Any:
            nonzero = [None if _is_zero(t) else t for t in tangents]
            result = self._primitive.bind(*operands, backend=backend, **options)
            options.pop(_DEVICES, None)
            with backends.use_backend(backend):
                return result, tangent(operands, nonzero, **options)

        ad.primitive_jvps[self._primitive] = jvp

    def define_batching(self, rule: Callable[..., Any]) -> None:
        """`rule(operands, axes, **options)` gives the result with the mapped axis in front."""

        def batch(operands: Any, axes: BatchAxes, *, backend: str, **options: Any) -> Any:
            with backends.use_backend(backend):
                return rule(operands, axes, **options), 0

        batching.primitive_batchers[self._primitive] = batch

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
                _sum_to(result, operand.aval.shape) if ad.is_undefined_primal(operand) else None
                for operand, result in itertools.zip_longest(operands, found)
            ]

        ad.primitive_transposes[self._primitive] = rule

    def refuse_gradients(self, name: str) -> None:
        """Makes differentiation raise a TypeError, where JAX would silently give integers zero."""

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
        options.pop(_DEVICES, None)
        whole = list(map(unsharded, avals))
        if self._sketch:
            sketched = self._sketch(*whole, **options)
            results = [
                whole[0].update(shape=shape, dtype=np.dtype(dtype), weak_type=False)
                for shape, dtype in (sketched if self._primitive.multiple_results else [sketched])
            ]
        else:
            with jax.enable_x64(True):
                trace = jax.make_jaxpr(functools.partial(self._definition, **options))
                results = trace(*whole).out_avals
        if explicit_mesh(avals) is not None:
            shardings = self._partition(avals, results, options).results
            results = [r.update(sharding=s) for r, s in zip(results, shardings, strict=True)]
        return results if self._primitive.multiple_results else results[0]

    def _partition(self, operands: Any, results: Any, options: dict[str, Any]) -> Partition:
        roles = self._roles(**options) if callable(self._roles) else self._roles
        return Partition(operands, results, roles)

    def _batch(self, operands: Sequence[jax.Array], axes: BatchAxes, /, **options: Any) -> Any:
        # The data keeps its layout, and what is not mapped gets an axis of size 1.
        place = (axes[0] or 0) if self._roles == "->" else 0
        aligned = [
            jnp.expand_dims(operand, place) if axis is None else jnp.moveaxis(operand, axis, place)
            for operand, axis in zip(operands, axes, strict=True)
        ]
        for name in filter(lambda name: name.endswith("axes"), options):
            options[name] = tuple(axis + (axis >= place) for axis in options[name])
        result = self._primitive.bind(*aligned, **options)
        return result, [place] * len(result) if self._primitive.multiple_results else place

    def _lower_definition(self, ctx: Any, operands: Any, options: dict[str, Any]) -> Any:
        if ctx.dim_var_values:
            # Symbolic sizes have the default integer type, which 64-bit mode changes. So the
            # functions that take them cannot be shared with the rest of the program. These fields
            # of the lowering's context are not public.
            int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
            ctx = ctx.replace(
                dim_var_values=[stablehlo.convert(int64, size) for size in ctx.dim_var_values],
                module_context=ctx.module_context.replace(lowering_cache={}),
            )
        with jax.enable_x64(True):
            lower = mlir.lower_fun(
                self._definition, multiple_results=self._primitive.multiple_results
            )
            return lower(ctx, *operands, **options)

    def _lower_for_others(self, ctx: Any, *operands: Any, backend: str, **options: Any) -> Any:
        return self._lower(ctx, operands, backends.JNP, options)

    def _lower_for_cpu(self, ctx: Any, *operands: Any, backend: str, **options: Any) -> Any:
        return self._lower(
            ctx, operands, backends.AUTO if backend == backends.CUDA else backend, options
        )

    def _lower_for_cuda(self, ctx: Any, *operands: Any, backend: str, **options: Any) -> Any:
        is_fast = options.get("rounding") in self._prefers_cuda
        is_wanted = backend == backends.CUDA or (backend == backends.AUTO and is_fast)
        is_served = is_wanted and backends.has_cuda_primitives()
        return self._lower(ctx, operands, backend if is_served else backends.JNP, options)

    def _lower_with_cuda_kernel(
        self, ctx: Any, *operands: Any, backend: str, **options: Any
    ) -> Any:
        if explicit_mesh(ctx.avals_in) is not None or _DEVICES in options:
            return self._lower(ctx, operands, backend, options)
        kernel = self._cuda_kernel
        if (
            kernel
            and backend in (backends.AUTO, backends.CUDA)
            and backends.has_cuda_products()
            and sees_whole_operands(ctx.module_context.axis_context)
            and not (ctx.is_forward_compat() or ctx.dim_var_values)
            and kernel.serves(*ctx.avals_in, is_forced=backend == backends.CUDA, **options)
        ):
            lower = mlir.lower_fun(kernel.call, multiple_results=self._primitive.multiple_results)
            return lower(ctx, *operands, **options)
        return self._lower_definition(ctx, operands, options)

    def _lower(self, ctx: Any, operands: Any, backend: str, options: dict[str, Any]) -> Any:
        """Lowers to a call on each shard of a mesh, or else to the kernel or the definition."""

        def bind(*shards: jax.Array) -> list[jax.Array]:
            results = self._primitive.bind(*vary_alike(shards), backend=backend, **options)
            return jax.tree.leaves(results)

        if options.pop(_DEVICES, None):
            # A partitioning is a callback into this process, which an exported program would lack.
            # This field of the lowering's context is not public.
            if backend == backends.JNP or ctx.module_context.lowering_parameters.for_export:
                return mlir.lower_fun(bind)(ctx, *operands)
            on_shards = functools.partial(on_each_shard, bind, self._whole_axes or 0)
            return mlir.lower_fun(on_shards)(ctx, *operands)
        if explicit_mesh(ctx.avals_in) is not None:
            partition = self._partition(ctx.avals_in, ctx.avals_out, options)
            return mlir.lower_fun(functools.partial(partition.run, bind))(ctx, *operands)
        # XLA cannot partition a custom call, and would gather its operands on every device.
        is_whole = sees_whole_operands(ctx.module_context.axis_context)
        attributes = self.kernel_attributes(options)
        if backend == backends.JNP or not is_whole or attributes is None:
            return self._lower_definition(ctx, operands, options)
        return self._lower_to_kernel(ctx, list(operands), backend, attributes)

    def _lower_to_kernel(
        self, ctx: Any, operands: list[Any], backend: str, attributes: dict[str, Any]
    ) -> Any:
        avals = list(ctx.avals_in)
        has_bfloat16 = any(avals[index].dtype == jnp.bfloat16 for index in self._flattened)
        for index in self._flattened if has_bfloat16 and not ctx.dim_var_values else ():
            shape, size = avals[index].shape, avals[index].size
            flat = ir.RankedTensorType.get([size], operands[index].type.element_type)
            operands[index] = stablehlo.reshape(flat, operands[index])
            avals[index] = jax.core.ShapedArray((size,), avals[index].dtype)
            attributes["numbers"] = np.append(attributes["numbers"], shape)
        return self._kernel(ctx.replace(avals_in=avals), *operands, backend=backend, **attributes)

    def kernel_attributes(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """What the kernel takes for these options, or None if there is no kernel for them."""
        stated = {name: option for name, option in options.items() if name not in self._implied}
        return as_attributes(self._attributes(**stated)) if self._has_kernel(**options) else None


def kernel_attributes(primitive: Primitive, *, backend: str, **options: Any) -> Any:
    """Returns the kernel's attributes for an equation of an Operation, or None without a kernel."""
    return _OPERATIONS[primitive].kernel_attributes(options)


def tangent_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a rule for `define_jvp` that differentiates `function` in the primitive's place."""

    def tangent(operands: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
        perturbed = [index for index, tangent in enumerate(tangents) if tangent is not None]

        # Without the checkpoint, a gradient would keep all that `function` decodes or computes
        # until its backward pass.
        @jax.checkpoint
        def linear(operands: list[jax.Array], tangents: list[jax.Array]) -> Any:
            def of_perturbed(*primals: jax.Array) -> Any:
                given = dict(enumerate(operands)) | dict(zip(perturbed, primals, strict=True))
                return function(*given.values(), **options)

            return jax.jvp(of_perturbed, [operands[index] for index in perturbed], tangents)[1]

        return linear(list(operands), [tangents[index] for index in perturbed])

    return tangent


def no_kernel(**options: Any) -> bool:
    """Serves as `has_kernel` for an Operation that always lowers to its jnp definition."""
    return False


def _sum_to(array: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    """Sums `array` down to `shape`, which is the transpose of broadcasting from that shape."""
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(axes, keepdims=True) if axes else array


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


@functools.cache
def _compiled(primitive: Primitive, **options: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(primitive.bind, **options))


def as_attributes(options: dict[str, Any]) -> dict[str, Any]:
    """Converts options to the attribute types of an FFI call, and drops dtypes and axes."""
    attributes: dict[str, Any] = {}
    for name, option in options.items():
        if isinstance(option, QType):
            attributes.update(qmin=np.int32(option.qmin), qmax=np.int32(option.qmax))
        elif not (isinstance(option, np.dtype) or name.endswith("axes")):
            convert = _ATTRIBUTE_TYPES.get(type(option))
            attributes[name] = convert(option) if convert else option
    return attributes


def sees_whole_operands(context: Any) -> bool:
    """Returns whether XLA will leave a custom call unpartitioned in this axis context.

    That is so on one device, and inside a `shard_map` over every axis of its mesh.
    """
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(size == 1 or axis in context.manual_axes for axis, size in sizes.items())
    return context.num_devices == 1


def refusing_gradients(message: str) -> Callable[[jax.Array], jax.Array]:
    """Returns an identity function whose derivative raises a TypeError with this message."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity
