"""A step that stays in float is saved as float operators, or else the error names its line."""

import inspect

import jax
import jax.numpy as jnp
import litert
import numpy as np
import pytest
from float_steps import IN_FLOAT, STEPS, W, X
from jax import lax, nn
from networks import calibrate, decibels, kinds, normal, run_file

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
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
