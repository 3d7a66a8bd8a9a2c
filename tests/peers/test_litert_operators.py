"""LiteRT's reference kernels as the oracle of the operators' fixed-point modes."""

import functools

import litert
import numpy as np
import pytest
import samples
from samples import assert_same, random_qarray

import jaxquant as jq
from jaxquant import ops

pytestmark = pytest.mark.optimized

both_types = pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED], ids=repr)


def random_params(rng, qtype):
    return samples.random_qarray(rng, qtype, ()).params


def assert_agrees(found, name, inputs, options=None, **fields):
    model = litert.one_operator(name, inputs, found, options, shape=found.shape, **fields)
    assert_same(found.values, litert.run(model, *(q.values for q in inputs)))


@both_types
@pytest.mark.parametrize(
    ("function", "name"), [("add", "Add"), ("subtract", "Sub"), ("multiply", "Mul")]
)
def test_arithmetic_on_all_pairs(backend, function, name, qtype):
    rng, codes = np.random.default_rng(0), samples.all_codes(qtype)
    for activation in (None, None, None, "relu6"):
        inputs = [jq.QArray(grid, random_params(rng, qtype)) for grid in np.meshgrid(codes, codes)]
        found = getattr(ops, function)(
            *inputs, to=random_params(rng, qtype), activation=activation, rounding="double"
        )
        assert_agrees(
            found,
            name.upper(),
            inputs,
            name,
            fusedActivationFunction=litert.ACTIVATIONS[activation],
        )


@both_types
@pytest.mark.parametrize(("function", "name"), [(ops.max_pool, "MAX"), (ops.avg_pool, "AVERAGE")])
def test_pools(backend, function, name, qtype):
    q = random_qarray(np.random.default_rng(1), qtype, (2, 13, 12, 19))
    found = function(q, (3, 2), strides=(2, 1), padding="SAME")
    assert_agrees(
        found, f"{name}_POOL_2D", [q], "Pool2D", strideH=2, strideW=1, filterHeight=3, filterWidth=2
    )


@both_types
@pytest.mark.parametrize("axes", [(1, 2), (3,)], ids=str)
def test_mean(backend, axes, qtype):
    rng = np.random.default_rng(2)
    q = random_qarray(rng, qtype, (9, 7, 6, 50))
    for to in (q.params, jq.QParams(q.scale.item() * 0.7, q.zero_point.item() // 2, qtype)):
        found = ops.mean(q, axes, to=to, keepdims=True, rounding="double")
        assert_agrees(found, "MEAN", [q], "Reducer", constants=[np.int32(axes)], keepDims=True)


@both_types
def test_softmax(backend, qtype):
    rng = np.random.default_rng(3)
    for scale in (0.004, 0.03, 0.2, 1.5, 40):
        q = random_qarray(rng, qtype, (500, 37), scale=(scale, scale * 1.5))
        assert_agrees(
            ops.softmax(q, beta=0.7, rounding="double"), "SOFTMAX", [q], "Softmax", beta=0.7
        )


@pytest.mark.parametrize("shape", [(300, 1), (200, 37), (30, 257), (2, 9001)], ids=str)
def test_softmax_of_16_bits(backend, shape):
    rng = np.random.default_rng(3)
    for scale in (1e-7, 1e-5, 2e-4, 3e-3, 0.5):
        q = random_qarray(rng, jq.QSYMM16, shape, scale=(scale, scale * 1.5))
        assert_agrees(
            ops.softmax(q, beta=0.7, rounding="double"), "SOFTMAX", [q], "Softmax", beta=0.7
        )


@both_types
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize(("corners", "half"), [(False, False), (True, False), (False, True)])
def test_resize(method, corners, half, qtype):
    q = random_qarray(np.random.default_rng(4), qtype, (2, 14, 6, 17))
    found = ops.resize(
        q, (6, 20), method, align_corners=corners, half_pixel_centers=half, rounding="double"
    )
    name, options = {
        "bilinear": ("RESIZE_BILINEAR", "ResizeBilinear"),
        "nearest": ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    }[method]
    assert_agrees(
        found,
        name,
        [q],
        options,
        constants=[np.int32([6, 20])],
        alignCorners=corners,
        halfPixelCenters=half,
    )


ACTIVATIONS = {
    "RELU": functools.partial(ops.relu, rounding="double"),
    "RELU6": functools.partial(ops.relu6, rounding="double"),
    "HARD_SWISH": functools.partial(ops.hard_swish, rounding="double"),
    "LEAKY_RELU": functools.partial(ops.leaky_relu, negative_slope=0.2, rounding="double"),
    "LOGISTIC": lambda q, to: ops.sigmoid(q, rounding="half_away"),
    "TANH": lambda q, to: ops.tanh(q, rounding="half_away"),
    "GELU": functools.partial(ops.gelu, approximate=False, rounding="half_away"),
}


@both_types
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, qtype):
    rng = np.random.default_rng(5)
    fields = {"LEAKY_RELU": {"options": "LeakyRelu", "alpha": 0.2}, "GELU": {"options": "Gelu"}}
    for _ in range(40):
        q = jq.QArray(samples.all_codes(qtype), random_params(rng, qtype))
        assert_agrees(
            ACTIVATIONS[name](q, to=random_params(rng, qtype)), name, [q], **fields.get(name, {})
        )


@both_types
def test_prelu(qtype):
    rng = np.random.default_rng(6)
    inputs = [
        random_qarray(rng, qtype, (1, 9, 9, 64), scale=scale)
        for scale in [(0.01, 0.1), (0.002, 0.004)]
    ]
    assert_agrees(
        ops.prelu(*inputs, to=random_params(rng, qtype), rounding="double"), "PRELU", inputs
    )
