"""A float layer is stored as a program that does not expire, where its equations allow that."""

import base64
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from networks import calibrate, conv, kernel, normal
from samples import assert_same

import jaxquant as jq
from jaxquant._graph.float_function import ExportedFunction, PortableFunction, stored_function

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
X = normal(3, 4, 6)
WINDOW = (1, 2, 2), (1, 1, 2), "SAME"
LEAST = np.int32(-(2**31))


def scanned(x):
    def step(h, x):
        return jnp.sin(h) + x, h * x

    return lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)


def looped(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.cos(c[1]) * x), (0, x))[1]


FUNCTIONS = {
    "elementwise": lambda x: jax.scipy.special.erf(x) ** 3 + jnp.round(x) % 2 + nn.softplus(x),
    "masks": lambda x: jnp.where((x > 0) & ~(x > 1) | jnp.isnan(x), x, -np.inf),
    "casts": lambda x: (x.astype(jnp.bfloat16) * 3).astype(np.int32) << 2,
    "reductions": lambda x: nn.standardize(x).prod(1) + x.argmax(1) - x.argmin(1) + x.min(1),
    "cumulative": lambda x: jnp.cumsum(x, 1) + lax.cummax(x, 2, reverse=True),
    "sorting": lambda x: jnp.sort(x)[..., :2] + jnp.argsort(x)[..., :2] + lax.top_k(x, 2)[1],
    "shapes": lambda x: jnp.stack(jnp.split(jnp.tile(x, 2), 3, 2), 1).reshape(-1, 48)[:, ::-2],
    "padding": lambda x: jnp.concatenate([jnp.pad(x, ((0, 0), (1, 2), (0, 0))), x], 1),
    "gather": lambda x: jnp.take_along_axis(x, jnp.argsort(x), -1)[:, np.array([3, 0])],
    "scatter": lambda x: x.at[:, np.array([1, 3])].add(1.0).at[:, :, np.array([0, 2])].set(2.0),
    "slices": lambda x: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, jnp.int32(1), 2, 1), jnp.int32(2), 1
    ),
    "products": lambda x: conv(jnp.dot(x, kernel(6, 6), precision="highest")[..., None], K),
    "windows": lambda x: (
        lax.reduce_window(x, 0.0, lax.add, *WINDOW)
        + lax.reduce_window(x, -np.inf, lax.max, *WINDOW)
    ),
    "dilation": lambda x: lax.reduce_window(x > 1, False, lax.max, *WINDOW),
    "integer peaks": lambda x: lax.reduce_window(np.int32(-9) + (x > 1), LEAST, lax.max, *WINDOW),
    "fft": lambda x: abs(jnp.fft.rfft(x)) + jnp.arange(4),
    "scan": scanned,
    "while": looped,
    "cond": lambda x: lax.cond(jnp.sin(1.0) > 0, jnp.tanh, jnp.exp, x),
    "bytes": lambda x: jnp.where(x > 0, x, np.float32([1e-45, -0.0, np.nan, np.inf, 0.1, 3])),
}
K = kernel(2, 2, 1, 3)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_program_gives_the_bits_of_the_function(name):
    fn = FUNCTIONS[name]
    stored = stored_function(name, lambda _, tensors: fn(*tensors), {}, [X[:1]], ())
    assert isinstance(stored, PortableFunction)
    restored = pickle.loads(pickle.dumps(stored))
    assert_same(jax.jit(lambda x: restored({}, [x]))(X), jax.jit(fn)(X))


def test_a_scatter_that_applies_a_function_is_exported():
    def fn(_, tensors):
        return tensors[0].at[:, np.array([1, 3])].apply(lambda _: np.float32(3))

    assert_same(stored_function("apply", fn, {}, [X[:1]], ())({}, [X]), fn({}, [jnp.asarray(X)]))


def test_the_format():
    """This text is as docs/storage.md describes it, and must keep its meaning."""
    two = {"data": "00000040", "dtype": "float32", "shape": []}
    equations = [
        ["constant", [], two],
        ["mul", [0, 1], {}],
        ["reshape", [2], {"new_sizes": [{"batch": 4}, 6]}],
        ["reduce_max", [3], {"axes": [1]}],
    ]
    function = PortableFunction(json.dumps({"results": [4], "equations": equations}), (), 1)
    assert_same(function({}, [X]), (2 * X).reshape(12, 6).max(1))


def test_an_expired_program_fails_when_it_is_loaded(tmp_path):
    def fn(_, x):
        return lax.reduce_window(x, 1.0, lax.mul, *WINDOW)  # The portable format lacks this.

    model = jq.convert(fn, calibrate(fn, (), X), (), X)
    function = dict(model.layers[-1].options)["function"]
    assert isinstance(function, ExportedFunction)
    jq.save(model, path := tmp_path / "model.safetensors")
    assert_same(jq.load(path)(X).values, model(X).values)

    # A program expires when StableHLO drops a version of one of its operations.
    content = base64.b64decode(function.program).replace(b"reduce_window_v1", b"reduce_window_v0")
    expired = base64.b64encode(content).decode()
    object.__setattr__(function, "program", expired)
    jq.save(model, path)
    for load in lambda: jq.load(path), lambda: pickle.loads(pickle.dumps(model)):
        with pytest.raises(ValueError, match="jax.export that jax .* convert the model again"):
            load()
