import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, random_qarray, reals

import jaxquant as jq
from jaxquant import ops

pytestmark = pytest.mark.optimized

# Each is exact, unless it is transcendental.
ACTIVATIONS = {
    "relu": (ops.relu, lambda x: np.maximum(x, 0), 0),
    "relu6": (ops.relu6, lambda x: np.clip(x, 0, 6), 0),
    "clip": (lambda q, **k: ops.clip(q, -1, 2.5, **k), lambda x: np.clip(x, -1, 2.5), 0),
    "leaky": (lambda q, **k: ops.leaky_relu(q, 0.3, **k), lambda x: np.maximum(x, x * 0.3), 0),
    "hard_swish": (ops.hard_swish, lambda x: x * (np.clip(x + 3, 0, 6) / 6), 0),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 1),
    "tanh": (ops.tanh, np.tanh, 1),
    "gelu": (
        lambda q, **k: ops.gelu(q, approximate=False, **k),
        np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        1,
    ),
}


def check(name, q, to):
    function, reference, leeway = ACTIVATIONS[name]
    found = function(q, to=to)
    expected = oracle.quantize(reference(reals(q)), *samples.target(found.params))
    difference = abs(np.int32(found.values) - expected)
    assert difference.max() <= leeway
    assert difference.mean() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_byte(backend, name):
    qtype = (jq.QASYMM8, jq.QASYMM8_SIGNED)[len(name) % 2]
    q = jq.QArray(np.resize(samples.all_codes(qtype), 777), jq.QParams(0.06, 100, qtype))
    check(name, q, jq.QParams(0.013, -9))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_16_bits_and_default_parameters(name):
    codes = np.resize(samples.all_codes(jq.QSYMM16), 2**16 + len(name) % 2)
    check(name, jq.QArray(codes, jq.QParams(3e-4, 0, jq.QSYMM16)), None)


def test_apply_with_a_table_for_each_example(backend):
    q, to = (
        random_qarray(np.random.default_rng(0), jq.QASYMM8_SIGNED, (3, 5, 99), 0),
        jq.QParams(0.2),
    )
    found = jax.jit(jax.vmap(lambda q: ops.apply(jnp.square, q, to=to)))(q)
    assert_same(found.values, oracle.quantize(reals(q) ** 2, *samples.target(to)))


def test_apply_per_axis_and_to_a_scalar():
    q, to = random_qarray(np.random.default_rng(1), jq.QASYMM8, (9, 4), 1), jq.QParams(0.2)
    expected = oracle.quantize(abs(reals(q)), *samples.target(to))
    assert_same(ops.apply(jnp.abs, q, to=to).values, expected)
    assert_same(ops.apply(jnp.abs, q[2, 3], to=to).values, expected[2, 3])


def test_yolo_leaves_width_and_height():
    q = jq.QArray(np.zeros((2, 14), np.int8), jq.QParams(0.25, -4))
    assert_same(
        ops.yolo(q, 2).dequantize()[1], np.float32([0.75, 0.75, 1, 1, 0.75, 0.75, 0.75] * 2)
    )


def softmax_reference(q, axis, beta):
    exponents = beta * np.float64(reals(q))
    exponents -= exponents.max(axis, keepdims=True)
    return exponents - np.log(np.exp(exponents).sum(axis, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis", "qtype", "parameter_axis"),
    [
        ((700, 10), -1, jq.QASYMM8, None),
        ((3, 77, 5), 1, jq.QSYMM8, 0),
        ((2, 9001), 1, jq.QASYMM8_SIGNED, None),
    ],
    ids=str,
)
def test_softmax_is_the_nearest_code_and_alike_everywhere(
    backend, shape, axis, qtype, parameter_axis
):
    q = random_qarray(np.random.default_rng(2), qtype, shape, parameter_axis)
    logarithms, fine = softmax_reference(q, axis, 1.5), jq.QParams(2.0**-16, 0, jq.QASYMM16)

    def run(q):
        options = {"axis": axis, "beta": 1.5}
        return (
            ops.softmax(q, **options),
            ops.softmax(q, to=fine, **options),
            ops.log_softmax(q, **options),
        )

    results = jax.jit(run)(q)
    for found, exact in zip(results, (np.exp(logarithms),) * 2 + (logarithms,), strict=True):
        scale, zero_point, qtype = samples.target(found.params)
        steps = np.clip(exact / scale + zero_point, qtype.qmin, qtype.qmax)
        assert abs(np.asarray(found.values) - steps).max() < 0.52
    with jq.use_backend("jnp"):
        jax.tree.map(assert_same, jax.jit(run)(q), results)


@pytest.mark.parametrize("qtype", [jq.QSYMM16, jq.QASYMM16], ids=repr)
@pytest.mark.parametrize("length", [5, 131, 200_000])
def test_softmax_of_16_bits_with_a_scale_for_each_row(backend, qtype, length):
    codes = samples.codes(np.random.default_rng(0), qtype, (length, 4))
    q = jq.QArray(codes, jq.QParams([1e-9, 1e-4, 2e-2, 1e9], 0, qtype, axis=1))
    found = ops.softmax(q, axis=0, rounding="double")
    if length < 1000:  # In a longer row, the table's least entry adds up.
        exact = np.exp(softmax_reference(q, 0, 1))
        assert abs(samples.reals(found) - exact).max() < 0.01
    with jq.use_backend("jnp"):
        assert_same(ops.softmax(q, axis=0, rounding="double").values, found.values)


@pytest.mark.parametrize("rounding", ["half_even", "double"])
def test_softmax_of_equal_and_of_distant_codes(backend, rounding):
    rows = np.int8([[5] * 64, [127] + [-128] * 63])
    found = ops.softmax(jq.QArray(rows, jq.QParams(1)), rounding=rounding)
    assert_same(found.values, np.int8([[-124] * 64, [127] + [-128] * 63]))
