"""Collects the nodes and the constants of a new graph, whose tensors are known by their names."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxquant._types.qparams import Shape
from jaxquant.onnx._package import onnx_package


def type_number(dtype: Any) -> int:
    return onnx_package().helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Nodes:
    """Collects nodes and constants, and names them after `scope`, the layer being written.

    Args:
        reserved: The names of the graph's inputs and results, which no other tensor may take.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self.scope, self._taken, self._counts = "", set(reserved), collections.Counter[str]()
        self._nodes: list[Any] = []
        self._constants: dict[tuple[Any, ...], tuple[str, np.ndarray]] = {}

    def _new_name(self, word: str) -> str:
        stem = name = f"{self.scope}/{word}".encode(errors="replace").decode()
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, values: Any) -> str:
        """Stores equal arrays once. Python's floats become float32, and its integers int64."""
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self._new_name("constant"), array
        return self._constants[key][0]

    def add_node(
        self, operator: str, inputs: Sequence[Any], outputs: Sequence[str], **attributes: Any
    ) -> None:
        """Adds a node. An input is the name of a tensor, or else the values of a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self._nodes.append(
            onnx_package().helper.make_node(operator, names, outputs, outputs[-1], **attributes)
        )

    def node(self, operator: str, *inputs: Any, result: int = 0, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output number `result`."""
        outputs = [self._new_name(operator) for _ in range(result + 1)]
        self.add_node(operator, inputs, outputs, **attributes)
        return outputs[-1]

    def cast(self, x: Any, dtype: Any) -> str:
        return self.node("Cast", x, to=type_number(dtype))

    def reshape(self, x: str, shape: Shape) -> str:
        return self.node("Reshape", x, np.array(shape, np.int64))

    def clipped_indices(self, indices: str, size: int) -> str:
        """Returns the indices as int32, clipped to an axis of this size."""
        return self.node("Clip", self.cast(indices, np.int32), np.int32(0), np.int32(size - 1))

    def at_batch_of(self, x: Any, shape: Shape, other: str) -> str:
        """Broadcasts `x` to `shape`, but with the size that `other` has on axis 0."""
        batch = self.node("Shape", other, end=1)
        return self.node(
            "Expand", x, self.node("Concat", batch, np.array(shape[1:], np.int64), axis=0)
        )

    def graph(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Returns a graph with these ValueInfoProtos, and the nodes that its outputs need."""
        onnx, needed, kept = onnx_package(), {y.name for y in outputs}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        used = ((array, name) for name, array in self._constants.values() if name in needed)
        constants = [onnx.numpy_helper.from_array(*pair) for pair in used]
        return onnx.helper.make_graph(kept[::-1], "main", inputs, outputs, constants)
