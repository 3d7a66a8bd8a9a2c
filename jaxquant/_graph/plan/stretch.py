"""A stretch of native layers, and the primitive that runs it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._graph.layer import Layer, advance
from jaxquant._graph.plan.attributes import Writer, group_size
from jaxquant._graph.plan.loans import Loan
from jaxquant._graph.plan.native_layers import NativeForm, NativeLayers
from jaxquant._runtime import backend as backends
from jaxquant._runtime.primitive import sees_whole_operands
from jaxquant._runtime.sharding import explicit_mesh, vary_alike
from jaxquant._tracing.probing import at_once


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stretch:
    """Consecutive native layers. A call runs them one by one, which defines the plan's result.

    JAX's caches hold a callable only weakly, so they do not keep the weights alive.
    """

    native: NativeLayers
    forms: Sequence[tuple[Layer, NativeForm]]
    inputs: Sequence[str]
    outputs: Sequence[str]
    examples: int  # how many examples lie one after another on axis 0 of each tensor
    definition: Callable[[list[jax.Array]], list[jax.Array]]

    def __call__(self, *xs: jax.Array, mapped: int, backend: str) -> list[jax.Array]:
        """Runs the layers one by one, on tensors that have `mapped` extra leading axes."""
        run = self.definition
        for _ in range(mapped):
            run = jax.vmap(run)
        with backends.use_backend(backend):
            return run(list(xs))

    def __repr__(self) -> str:
        return f"<{len(self.forms)} layers>"

    def run(self, xs: Sequence[jax.Array]) -> list[jax.Array]:
        return _plan.bind(*vary_alike(xs), stretch=self, mapped=0, backend=backends.requested())

    def attributes(self, examples: int) -> tuple[dict[str, Any], list[Loan]]:
        """Returns the attributes of its custom call, and the loans that they refer to."""
        constants: dict[str, Any] = {}
        fixed = self.native.constants_of(layer for layer, _ in self.forms)
        at_once(advance, fixed, self.native.layers, constants)
        group = group_size((form for _, form in self.forms), examples)
        writer = Writer(self.native, self.inputs, group)
        tensors = {name: results[0] for name, results in constants.items()}
        for layer, form in self.forms:
            writer.add(layer, form, tensors)
        return writer.attributes(self.outputs), writer.loans


def _define(*xs: jax.Array, stretch: Stretch, **options: Any) -> list[jax.Array]:
    return stretch(*xs, **options)


def _abstract_eval(*avals: Any, stretch: Stretch, mapped: int, backend: str) -> list[Any]:
    def result(name: str) -> Any:
        one = stretch.native.shapes[name]
        shape = (*avals[0].shape[:mapped], *(n * stretch.examples for n in one[:1]), *one[1:])
        sharding = avals[0].sharding.update(spec=jax.P(*[None] * len(shape)))
        dtype = jnp.dtype(stretch.native.layers[name].dtype)
        return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    return list(map(result, stretch.outputs))


def _batch(xs: Any, axes: Any, /, *, stretch: Stretch, mapped: int, backend: str) -> Any:
    if explicit_mesh(map(jax.typeof, xs)) is None:
        size = next(x.shape[axis] for x, axis in zip(xs, axes, strict=True) if axis is not None)
        stacks = [
            jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(xs, axes, strict=True)
        ]
        results = _plan.bind(
            *vary_alike(stacks), stretch=stretch, mapped=mapped + 1, backend=backend
        )
    else:
        run = functools.partial(stretch, mapped=mapped, backend=backend)
        results = jax.vmap(run, tuple(axes))(*xs)
    return results, [0] * len(results)


def _jvp(xs: Any, tangents: Any, **options: Any) -> Any:
    active = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_active(*values: jax.Array) -> list[jax.Array]:
        given = dict(enumerate(xs)) | dict(zip(active, values, strict=True))
        return _define(*given.values(), **options)

    return jax.jvp(of_active, [xs[i] for i in active], [tangents[i] for i in active])


_lower_definition = mlir.lower_fun(_define)


def _lower_for_cpu(ctx: Any, *xs: Any, stretch: Stretch, mapped: int, backend: str) -> Any:
    examples = stretch.examples * math.prod(ctx.avals_in[0].shape[:mapped])
    # A plan's attributes are no stored format. This field of the context is not public.
    is_export = ctx.module_context.lowering_parameters.for_export
    if is_export or examples == 0 or not sees_whole_operands(ctx.module_context.axis_context):
        return _lower_definition(ctx, *xs, stretch=stretch, mapped=mapped, backend=backend)
    name = backends.AUTO if backend == backends.CUDA else backend
    attributes, loans = stretch.attributes(examples)
    # A lowered program may be compiled after its Model is gone. This method is not public either.
    ctx.module_context.add_keepalive(loans)
    return jax.ffi.ffi_lowering(backends.PLAN_TARGET)(ctx, *xs, backend=name, **attributes)


_plan = Primitive("jaxquant_plan")
_plan.multiple_results = True
_plan.def_impl(_define)
_plan.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[_plan] = _jvp
batching.primitive_batchers[_plan] = _batch
mlir.register_lowering(_plan, _lower_definition)
mlir.register_lowering(_plan, _lower_for_cpu, platform="cpu")
