"""The conformance cases that the onnx package ships, for every integer type."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
import onnx
from onnx.backend.test.case import node

import jaxquant as jq


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return node.collect_testcases(None)


def cases_of(operator):
    """Yields each case's name, attributes, inputs and outputs."""
    for case in all_cases():
        first, *others = case.model.graph.node
        if first.op_type == operator and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
            inputs, outputs = (
                [
                    onnx.numpy_helper.to_array(t) if isinstance(t, onnx.TensorProto) else t
                    for t in ts
                ]
                for ts in case.data_sets[0]
            )
            yield case.name, attributes, inputs, outputs


def as_params(attributes, dtype, scale, zero_point=0):
    axis = attributes.get("axis", 1) if np.size(scale) > 1 else None
    zero_point = np.asarray(zero_point).astype(np.int32)
    if np.size(zero_point) == 1:
        zero_point = zero_point.reshape(())
    return jq.QParams(scale, zero_point, dtype, axis=axis, block_size=attributes.get("block_size"))


def is_integer(array):
    return jnp.issubdtype(array.dtype, jnp.integer)


def test_quantize_linear(backend):
    cases = [case for case in cases_of("QuantizeLinear") if is_integer(case[3][0])]
    assert len(cases) >= 10
    for name, attributes, (x, *parameters), (expected,) in cases:
        q = jq.quantize(x, as_params(attributes, expected.dtype, *parameters))
        np.testing.assert_array_equal(q.values, expected.astype(np.int32), name)


def test_dequantize_linear(backend):
    cases = [case for case in cases_of("DequantizeLinear") if is_integer(case[2][0])]
    assert len(cases) >= 9
    for name, attributes, (codes, *parameters), (expected,) in cases:
        q = jq.QArray(codes.astype(np.int64), as_params(attributes, codes.dtype, *parameters))
        np.testing.assert_array_equal(q.dequantize(expected.dtype), expected, name)


def as_qarray(codes, scale=1, zero_point=0, axis=None):
    zero_point, scale = np.squeeze(zero_point), np.squeeze(scale)
    axis = axis if max(zero_point.size, scale.size) > 1 else None
    return jq.QArray(codes, jq.QParams(scale, zero_point, codes.dtype, axis=axis))


def convolve(attributes, x, w, **options):
    """From NCHW and OIHW, and back."""
    x, w = (
        as_qarray(np.moveaxis(x[0], 1, -1), *x[1:]),
        as_qarray(w[0].transpose(2, 3, 1, 0), *w[1:], -1),
    )
    padding = np.reshape(attributes.get("pads", [0] * 4), (2, 2)).T
    result = jq.ops.conv(x, w, padding=padding, rounding="half_even", **options)
    return np.moveaxis(getattr(result, "values", result), -1, 1)


def test_integer_products(backend):
    cases = [*cases_of("MatMulInteger")], [*cases_of("ConvInteger")]
    assert all(cases)
    for name, _, (a, b, a_zero, b_zero), (expected,) in cases[0]:
        sums = jq.ops.matmul(as_qarray(a, 1, a_zero), as_qarray(b, 1, b_zero), to=jnp.int32)
        np.testing.assert_array_equal(sums, expected, name)
    for name, attributes, (x, w, x_zero, *w_zero), (expected,) in cases[1]:
        sums = convolve(attributes, (x, 1, x_zero), (w, 1, *(w_zero or [0])), to=jnp.int32)
        np.testing.assert_array_equal(sums, expected, name)


def test_quantized_products(backend):
    cases = [*cases_of("QLinearMatMul")], [*cases_of("QLinearConv")]
    assert all(cases)
    for name, _, inputs, (expected,) in cases[0]:
        a, b, to = as_qarray(*inputs[:3]), as_qarray(*inputs[3:6]), as_qarray(expected, *inputs[6:])
        found = jq.ops.matmul(a, b, to=to.params, rounding="half_even")
        np.testing.assert_array_equal(found.values, expected, name)
    for name, attributes, inputs, (expected,) in cases[1]:
        to = as_qarray(expected, *inputs[6:]).params
        found = convolve(attributes, inputs[:3], inputs[3:6], to=to)
        np.testing.assert_array_equal(found, expected, name)
