"""Builds .tflite graphs with random parameters, weights and inputs."""

import contextlib
import math

import litert
import numpy as np
from litert import Affine
from samples import assert_same

import jaxquant as jq
from jaxquant import _native


class Case(litert.Builder):
    """Tensors get random parameters, and inputs random codes."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.rng, self.data = np.dtype(dtype), np.random.default_rng(0), []
        self.middle = 128 * (dtype == "uint8")
        self.shared = self.params()

    def params(self, scale=0.05):
        if self.dtype == "int16":
            return Affine(scale * self.rng.uniform(0.7, 1.3) / 256)
        return Affine(scale * self.rng.uniform(0.7, 1.3), self.middle + self.rng.integers(-20, 20))

    def codes(self, shape, dtype=None):
        most = np.iinfo(dtype or self.dtype).max - self.middle
        return (self.rng.integers(-most, most + 1, shape) + self.middle).astype(dtype or self.dtype)

    def x(self, *shape, params=None):
        self.data.append(self.codes(shape))
        return self.input(shape, self.dtype, params or self.shared)

    def ints(self, *values):
        return self.constant(np.int32(values))

    def weights(self, *shape, axis=0):
        scale = self.rng.uniform(0.001, 0.003, [n if i == axis else 1 for i, n in enumerate(shape)])
        params = self.params(0.002) if self.middle else Affine(scale)
        bias = np.int32(self.rng.integers(-999, 999, shape[axis]))
        of_bias = Affine(np.ravel(params.scale) * self.shared.scale)
        if self.dtype == "int16":
            return self.constant(self.codes(shape, np.int8), params), self.constant(
                256 * np.int64(bias), of_bias
            )
        return self.constant(self.codes(shape), params), self.constant(bias, of_bias)

    def op(self, name, inputs, options=None, to=None, **fields):
        return self.operator(
            name, inputs, self.tensor((), self.dtype, to or self.shared), options, **fields
        )

    def new(self, *arguments, **fields):
        return self.op(*arguments, to=self.params(0.08), **fields)

    def span(self, low):
        if self.dtype == "int16":
            return Affine(2**-15)
        return Affine((1 - low) / 256, self.middle - 128 * (low == 0))


class Network(Case):
    """Knows each tensor's shape, and keeps the codes spread through any number of layers."""

    def __init__(self, seed=0):
        super().__init__("int8")
        self.rng, self.shapes, self.held = np.random.default_rng(seed), {}, {}

    def made(self, tensor, shape, params):
        self.shapes[tensor], self.held[tensor] = tuple(map(int, shape)), params
        return tensor

    def layer(self, name, inputs, shape, to, options=None, **fields):
        return self.made(self.op(name, inputs, options, to, **fields), shape, to)

    def image(self, *shape):
        return self.made(self.x(1, *shape), (1, *shape), self.shared)

    def slid(self, x, window, stride, padding):
        """The first axes of a window's result, and its options."""
        sizes = [n - (window - 1) * (padding == "VALID") for n in self.shapes[x][1:3]]
        fields = {"strideH": stride, "strideW": stride, "padding": litert.PADDINGS[padding]}
        return (1, *(-(-n // stride) for n in sizes)), fields

    def filters(self, x, to, shape, axis):
        gain = 0.012 * to.scale / self.held[x].scale / math.sqrt(math.prod(shape) / shape[axis])
        sizes = [n if i == axis else 1 for i, n in enumerate(shape)]
        scale = np.float32(gain * self.rng.uniform(0.7, 1.3, sizes))
        of_bias = scale.ravel() * np.float32(self.held[x].scale)
        bias = np.int32(self.rng.normal(0, 15 * to.scale / of_bias))
        weights = self.constant(self.codes(shape), Affine(scale))
        return x, weights, self.constant(bias, Affine(of_bias))

    def conv(self, x, columns=None, window=1, stride=1, padding="SAME", activation=None, to=None):
        """It is depthwise without `columns`."""
        front, fields = self.slid(x, window, stride, padding)
        fields["fusedActivationFunction"] = litert.ACTIVATIONS[activation]
        channels, to = self.shapes[x][-1], to or self.params()
        if columns:
            inputs = self.filters(x, to, (columns, window, window, channels), 0)
            return self.layer("CONV_2D", inputs, (*front, columns), to, "Conv2D", **fields)
        inputs, fields["depthMultiplier"] = self.filters(x, to, (1, window, window, channels), 3), 1
        shape = *front, channels
        return self.layer("DEPTHWISE_CONV_2D", inputs, shape, to, "DepthwiseConv2D", **fields)

    def dense(self, x, columns):
        to, depth = self.params(), math.prod(self.shapes[x])
        inputs = self.filters(x, to, (columns, depth), 0)
        return self.layer("FULLY_CONNECTED", inputs, (1, columns), to, "FullyConnected")

    def binary(self, name, a, b, to=None):
        x, y = self.held[a].scale, self.held[b].scale
        to = to or self.params(50 * x * y if name == "Mul" else math.hypot(x, y))
        return self.layer(name.upper(), [a, b], self.shapes[a], to, name)

    def unary(self, name, x):
        spans = {"LOGISTIC": self.span(0), "TANH": self.span(-1)}
        to = spans.get(name) or self.params(self.held[x].scale)
        return self.layer(name, [x], self.shapes[x], to)

    def silu(self, x):
        return self.binary("Mul", x, self.unary("LOGISTIC", x), self.params(self.held[x].scale / 2))

    def pool(self, name, x, window, stride):
        front, fields = self.slid(x, window, stride, "SAME")
        fields |= {"filterHeight": window, "filterWidth": window}
        shape = *front, self.shapes[x][-1]
        return self.layer(f"{name}_POOL_2D", [x], shape, self.held[x], "Pool2D", **fields)

    def slice(self, x, start, size, axis=3):
        starts, sizes = np.zeros_like(self.shapes[x]), np.array(self.shapes[x])
        starts[axis], sizes[axis] = start, size
        return self.layer("SLICE", [x, self.ints(*starts), self.ints(*sizes)], sizes, self.held[x])

    def join(self, xs, axis=3):
        to, shape = self.held[xs[0]], list(self.shapes[xs[0]])
        shape[axis] = sum(self.shapes[x][axis] for x in xs)
        xs = [
            x if self.held[x] is to else self.layer("QUANTIZE", [x], self.shapes[x], to) for x in xs
        ]
        return self.layer("CONCATENATION", xs, shape, to, "Concatenation", axis=axis)

    def pad(self, x, *widths):
        shape = np.add(self.shapes[x], np.sum([(0, 0), *widths], 1))
        return self.layer("PAD", [x, self.ints((0, 0), *widths)], shape, self.held[x])

    def reshape(self, x, *shape):
        return self.layer("RESHAPE", [x, self.ints(1, *shape)], (1, *shape), self.held[x])

    def transpose(self, x, *axes):
        shape = np.take(self.shapes[x], (0, *axes))
        return self.layer("TRANSPOSE", [x, self.ints(0, *axes)], shape, self.held[x])

    def doubled(self, x):
        shape = np.multiply(self.shapes[x], (1, 2, 2, 1))
        inputs, options = [x, self.ints(*shape[1:3])], "ResizeNearestNeighbor"
        return self.layer("RESIZE_NEAREST_NEIGHBOR", inputs, shape, self.held[x], options)

    def case(self, *outputs, batch=1):
        """The model, its inputs, and LiteRT's results for them."""
        content = self.finish(*outputs)
        xs = [self.codes((batch, *x.shape[1:])) for x in self.data]
        each = [litert.all_tensors(content, *(x[i, None] for x in xs)) for i in range(batch)]
        expected = [np.concatenate([tensors[f"t{y}"] for tensors in each]) for y in outputs]
        return jq.tflite.load(content), xs, expected

    def check(self, *outputs, batch=1):
        """Compares with LiteRT, and gives what the plans did."""
        model, xs, expected = self.case(*outputs, batch=batch)
        assert len(np.unique(np.concatenate(expected, None))) > 5
        with plan_counts() as counts:
            found = model(*xs)
            for ours, theirs in zip(found if outputs[1:] else [found], expected, strict=True):
                assert_same(ours.values, theirs)
        return counts


@contextlib.contextmanager
def plan_counts():
    """Afterwards it has the plans that ran, and their steps of each kind. Wait for them inside."""
    counts, before = {}, _native.plan_counts()
    yield counts
    counts |= {
        name: n - before[name] for name, n in _native.plan_counts().items() if n > before[name]
    }
