"""The function of a float layer, as data."""

import base64
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import export
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context
from jax.sharding import PartitionSpec, get_abstract_mesh

from jaxquant._runtime.backend import cpu_targets
from jaxquant._runtime.sharding import explicit_mesh, vary_alike
from jaxquant._types.stored import Stored

# What `jax.export` raises for a callback, a foreign custom call, or a step that needs a size.
_EXPORT_ERRORS = (
    ValueError,
    TypeError,
    NotImplementedError,
    jax.errors.InconclusiveDimensionOperation,
)


@dataclasses.dataclass(frozen=True)
class ExportedFunction(Stored):
    """A function of constants and tensors, for any number of examples along the tensors' axis 0."""

    program: str = dataclasses.field(repr=False)  # what `jax.export` serializes, in base 64
    shared: tuple[int, ...] = ()  # the tensors that serve all examples, and so count as constants

    @functools.cached_property
    def _exported(self) -> export.Exported:
        return export.deserialize(bytearray(base64.b64decode(self.program)))

    def __call__(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        return _call(self._exported, *_by_role(jax.tree.leaves(constants), tensors, self.shared))


def _by_role(leaves: list[Any], tensors: Sequence[Any], shared: Sequence[int]) -> tuple[Any, Any]:
    own = [x for index, x in enumerate(tensors) if index not in shared]
    return leaves + [tensors[index] for index in shared], own


@dataclasses.dataclass(frozen=True)
class UnexportedFunction:
    """Stands in where `jax.export` refuses. Such a Model runs, but cannot be stored."""

    function: Callable[..., Any]
    refusal: str

    def __call__(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        return self.function(constants, tensors)

    def __reduce__(self) -> Any:
        raise ValueError(self.refusal)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


def export_function(
    name: str,
    function: Callable[..., Any],
    constants: Any,
    examples: Sequence[Any],
    shared: tuple[int, ...],
) -> Callable[..., Any]:
    """Exports `function(constants, tensors)`. `examples` describe the tensors of one example."""
    structure: Any
    leaves, structure = jax.tree.flatten(constants)
    (batch,), count = export.symbolic_shape("batch"), len(leaves)
    fixed, own = _by_role(leaves, examples, shared)
    described = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in fixed],
        [jax.ShapeDtypeStruct((batch * x.shape[0], *x.shape[1:]), x.dtype) for x in own],
    )

    def float_layer(fixed: Any, own: Any) -> Any:
        tensors = list(own)
        for index, x in zip(shared, fixed[count:], strict=True):
            tensors.insert(index, x)
        return function(structure.unflatten(fixed[:count]), tensors)

    # A function that itself calls this library has its kernels' custom calls in it.
    allowed = list(map(export.DisabledSafetyCheck.custom_call, cpu_targets))
    platforms = sorted({"cpu", "cuda", export.default_export_platform()})
    try:
        with contextlib.nullcontext() if get_abstract_mesh().empty else jax.set_mesh(None):
            exporter = export.export(
                jax.jit(float_layer), platforms=platforms, disabled_checks=allowed
            )
            program = _without_locations(exporter(*described)).serialize()
    except _EXPORT_ERRORS as error:
        cause = str(error).partition("\n")[0]
        refusal = f"layer {name!r} cannot be stored, since jax.export refuses its steps: {cause}"
        return UnexportedFunction(function, refusal)
    return ExportedFunction(base64.b64encode(program).decode(), shared)


def _without_locations(exported: export.Exported) -> export.Exported:
    """They name the caller's files and lines, so they would make equal conversions differ."""
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_4
    )
    with make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = mlir.serialize_portable_artifact(module, version, True)
    return dataclasses.replace(exported, mlir_module_serialized=stripped)


def _call(exported: export.Exported, constants: list[Any], tensors: list[Any]) -> Any:
    """`exported.call`, which by itself knows neither `vmap` nor meshes."""

    @jax.custom_batching.custom_vmap
    def call(constants: list[Any], tensors: list[Any]) -> Any:
        run, types = exported.call, list(map(jax.typeof, tensors))
        if (mesh := explicit_mesh(types)) is not None:
            rows = PartitionSpec(next(filter(None, (t.sharding.spec[0] for t in types)), None))
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(run, out_sharding=rows)(constants, tensors)
        operands = [*constants, *tensors]
        return jax.tree.map(lambda y: vary_alike([y, *operands])[0], run(constants, tensors))

    @call.def_vmap
    def _(size: Any, are_mapped: Any, *arguments: Any) -> Any:
        def stacked(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        constants, tensors = jax.tree.map(stacked, list(arguments), are_mapped)
        if any(are_mapped[0]) or size == 0:
            results = jax.lax.map(lambda pair: call(*pair), (constants, tensors))
        else:  # the mapped axis holds more examples
            merged = call(arguments[0], [x.reshape(-1, *x.shape[2:]) for x in tensors])
            results = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), merged)
        return results, jax.tree.map(lambda _: True, results)

    return call(constants, tensors)
