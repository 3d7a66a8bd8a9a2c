"""Reads the operands and options of one operator of a file, and adds its layer to the graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._graph.layer import Graph, Layer
from jaxquant._types.arguments import as_integers, cast
from jaxquant.tflite._file import File, Operator, Tensor
from jaxquant.tflite._schema import FUSED_ACTIVATIONS, PADDINGS
from jaxquant.tflite._tensors import (
    CODES,
    PLAIN,
    has_codes,
    params_if_any,
    params_of,
    require_type,
    values_of,
)

_MAX_SIZE, _MAX_ELEMENTS = 2**24, 2**31 - 1


def check_shape(name: str, shape: Sequence[int]) -> None:
    if not all(0 < size <= _MAX_SIZE for size in shape) or math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(
            f"tensor {name!r} must have sizes from 1 to 2**24, and fewer than 2**31 elements, "
            f"got shape {tuple(shape)}"
        )


def any_batch(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns this shape with -1 for its first size, so that a reshape takes any batch."""
    return (-1, *shape[1:]) if shape else ()


class OperatorReader:
    """Reads the operator's operands by their position, and adds its layer to the graph.

    Args:
        made: What the earlier operators gave, by the index of the tensor: a layer, a variable, or
            the array that a computation on shapes gave. Its tuple keys cache what operators share,
            such as constants and packed weights.
    """

    def __init__(self, file: File, operator: Operator, graph: Graph, made: dict[Any, Any]) -> None:
        if any(index in made for index in operator.outputs):
            raise ValueError(f"its outputs must be new, got the tensors {operator.outputs}")
        self.file, self.operator, self.graph, self.made = file, operator, graph, made

    @property
    def output(self) -> Tensor:
        if len(outputs := self.operator.outputs) != 1:
            raise ValueError(f"it must have one new output, got the tensors {outputs}")
        return self.file.tensors[outputs[0]]

    def by_output(self) -> list["OperatorReader"]:
        """Returns a reader for each output of an operator that has several."""
        operators = (self.operator._replace(outputs=(index,)) for index in self.operator.outputs)
        return [OperatorReader(self.file, each, self.graph, self.made) for each in operators]

    @property
    def places(self) -> range:
        return range(len(self.operator.inputs))

    def has(self, place: int) -> bool:
        return place < len(self.operator.inputs) and self.operator.inputs[place] >= 0

    def tensor(self, place: int) -> Tensor:
        if not self.has(place):
            raise ValueError(f"it lacks its input {place}")
        return self.file.tensors[self.operator.inputs[place]]

    def layer(self, place: int) -> Layer:
        """Returns the layer of an input, which is added to the graph if it is a constant."""
        tensor, index = self.tensor(place), self.operator.inputs[place]
        if isinstance(known := self.made.get(index, self.made.get(("constant", index))), Layer):
            return known
        check_shape(tensor.name, tensor.shape)
        values: Any = (
            known if isinstance(known, np.ndarray) else values_of(tensor, *CODES, *PLAIN, "int64")
        )
        if values.dtype == np.int64:
            values = as_integers(f"tensor {tensor.name!r}", values, np.int32)
        arrays = {
            "values": cast(values, values.dtype),
            "to": params_if_any(tensor),
        }
        self.made["constant", index] = self.graph.add(
            tensor.name or "constant", "constant", [], arrays
        )
        return self.made["constant", index]

    def matching_input(self, place: int) -> Layer:
        """Returns an input that must have the output's type, and codes if that has codes."""
        require_type(self.output, *CODES, *PLAIN)
        if (came := self.tensor(place).type) != self.output.type:
            raise ValueError(f"its input must be {self.output.type} like its output, got {came}")
        if (x := self.layer(place)).holds_codes != has_codes(self.output):
            params_of(self.output if x.holds_codes else self.tensor(place))
        return x

    def real_input(self, place: int) -> Layer:
        """Returns an input like `matching_input`, but the output must hold floats or codes."""
        if self.output.type != "float32":
            params_of(self.output)
        return self.matching_input(place)

    def is_known(self, *places: int) -> bool:
        """Returns whether these inputs are a few integers that are known while loading."""
        return all(
            isinstance(self.made.get(self.operator.inputs[place]), np.ndarray)
            or ((t := self.tensor(place)).type in ("int32", "int64") and 0 < t.data.size <= 256)
            for place in places
        )

    def integers(self, place: int) -> np.ndarray:
        """Returns the values of a small operand that is known while loading, such as a shape."""
        tensor, known = self.tensor(place), self.made.get(self.operator.inputs[place])
        values = known if isinstance(known, np.ndarray) else values_of(tensor, "int32", "int64")
        if values.size > 64:
            raise ValueError(f"tensor {tensor.name!r} must be short, got {values.size} integers")
        return values

    def option(self, name: str, default: Any = None) -> Any:
        if (value := self.operator.options.get(name, default)) is None:
            raise ValueError(f"it lacks its option {name}")
        return value

    def choice(self, name: str, choices: Sequence[Any], default: int | None = None) -> Any:
        """Returns the entry of `choices` that an option's number selects, and refuses others."""
        if not 0 <= (number := self.option(name, default)) < len(choices):
            raise ValueError(f"its {name} must be from 0 to {len(choices) - 1}, got {number}")
        return choices[number]

    @property
    def activation(self) -> tuple[float, float] | None:
        return self.choice("fusedActivationFunction", FUSED_ACTIVATIONS, 0)

    def images(self, place: int = 0) -> Layer:
        if len((x := self.real_input(place)).shape) != 4:
            raise ValueError(f"its input must be NHWC, got shape {x.shape}")
        return x

    @property
    def sliding(self) -> dict[str, Any]:
        """Returns the options that convolutions and pools share."""
        return {
            "strides": (self.option("strideH"), self.option("strideW")),
            "padding": self.choice("padding", PADDINGS),
            "activation": self.activation,
        }

    def add_layer(
        self, kind: str, inputs: Sequence[Layer], arrays: Any = None, /, **options: Any
    ) -> None:
        """Adds the layer that computes the operator's output, with that tensor's parameters."""
        to = params_if_any(self.output)
        name = self.output.name or kind
        facts = {"is_from_file": True, "computes_shape": options.pop("computes_shape", False)}
        facts["has_int4"] = self.has(1) and self.tensor(1).type == "int4"
        options |= self.graph.target.options_of(kind, inputs, **facts)
        layer = self.graph.add(name, kind, inputs, {"to": to, **(arrays or {})}, **options)
        check_shape(name, layer.shape)
        # LiteRT computes shapes too, so stale ones are harmless. They only bound the memory.
        if math.prod(layer.shape) > max(math.prod(self.output.shape), 2**24):
            raise ValueError(f"its output must have shape {self.output.shape}, got {layer.shape}")
        self.made[self.operator.outputs[0]] = layer

    def set_integers(self, values: Any) -> None:
        """Records the output of a computation on shapes, which needs no layer."""
        require_type(self.output, "int32", "int64")
        self.made[self.operator.outputs[0]] = np.asarray(values, np.int64)
