"""Writes the attributes from which native/xla/plan_handlers.cc makes a plan.

`steps` maps "0", "1" and so on to the attributes of that operator's own target, with its `name` and
its `values`: the operands and then the result. `inputs` and `outputs` are values too. Each value
is a tensor's number, or -1 and the index of a constant; then a type, a rank and a shape. Its first
axis is added here, and holds a group of examples. `constants` has the digest of each constant,
whose bytes are on loan.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._graph.plan.constants import value_of
from jaxquant._graph.plan.loans import Loan
from jaxquant._graph.plan.native_layers import (
    DTYPES,
    OPERANDS,
    RESHAPE,
    TABLE,
    KernelCall,
    NativeForm,
    NativeLayers,
)
from jaxquant._tracing.probing import at_once
from jaxquant._tracing.program import Var
from jaxquant._types.qparams import Shape

# A group should use each weight this often, and be this many products or bytes of work, provided
# that its largest tensor stays within this size.
_WEIGHT_USES, _MIN_WORK, _MAX_GROUP_BYTES = 80, 2**21, 2**21


def group_size(forms: Iterable[NativeForm], examples: int) -> int:
    """Returns how many examples go through each layer together. Threads share out the groups."""
    weights, work, largest = 0, 1, 1
    for call in (call for form in forms for call in form.calls):
        result = call.eqn.output
        sizes = (var.size * var.dtype.itemsize for var in (result, *call.eqn.varying))
        largest = max(largest, *sizes)
        depth = 1
        operands = dict(zip(OPERANDS.get(call.name, ()), call.operands, strict=False))
        if (matrix := operands.get("weights")) and not matrix.varies:
            weights += matrix.size
            depth = matrix.size // result.shape[-1]
        work += result.size * depth
    wanted = -(-max(_WEIGHT_USES * weights, _MIN_WORK) // work)
    groups = -(-examples // max(min(wanted, _MAX_GROUP_BYTES // largest), 1))
    return -(-examples // groups)


class Writer:
    """Collects the steps of one plan."""

    def __init__(self, native: NativeLayers, inputs: Sequence[str], group: int) -> None:
        self._native, self._inputs, self._group = native, inputs, group
        self._tensors = {name: index for index, name in enumerate(inputs)}
        self._steps: list[dict[str, Any]] = []
        self._indices: dict[str, int] = {}  # the index of each constant, by its digest
        self.loans: list[Loan] = []

    def add(self, layer: Layer, form: NativeForm, constants: dict[str, Any]) -> None:
        """Adds the steps of a layer. `constants` has the tensor of each input that is constant."""

        def tensor(source: Layer) -> Any:
            return (constants if source.name in constants else self._tensors)[source.name]

        leaves = jax.tree.leaves(self._native.arguments(layer, tensor))
        # A value that varies is known by the number of its tensor.
        known = dict(zip(form.arguments, leaves, strict=True))
        for call in form.calls:
            if call.name == RESHAPE:
                known[call.eqn.output] = known[call.operands[0]]
            else:
                known[call.eqn.output] = self._add_step(layer, call, known)
        self._tensors[layer.name] = known[form.result]

    def attributes(self, outputs: Sequence[str]) -> dict[str, Any]:
        def values(names: Sequence[str]) -> Any:
            layers, shapes = self._native.layers, self._native.shapes
            listed = [self._tensor(self._tensors[n], layers[n].dtype, shapes[n]) for n in names]
            return np.concatenate(listed, dtype=np.int64)

        return {
            "inputs": values(self._inputs),
            "outputs": values(outputs),
            "steps": {str(index): step for index, step in enumerate(self._steps)},
            "constants": "".join(self._indices),
        }

    def _add_step(self, layer: Layer, call: KernelCall, known: dict[Var, Any]) -> int:
        """Adds the step for one kernel call, and returns the number of its result's tensor."""
        number, result = len(self._inputs) + len(self._steps), call.eqn.output
        values = [
            self._tensor(known[var], var.dtype, var.shape)
            if var.varies
            else self._constant(layer, var, functools.partial(value_of, var, known))
            for var in call.operands
        ]
        attributes = {"name": call.name, **call.attributes}
        if call.name == TABLE:
            values.append(self._constant(layer, result, functools.partial(_table, call, known)))
            attributes["name"] = "look_up"
        if call.boxes:
            numbers = [
                (start, offset, self._group, *sizes, source.size if source.varies else 0, *strides)
                for source, start, offset, sizes, strides in call.boxes
            ]
            attributes["numbers"] = np.ravel(numbers).astype(np.int64)
        values.append(self._tensor(number, result.dtype, result.shape))
        self._steps.append(attributes | {"values": np.concatenate(values, dtype=np.int64)})
        return number

    def _tensor(self, number: int, dtype: Any, shape: Shape) -> Shape:
        return number, 0, DTYPES.index(np.dtype(dtype).name), len(shape) + 1, self._group, *shape

    def _constant(self, layer: Layer, var: Var, compute: Callable[[], np.ndarray]) -> Shape:
        """Lends a constant to the plan, computing it only once, and returns its description."""
        if (layer.name, var) not in self._native.loans:
            self._native.loans[layer.name, var] = Loan(compute())
        loan = self._native.loans[layer.name, var]
        if loan.digest not in self._indices:
            self._indices[loan.digest] = len(self.loans)
            self.loans.append(loan)
        dtype, shape = DTYPES.index(loan.dtype.name), (1, *loan.shape)
        return -1, self._indices[loan.digest], dtype, len(shape), *shape


def _table(call: KernelCall, known: dict[Var, Any]) -> np.ndarray:
    """Returns the table of an elementwise equation's results for all 256 input codes."""
    x, *parameters = call.eqn.inputs
    codes = np.arange(256, dtype=np.uint8).view(x.dtype)
    operands = [codes, *(value_of(var, known).reshape(1) for var in parameters)]
    table = at_once(call.eqn.primitive.bind, *operands, **call.eqn.params)
    return np.reshape(table, (*[1] * (len(x.shape) - 1), codes.size))
