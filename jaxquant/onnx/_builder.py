"""Puts the operators of each layer between DequantizeLinear and QuantizeLinear.

Codes of 8 bits are held as uint8, for which runtimes have their fast kernels. Convolutions and
pools take their channels first. A tensor stays so until a layer needs the Model's own order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._types.qparams import Shape
from jaxquant.onnx._nodes import Nodes
from jaxquant.ops._shared.clamp import UNBOUNDED, as_bounds

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def as_stored(codes: Any, dtype: str) -> np.ndarray:
    """Returns codes or zero points of this dtype as a file holds them."""
    integers = np.rint(np.asarray(codes))
    return (integers + 128).astype(np.uint8) if dtype == "int8" else integers.astype(dtype)


class Grid(NamedTuple):
    """The scale and the zero point of a tensor's codes, as a file holds them."""

    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def of(cls, params: Any) -> "Grid":
        zero_point = as_stored(params.zero_point, params.qtype.dtype.name)
        return cls(np.asarray(params.scale, np.float32).reshape(()), zero_point.reshape(()))


def grid_of(layer: Layer) -> Grid | None:
    return Grid.of(layer.params) if layer.holds_codes else None


class Builder(Nodes):
    """Builds a graph, and tracks the ONNX tensor that holds each layer's codes or floats."""

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        # For each layer, its tensors by whether their channels come first.
        self.tensors: dict[str, dict[bool, str]] = {}
        self.steps: dict[str, list[dict[bool, str]]] = {}  # the same in each time step of a loop
        self.shared: dict[Any, Any] = {}  # what the writers make once for several layers

    def quantized(self, x: str, grid: Grid | None) -> str:
        return x if grid is None else self.node("QuantizeLinear", x, *grid)

    def dequantized(self, x: Any, grid: Grid | None) -> str:
        return x if grid is None else self.node("DequantizeLinear", x, *grid)

    def unfused(self, x: str) -> str:
        """Returns a copy of floats, which keeps a runtime from fusing the nodes on either side.

        ONNX Runtime would otherwise merge two quantizations in a row into one with another scale,
        and quantize the weights of a float layer that stands between integer ones.
        """
        return self.node("Max", x)

    def rearranged(self, x: str, grid: Grid | None, move: Callable[[str], str]) -> str:
        """Applies `move`, whose operators only rearrange elements. With a grid, `x` holds codes."""
        return self.quantized(move(self.dequantized(x, grid)), grid)

    def has_channels_first(self, inputs: Sequence[Layer]) -> bool:
        """Returns whether an elementwise operator should take these inputs with channels first."""
        varying = [x for x in inputs if x.kind != "constant"]
        return all(len(x.shape) == 4 for x in varying) and any(
            True in self.tensors[x.name] for x in varying
        )

    def tensor_of(self, x: Layer, channels_first: bool = False) -> str:
        """Returns the layer's tensor, without dequantizing it."""
        if x.kind == "constant":
            values = np.asarray(x.arrays["values"])
            values = as_stored(values, x.dtype) if x.holds_codes else values
            if channels_first:
                values = values.reshape((1,) * (4 - values.ndim) + values.shape)
            return self.constant(values.transpose(TO_CHANNELS_FIRST) if channels_first else values)
        if channels_first not in (own := self.tensors[x.name]):
            order = TO_CHANNELS_FIRST if channels_first else TO_CHANNELS_LAST
            own[channels_first] = self.rearranged(
                own[not channels_first], grid_of(x), lambda y: self.node("Transpose", y, perm=order)
            )
        return own[channels_first]

    def read(self, x: Layer, channels_first: bool = False) -> str:
        """Returns the layer's floats or plain integers. Each reader dequantizes for itself."""
        return self.dequantized(self.tensor_of(x, channels_first), grid_of(x))

    def rounded(self, layer: Layer, result: str, activation: Any = None) -> str:
        """Returns the layer's codes for a result, or its floats, clamped by the activation."""
        bounds, grid = as_bounds(activation), grid_of(layer)
        if grid is None:
            if bounds == (0, np.inf):
                return self.node("Relu", result)
            return result if bounds == UNBOUNDED else self.node("Clip", result, *bounds)
        # Most clamps lie outside the range of the codes, and so need no node. Any other comes after
        # QuantizeLinear, so that the runtime can still fuse the layer's operator with that.
        qtype, limits = layer.arrays["to"].qtype, np.iinfo(grid.zero_point.dtype)
        ends = np.rint(np.array(bounds, np.float32) / grid.scale) + grid.zero_point
        ends = ends.clip(*as_stored([qtype.qmin, qtype.qmax], layer.dtype)).astype(np.float32)
        codes = self.quantized(result, grid)
        if ends.tolist() == [limits.min, limits.max]:
            return codes
        if limits.bits == 8:
            return self.node("Clip", codes, *ends.astype(grid.zero_point.dtype))
        real_ends = (ends - grid.zero_point) * grid.scale
        return self.rearranged(
            codes, grid, lambda y: self.node("Clip", self.unfused(y), *real_ends)
        )

    def set_result(
        self, layer: Layer, result: str, activation: Any = None, channels_first: bool = False
    ) -> None:
        """Clamps and quantizes a float result as the layer does, and records it as its tensor."""
        self.set_tensor(layer, self.rounded(layer, result, activation), channels_first)

    def set_tensor(self, layer: Layer, tensor: str, channels_first: bool = False) -> None:
        """Records a tensor that already holds the layer's codes, floats or plain integers."""
        self.tensors[layer.name] = {channels_first: tensor}

    def reshaped(self, x: str, grid: Grid | None, shape: Shape) -> str:
        return self.rearranged(x, grid, lambda y: self.reshape(y, shape))
