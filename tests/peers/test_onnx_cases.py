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
