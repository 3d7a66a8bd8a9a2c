"""A step that stays in float is saved as float operators, or else the error names its line."""

import inspect

import jax
import jax.numpy as jnp
import litert
import numpy as np
import pytest
from jax import lax, nn
from networks import calibrate, decibels, kernel, kinds, normal, run_file

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
W, X = {"first": kernel(8, 8), "stack": kernel(5, 8, 8), "b": normal(8)}, normal(4, 5, 8)
IN_FLOAT = jq.Recipe(overrides={"*": "float"}, outputs="float")


def counted(w, h):
    def step(state, row):
        return (state := jnp.tanh(state @ w["first"] + row / (1 + state**2))), state

    return lax.scan(step, h[:, 0], h.swapaxes(0, 1))[1].swapaxes(0, 1)


STEPS = {
    "a quotient": lambda w, h: h / (1 + jnp.exp(h[:, :1])) + jnp.sin(h) * jnp.cos(h[..., :1]),
    "a selection": lambda w, h: jnp.where(h > h[:, :1], h**3, jnp.sign(h) * jnp.ceil(h) ** 2),
    "running sums": lambda w, h: jnp.cumsum(h, 1) / jnp.sqrt(jnp.square(h).sum(1, keepdims=True)),
    "activations": lambda w, h: nn.softplus(h) + nn.selu(2 * h) * nn.mish(h + 1),
    "special functions": lambda w, h: lax.erf(h) + jnp.log1p(h * h) * jnp.sinh(h) + jnp.arcsinh(h),
    "a log-sum-exp": lambda w, h: h - nn.logsumexp(h * h, 1, keepdims=True),
    "weights by place": lambda w, h: jnp.einsum("btk,tkn->btn", h, w["stack"]),
    "an update": lambda w, h: h.at[:, 1].set(h[:, 0] * 2).at[:, 3].add(w["b"]),
    "updates of several rows": lambda w, h: (
        h.at[:, np.array([0, 3])].mul(h[:, 1:3]).at[:, 2:4].max(0)
    ),
    "a branch": lambda w, h: jax.vmap(lambda x: lax.cond(x[0, 0] > 0, jnp.exp, jnp.negative, x))(h),
    "a scan": counted,
    "padding": lambda w, h: (
        jnp.pad(h / (1 + h[:, :1] ** 2), ((0, 0), (1, 0), (0, 0)), constant_values=2) ** 3
    ),
    "spreads": lambda w, h: h / h.std(1, keepdims=True) * lax.rsqrt(h.var(2, keepdims=True) + 1),
    "remainders": lambda w, h: jnp.mod(h, 1 + abs(h[:, :1])) + h // (1 + abs(h[..., :1])),
    "running extremes": lambda w, h: lax.cummax(h, 1) + lax.cummin(h, 2, True) + jnp.cumprod(h, 1),
    "a minimum over windows": lambda w, h: lax.reduce_window(
        h, np.inf, lax.min, (1, 2, 1), (1,) * 3, "SAME"
    ),
    "a sum over windows": lambda w, h: lax.reduce_window(
        h, 0.0, lax.add, (1, 3, 1), (1,) * 3, "SAME"
    ),
    "two results": lambda w, h: {
        "a": (y := h / (h * h + 1)),
        "b": y.argmax(-1) + 1,
        "c": y @ w["first"],
    },
}
NOT_ON_MICRO = {
    "powers and angles": lambda w, h: jnp.arctan2(h, h[:, :1]) + abs(h) ** 1.5 + jnp.arctan(h),
    "a product": lambda w, h: jnp.prod(h, 1),
    "the greatest": lambda w, h: lax.top_k(h, 3),
    "a look-up": lambda w, h: jnp.take_along_axis(h, h.argmax(1, keepdims=True), 1),
    "a moving slice": lambda w, h: jax.vmap(
        lambda x: lax.dynamic_slice_in_dim(x, x[0].argmax(), 2)
    )(h),
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "target"),
    [(name, "xnnpack") for name in STEPS | NOT_ON_MICRO] + [(name, "micro") for name in STEPS],
)
def test_it_runs_in_the_runtime(name, target, tmp_path):
    def fn(w, x):
        return (STEPS | NOT_ON_MICRO)[name](w, jnp.matmul(x, w["first"]))

    overrides = {"*": "float"} | ({"scan_0": "float"} if name == "a scan" else {})
    scales = calibrate(fn, W, X, recipe=jq.Recipe(overrides=overrides, outputs="float"))
    model = jq.convert(fn, scales, W, X[:1], target=target)
    assert "float" in kinds(model)
    found, content = run_file(model, X, tmp_path)
    again = jq.tflite.load(content, target=target)(X[:1])
    for theirs, loaded, expected in zip(
        *map(jax.tree.leaves, (found, again, fn(W, X))), strict=True
    ):
        # Runtimes approximate the functions to a few last bits, and we spell erf to 1.5e-7.
        np.testing.assert_allclose(theirs, expected, rtol=2e-5, atol=2e-5)
        np.testing.assert_allclose(loaded, expected[:1], rtol=2e-5, atol=2e-5)


def test_between_integer_layers_and_after_storage(tmp_path):
    def fn(w, x):
        h = x @ w["first"]
        return (h / (2 + jnp.sin(h[:, :1]))) @ w["first"]

    jq.save(jq.convert(fn, calibrate(fn, W, X), W, X[:2]), tmp_path / "model.safetensors")
    model = jq.load(tmp_path / "model.safetensors")
    assert kinds(model).count("float") == 1
    # A last bit can move a code by a step, which is rare.
    assert decibels(run_file(model, X, tmp_path)[0], model(X).dequantize()) > 50


def with_a_sort(w, x):
    return jnp.sort(x @ w["first"] + 1) * 2


def with_a_solver(w, x):
    return jnp.linalg.inv(x[..., :5] + 4 * jnp.eye(5))


def with_a_sort_in_a_scan(w, x):
    return lax.scan(lambda h, y: (jnp.sort(h + y), None), x[:, 0], x.swapaxes(0, 1))[0]


def with_a_gamma(w, x):
    return lax.lgamma(abs(x) + 1)


@pytest.mark.parametrize("fn", [with_a_sort, with_a_solver, with_a_sort_in_a_scan, with_a_gamma])
def test_a_step_without_an_operator_is_named_with_its_line(fn, tmp_path):
    model = jq.convert(fn, calibrate(fn, W, X, recipe=IN_FLOAT), W, X)
    line = inspect.getsourcelines(fn)[1] + 1
    with pytest.raises(
        ValueError, match=f"no operator for the step \\w+ at .*test_float_steps.py:{line}:"
    ):
        jq.tflite.save(model, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
    jq.save(model, tmp_path / "model.safetensors")
    assert b"test_float_steps" not in (tmp_path / "model.safetensors").read_bytes()


def test_attention_does_not_transpose_its_probabilities(tmp_path):
    def fn(w, x):
        h = (x @ w["first"]).reshape(-1, 20, 2, 4)
        return nn.dot_product_attention(h, h, h)

    x = normal(3, 20, 8)
    found, content = run_file(
        jq.convert(fn, calibrate(fn, W, x, recipe=IN_FLOAT), W, x), x, tmp_path
    )
    assert decibels(found, fn(W, x)) > 100  # Only the order of sums differs.
    made = litert.interpreter(content, x)
    transposed = (
        op["outputs"][0] for op in made._get_ops_details() if op["op_name"] == "TRANSPOSE"
    )
    assert {made.get_tensor(index).size for index in transposed} == {x.size}
