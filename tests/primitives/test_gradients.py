"""Straight-through in x, LSQ in the scale and LSQ+ in the zero point."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from jax.sharding import PartitionSpec as P
from samples import assert_same

import jaxquant as jq

QTYPE = jq.QType(4)


def draw(shape, held, dtype=np.float32, seed=0):
    """x, a scale, a zero point and a cotangent. About a third of x is clipped."""
    rng = np.random.default_rng(seed)
    scale, zero_point = samples.scales(rng, held), np.float32(rng.integers(-3, 4, held))
    x = samples.near_ties(rng, scale, shape, reach=12).astype(dtype)
    return x, scale, zero_point, rng.normal(size=shape).astype(dtype)


def fake(x, scale, zero_point, **options):
    return jq.fake_quantize(x, jq.QParams(scale, zero_point, QTYPE), **options)


def pull_back(x, scale, zero_point, cotangent, **options):
    return jax.vjp(lambda *point: fake(*point, **options), x, scale, zero_point)[1](cotangent)


def assert_gradients(found, x, scale, zero_point, cotangent, rounding="half_even"):
    slopes = oracle.fake_quantize_slopes(x, scale, zero_point, QTYPE, rounding)
    of_x, *terms = (slope * cotangent.astype(np.float64) for slope in slopes)
    assert_same(found[0], of_x.astype(x.dtype))
    for total, term, parameter in zip(found[1:], terms, (scale, zero_point), strict=True):
        held = np.shape(parameter) or (1,) * x.ndim
        axes = tuple(axis for axis, size in enumerate(held) if size == 1)
        assert (total.shape, total.dtype) == (np.shape(parameter), np.float32)
        error = abs(np.reshape(total, held) - term.sum(axes, keepdims=True))
        assert (error <= 2e-6 * abs(term).sum(axes, keepdims=True)).all()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "held"),
    [
        ((), ()),
        ((131,), ()),
        ((200001,), ()),
        ((50001, 3), (1, 3)),
        ((2001, 3), (2001, 1)),
        ((4201, 33), (4201, 1)),
        ((3, 50001), (3, 1)),
        ((131, 1031), (1, 1031)),
        ((2, 70001), (1, 70001)),
        ((601, 5, 2), (1, 5, 1)),
        ((700, 5, 41), (1, 5, 1)),
        ((90, 16, 100), (90, 1, 100)),
    ],
    ids=str,
)
def test_every_layout(backend, shape, held):
    operands = draw(shape, held)
    assert_gradients(jax.jit(pull_back)(*operands), *operands)


@pytest.mark.parametrize("rounding", oracle.FLOAT_MODES)
@pytest.mark.parametrize("dtype", samples.FLOAT_DTYPES)
def test_every_dtype_sums_in_float32(backend, dtype, rounding):
    operands = draw((3, 9001), (3, 1), dtype)
    found = jax.jit(lambda *operands: pull_back(*operands, rounding=rounding))(*operands)
    assert_gradients(found, *operands, rounding)


@pytest.mark.parametrize("scale", [2.0**-70, 1.0, 2.0**70])
def test_special_values_spoil_nothing(backend, scale):
    x, _, zero_point, cotangent = draw((100,), ())
    x[:13] = samples.SPECIAL_VALUES
    operands = (x, np.float32(scale), zero_point, cotangent)
    assert_gradients(jax.jit(pull_back)(*operands), *operands)


def test_empty_data_gives_zeros():
    operands = draw((0, 3), (1, 3))
    assert_gradients(jax.jit(pull_back)(*operands), *operands)


def test_a_scale_per_channel_with_one_zero_point(backend):
    x, scale, _, cotangent = draw((300, 40), (1, 40))
    operands = (x, scale, np.float32(2), cotangent)
    assert_gradients(jax.jit(pull_back)(*operands), *operands)


def test_per_block(backend):
    x, scale, zero_point, cotangent = draw((6, 4, 32), (6, 4, 1))
    params = jq.QParams(scale[..., 0], zero_point[..., 0], QTYPE, axis=1, block_size=32)
    _, backward = jax.vjp(jq.fake_quantize, x.reshape(6, 128), params)
    of_x, of_params = backward(cotangent.reshape(6, 128))
    found = (of_x.reshape(x.shape), *(leaf[..., None] for leaf in jax.tree.leaves(of_params)))
    assert_gradients(found, x, scale, zero_point, cotangent)


def test_forward_mode(backend):
    *point, of_x = draw((7, 40), (7, 1))
    tangents = (of_x, *draw((7, 40), (7, 1), seed=1)[1:3])
    slopes = oracle.fake_quantize_slopes(*point, QTYPE)
    expected = sum(slope * tangent for slope, tangent in zip(slopes, tangents, strict=True))
    np.testing.assert_allclose(
        jax.jvp(fake, tuple(point), tangents)[1], expected, rtol=1e-5, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(backend, outer, inner):
    x, scale, zero_point, _ = draw((9,), ())

    def loss(point):
        return (fake(point[:9], point[9], point[10]) ** 2).sum() / 2

    of_x, *columns = oracle.fake_quantize_slopes(x, scale, zero_point, QTYPE)
    jacobian = np.column_stack([np.diag(of_x), *columns])
    expected = jacobian.T @ jacobian
    clipped = oracle.fake_quantize(x, scale, zero_point, QTYPE)[of_x == 0]
    expected[[9, 10], [10, 9]] -= clipped.sum()
    found = jax.jit(outer(inner(loss)))(np.r_[x, scale, zero_point])
    assert len(clipped) > 0
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_third_derivative(backend):
    def cube(scale):
        return fake(99.0, scale, 1.0) ** 3  # clipped, so (6 * scale)**3

    assert jax.grad(jax.grad(jax.grad(cube)))(0.5) == 6 * 6**3


@pytest.mark.slow
def test_vmap_of_grad_gives_each_examples_gradient_in_one_call(backend):
    x, scale, zero_point, cotangent = draw((50, 4, 50), (1, 1, 50))
    function = jax.vmap(pull_back, (1, None, None, 1))
    operands = (x, scale[0], zero_point[0], cotangent)
    found = jax.jit(function)(*operands)
    for i in range(4):
        assert_gradients([part[i] for part in found], x[:, i], *operands[1:3], cotangent[:, i])
    assert samples.kernel_calls(samples.compiled_text(function, *operands)) == (backend != "jnp")


@pytest.mark.slow
def test_grad_of_vmap_over_scales_sums_for_the_shared_data(backend):
    x, _, _, cotangent = draw((40,), ())
    scale = np.float32([0.01, 0.3, 2])
    found = jax.grad(lambda x: (jax.vmap(fake, (None, 0, None))(x, scale, 0) @ cotangent).sum())(x)
    inside = oracle.fake_quantize_slopes(x, scale[:, None], 0, QTYPE)[0]
    np.testing.assert_allclose(found, inside.sum(0) * cotangent, rtol=1e-6)


def _in_scan(x, *parameters):
    return jax.lax.scan(lambda _, row: (None, fake(row, *parameters)), None, x)[1]


def _in_shard_map(*point):
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(fake, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))(
        *point
    )


@pytest.mark.slow
@pytest.mark.parametrize("function", [jax.checkpoint(fake), _in_scan, _in_shard_map])
def test_inside_other_transforms(backend, function):
    *point, cotangent = draw((4, 70), ())
    found = jax.jit(lambda *point: jax.vjp(function, *point)[1](cotangent))(*point)
    assert_gradients(found, *point, cotangent)


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "key": jax.random.key(0)}])
def test_the_backward_pass_keeps_only_x(options):
    x, scale, zero_point, _ = draw((1000,), ())
    _, backward = jax.vjp(lambda *point: fake(*point, **options), x, scale, zero_point)
    (kept,) = {id(leaf): leaf for leaf in jax.tree.leaves(backward) if np.size(leaf) > 9}.values()
    assert_same(kept, x)


def test_lsq_scaling():
    operands = draw((5, 28), (5, 1))
    plain, scaled = pull_back(*operands), pull_back(*operands, lsq_scaling=True)
    assert_same(scaled[0], plain[0])
    np.testing.assert_allclose(scaled[1:], np.divide(plain[1:], (28 * 7) ** 0.5), rtol=1e-6)


def test_a_symmetric_zero_point_has_no_gradient():
    found = jax.grad(lambda params: jq.fake_quantize(999.0, params))(jq.QParams(1, 0, jq.QSYMM8))
    assert (found.scale, found.zero_point) == (127, 0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the threads")
def test_sums_do_not_depend_on_the_thread_count():
    program = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np, jaxquant as jq
x = np.float32(np.random.default_rng(0).normal(0, 3, (20000, 50)))
for params in jq.QParams(0.03), jq.QParams([0.03] * 50, axis=1):
    found = jax.vjp(lambda params: jq.fake_quantize(x, params), params)[1](x[::-1])
    print([leaf.tobytes() for leaf in jax.tree.leaves(found)])
"""
    one, many = (subprocess.check_output([sys.executable, "-c", program, n]) for n in ("1", "16"))
    assert one == many != b""


def test_quantize_dynamic_refuses_gradients_and_chosen_parameters_are_constant():
    x = jnp.float32([1, 2, 3])
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: jq.quantize_dynamic(x).dequantize().sum())(x)
    assert jax.grad(lambda x: jq.fake_quantize(x, jq.choose_params(x)).sum())(x).tolist() == [1] * 3
