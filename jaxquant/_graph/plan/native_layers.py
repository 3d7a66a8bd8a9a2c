"""Finds the layers whose equations all have native kernels, by tracing what they compute."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Layer, compute
from jaxquant._graph.loops import FRAME
from jaxquant._graph.passes import is_resizable, varying_layers, without_unused
from jaxquant._graph.plan.boxes import Box, along_channels, boxes_of, is_reshape
from jaxquant._graph.plan.loans import Loan
from jaxquant._primitives.checks import check_params
from jaxquant._runtime.backend import extension
from jaxquant._runtime.primitive import as_attributes, kernel_attributes
from jaxquant._tracing.program import Equation, Var, flatten
from jaxquant._types.qparams import QParams, Shape
from jaxquant.ops._recurrent.planned import LSTM_STEPS
from jaxquant.ops.formats.packed import PackedWeights, check_packed

# These are in the order of native/kernels/api.h.
DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "float16", "bfloat16", "float32")
# The limits of native/xla/plan_handlers.cc, with room for a group of examples.
_MAX_SIZE, _MAX_RANK, _MAX_OPERANDS = 2**31 - 1, 31, 256
# The names of each operator's operands, and whether each may vary.
OPERANDS = extension.plan_operators() if extension else {}
# These primitives have no kernel, but are elementwise, so a table can replace them.
_TABULATED = ("activation", "requantize_in_float")

RESHAPE, TABLE = "reshape", "table"


class KernelCall(NamedTuple):
    """An equation as a plan runs it. A reshape costs nothing, and a table is made later."""

    name: str
    eqn: Equation
    operands: list[Var]
    attributes: dict[str, Any]
    boxes: list[Box] | None = None


@dataclasses.dataclass(frozen=True)
class NativeForm:
    """The kernel calls of a layer, shared by all layers that differ only in their arrays."""

    arguments: list[Var]  # the leaves of the arrays, and of each input's tensor and parameters
    calls: list[KernelCall]
    result: Var


class NativeLayers:
    """What all compiled programs of one model share: the forms of its layers, and their loans.

    Attributes:
        layers: The model's concrete layers, by name.
        is_resizable: Whether examples lie one after another on axis 0 of each tensor.
        shapes: The shape of one example's tensor, for each layer that depends on the inputs.
        loans: The constants that its plans have needed so far, by their layer and variable.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = {layer.name: layer for layer in layers}
        self.is_resizable = is_resizable(layers)
        batch = layers[0].shape[0] if self.is_resizable else 1
        self.shapes: dict[str, Shape] = {
            name: (*(size // batch for size in layer.shape[:1]), *layer.shape[1:])
            for name, layer in varying_layers(layers).items()
        }
        self._fixed = [layer for layer in layers if layer.name not in self.shapes]
        self.loans: dict[tuple[str, Var], Loan] = {}
        self._forms: dict[Any, NativeForm | None] = {}
        self._forms_by_name: dict[str, NativeForm | None] = {}

    def arguments(self, layer: Layer, tensor: Any) -> tuple[Any, Any]:
        """Returns the arguments of `compute` for a layer, with `tensor(source)` for each input."""
        sources = [self.layers[name] for name in layer.inputs]
        return layer.arrays, [(tensor(source), source.params) for source in sources]

    def constants_of(self, run: Iterable[Layer]) -> list[Layer]:
        """Returns the constant layers that the layers of `run` need, directly or not."""
        read = {name for layer in run for name in layer.inputs}
        return without_unused(self._fixed, read)

    def form_of(self, layer: Layer) -> NativeForm | None:
        """Returns a layer's kernel calls, or None if it is constant or a kernel is missing."""
        if layer.name not in self._forms_by_name:
            own = self.layers[layer.name]
            form = self._find_form(own) if own.name in self.shapes else None
            self._forms_by_name[own.name] = form
        return self._forms_by_name[layer.name]

    def _find_form(self, layer: Layer) -> NativeForm | None:
        has_no_kernel = layer.kind in ("input", "result", "float", "plain", *FRAME)
        if has_no_kernel or not _is_valid(layer.arrays):
            return None

        def described(x: Layer) -> Any:
            return jax.ShapeDtypeStruct(self.shapes.get(x.name, x.shape), x.dtype)

        arguments = self.arguments(layer, described)
        options = layer.options
        if KINDS[layer.kind].has_planned_form:
            options = (*options, ("in_plan", True))
        jaxpr = compute.trace(
            *arguments, kind=layer.kind, options=options, target=layer.target
        ).jaxpr
        marked = jax.tree.leaves(self.arguments(layer, lambda x: x.name in self.shapes))
        key = jaxpr, tuple(mark is True for mark in marked)
        if key not in self._forms:
            self._forms[key] = _form(*key)
        return self._forms[key]


def _is_valid(arrays: dict[str, Any]) -> bool:
    """Returns False for broken parameters, which must stay out of plans for `checkify` to see."""
    try:
        for array in arrays.values():
            if isinstance(array, QParams):
                check_params("to", array)
            elif isinstance(array, PackedWeights):
                check_packed("w", array)
    except ValueError:
        return False
    return True


def _form(jaxpr: Any, vary: tuple[bool, ...]) -> NativeForm | None:
    """Returns the kernel calls of a layer's jaxpr, or None if a plan cannot run all of it."""
    arguments = [
        Var(aval.shape, aval.dtype, varies=varies)
        for aval, varies in zip(jaxpr.in_avals, vary, strict=True)
    ]
    eqns, results = flatten(jaxpr, arguments)
    calls = [_call(eqn) for eqn in eqns if eqn.varying]
    if len(results) > 1 or not results[0].varies or None in calls:
        return None
    found = [call for call in calls if call]
    # A plan copies only bytes from its inputs to its outputs.
    is_made = results[0].dtype.itemsize == 1 or any(call.name != RESHAPE for call in found)
    return NativeForm(arguments, found, results[0]) if is_made and _fits(results[0]) else None


def _fits(var: Var) -> bool:
    return var.dtype.name in DTYPES and 0 < var.size <= _MAX_SIZE and len(var.shape) <= _MAX_RANK


def _call(eqn: Equation) -> KernelCall | None:
    """Returns the kernel call that computes an equation, or None if there is none."""
    if not all(map(_fits, eqn.inputs + eqn.outputs)) or len(eqn.inputs) > _MAX_OPERANDS:
        return None
    name, is_bytes = eqn.name.removeprefix("jaxquant_"), eqn.output.dtype.itemsize == 1
    varying = {index for index, var in enumerate(eqn.inputs) if var.varies}
    if eqn.primitive is LSTM_STEPS:
        options = {key: eqn.params[key] for key in ("qtype", "numbers")}
        return KernelCall(name, eqn, eqn.inputs, as_attributes(options))
    may_vary = list(OPERANDS.get(name, {}).values())
    if name != eqn.name and may_vary and all(may_vary[index] for index in varying):
        attributes = kernel_attributes(eqn.primitive, **eqn.params)
        return None if attributes is None else KernelCall(name, eqn, eqn.inputs, attributes)
    if name in _TABULATED:
        x, *parameters = eqn.inputs
        is_uniform = varying == {0} and all(var.size == 1 for var in parameters)
        fits = is_uniform and is_bytes and x.dtype.itemsize == 1
        return KernelCall(TABLE, eqn, [x], {}) if fits else None
    if _takes_rows(eqn):
        return KernelCall("take_rows", eqn, eqn.inputs[::-1], {})
    if (boxes := boxes_of(eqn)) is None:
        return None
    sources = [box.source for box in boxes]
    if is_reshape(boxes):
        return KernelCall(RESHAPE, eqn, sources, {})
    if not (is_bytes and along_channels(eqn, boxes)):
        return KernelCall("move", eqn, sources, {}, boxes)
    if name == "concatenate":
        return KernelCall("join_channels", eqn, sources, {})
    attributes = {"numbers": np.array([boxes[0].start], np.int64)}
    return KernelCall("slice_channels", eqn, sources, attributes)


def _takes_rows(eqn: Equation) -> bool:
    """Returns whether the equation gathers whole rows of a constant table, with clipped ids."""
    if eqn.name != "gather":
        return False
    (table, ids), rank = eqn.inputs, len(eqn.output.shape)
    of_rows = jax.lax.GatherDimensionNumbers(tuple(range(len(ids.shape) - 1, rank)), (0,), (0,))
    return (
        not table.varies
        and ids.dtype == np.int32
        and eqn.params["dimension_numbers"] == of_rows
        and eqn.params["slice_sizes"] == (1, *table.shape[1:])
        and eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
    )
