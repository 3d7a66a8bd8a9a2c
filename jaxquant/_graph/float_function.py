"""The forms in which a float layer stores its function.

Each takes constants and tensors, with any number of examples along the tensors' axis 0. The tensors
that it lists as `shared` serve all examples, and so count as constants.
"""

import base64
import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import export
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context
from jax.sharding import PartitionSpec, get_abstract_mesh

from jaxquant._runtime.backend import custom_calls
from jaxquant._runtime.sharding import explicit_mesh, vary_alike
from jaxquant._tracing.portable import BATCH, describe_program, run_program
from jaxquant._types.stored import Stored

# What `jax.export` raises for a callback, a foreign custom call, or an equation that needs a size.
_EXPORT_ERRORS = (
    ValueError,
    TypeError,
    NotImplementedError,
    jax.errors.InconclusiveDimensionOperation,
)


@dataclasses.dataclass(frozen=True)
class _WithLines:
    """A function that knows where each of its primitives first stands in the user's source.

    That serves only error messages. It is neither compared nor stored.
    """

    lines: Mapping[str, str] = dataclasses.field(
        default_factory=dict, compare=False, repr=False, kw_only=True
    )

    def _to_fields(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.compare}


@dataclasses.dataclass(frozen=True)
class PortableFunction(_WithLines, Stored):
    """A function in the format of `_tracing/portable.py`, which does not expire."""

    program: str = dataclasses.field(repr=False)
    shared: tuple[int, ...]
    rows: int  # the size of axis 0 for one example, in the first tensor that is not shared

    def _run(self, constants: list[Any], tensors: list[Any]) -> Any:
        batch = tensors[0].shape[0] // self.rows
        results = run_program(json.loads(self.program), batch, *constants, *tensors)
        return tuple(results) if len(results) > 1 else results[0]

    def __call__(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        return _call(
            self._run, *_constants_and_batched(jax.tree.leaves(constants), tensors, self.shared)
        )

    def inline(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        """Calls the function as bare equations, without the rules for `vmap` and meshes."""
        return self._run(*_constants_and_batched(jax.tree.leaves(constants), tensors, self.shared))


@dataclasses.dataclass(frozen=True)
class ExportedFunction(_WithLines, Stored):
    """A function that `jax.export` serialized, which JAX promises to open for only six months."""

    program: str = dataclasses.field(repr=False)  # It is in base 64.
    shared: tuple[int, ...] = ()

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        """Compiles the program, so that an expired one fails now and not at its first call."""
        function = cls(**fields)
        try:
            exported = function._exported
            examples = map(_for_one_example, exported.in_avals)
            arguments, _ = jax.tree.unflatten(exported.in_tree, examples)
            with _without_mesh():
                jax.jit(exported.call).lower(*arguments).compile()
        except Exception as error:  # JAX does not say what it raises for an old program.
            raise ValueError(
                f"a float layer holds a program of jax.export that jax {jax.__version__} cannot "
                f"open ({error}); convert the model again, or open it with the jax that stored it"
            ) from None
        return function

    @functools.cached_property
    def _exported(self) -> export.Exported:
        return export.deserialize(bytearray(base64.b64decode(self.program)))

    def __call__(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        return _call(
            self._exported.call,
            *_constants_and_batched(jax.tree.leaves(constants), tensors, self.shared),
        )


def _for_one_example(x: Any) -> jax.ShapeDtypeStruct:
    """Describes an array for a batch of 1. A symbolic size is a multiple, such as "4*batch"."""
    sizes = [int(str(size).removesuffix(BATCH).rstrip("*") or 1) for size in x.shape]
    return jax.ShapeDtypeStruct(sizes, x.dtype)


def _without_mesh() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if get_abstract_mesh().empty else jax.set_mesh(None)


def _constants_and_batched(
    leaves: list[Any], tensors: Sequence[Any], shared: Sequence[int]
) -> tuple[Any, Any]:
    """Returns the constants followed by the shared tensors, and the tensors that have a batch."""
    own = [x for index, x in enumerate(tensors) if index not in shared]
    return leaves + [tensors[index] for index in shared], own


@dataclasses.dataclass(frozen=True)
class UnexportedFunction(_WithLines):
    """Stands in where `jax.export` refuses. Such a Model runs, but cannot be stored."""

    function: Callable[..., Any]
    refusal: str

    def __call__(self, constants: Any, tensors: Sequence[jax.Array]) -> Any:
        return self.function(constants, tensors)

    def __reduce__(self) -> Any:
        raise ValueError(self.refusal)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


def stored_function(
    name: str,
    function: Callable[..., Any],
    constants: Any,
    examples: Sequence[Any],
    shared: tuple[int, ...],
) -> Any:
    """Returns the function in the most lasting form. `examples` are the tensors of one example."""
    structure: Any
    leaves, structure = jax.tree.flatten(constants)
    (batch,), count = export.symbolic_shape(BATCH), len(leaves)
    fixed, own = _constants_and_batched(leaves, examples, shared)
    described = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in fixed],
        [jax.ShapeDtypeStruct((batch * x.shape[0], *x.shape[1:]), x.dtype) for x in own],
    )

    def float_layer(fixed: Any, own: Any) -> Any:
        tensors = list(own)
        for index, x in zip(shared, fixed[count:], strict=True):
            tensors.insert(index, x)
        return function(structure.unflatten(fixed[:count]), tensors)

    with contextlib.suppress(*_EXPORT_ERRORS), _without_mesh():
        jaxpr = jax.make_jaxpr(float_layer)(*described)
        portable = PortableFunction(json.dumps(describe_program(jaxpr)), shared, own[0].shape[0])
        # This fails for a parameter that the public function does not take.
        jax.eval_shape(portable._run, *described)
        return portable
    # A function that itself calls this library has its kernels' custom calls in it.
    allowed = list(map(export.DisabledSafetyCheck.custom_call, custom_calls()))
    platforms = sorted({"cpu", "cuda", export.default_export_platform()})
    try:
        with _without_mesh():
            exporter = export.export(
                jax.jit(float_layer), platforms=platforms, disabled_checks=allowed
            )
            serialized = _without_locations(exporter(*described)).serialize()
    except _EXPORT_ERRORS as error:
        cause = str(error).partition("\n")[0]
        refusal = f"layer {name!r} cannot be stored, since jax.export refuses its code: {cause}"
        return UnexportedFunction(function, refusal)
    return ExportedFunction(base64.b64encode(serialized).decode(), shared)


def _without_locations(exported: export.Exported) -> export.Exported:
    """Removes the caller's file names and lines, which would make equal conversions differ."""
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_4
    )
    with make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = mlir.serialize_portable_artifact(module, version, True)
    return dataclasses.replace(exported, mlir_module_serialized=stripped)


def _call(run: Callable[..., Any], constants: list[Any], tensors: list[Any]) -> Any:
    """Calls a stored function, which by itself knows neither `vmap` nor meshes."""

    @jax.custom_batching.custom_vmap
    def call(constants: list[Any], tensors: list[Any]) -> Any:
        types = list(map(jax.typeof, tensors))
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
