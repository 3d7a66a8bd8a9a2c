"""A custom call can be made without our Python checks, so the handlers have their own."""

import jax
import numpy as np
import pytest

import jaxquant  # noqa: F401 (registers the targets)

GOOD = {
    "x": np.ones((2, 3), np.float32),
    "scale": np.float32([[0.5]]),
    "zero_point": np.float32([[1, 2, 3]]),
    "result": jax.ShapeDtypeStruct((2, 3), np.int8),
    "backend": "auto",
    "rounding": "half_even",
    "qmin": np.int32(-128),
    "qmax": np.int32(127),
}


def call_quantize(x, scale, zero_point, result, **attributes):
    call = jax.ffi.ffi_call("jaxquant_quantize_v1", result)
    return call(x, scale, zero_point, **attributes).tolist()


def test_a_good_call():
    assert call_quantize(**GOOD) == [[3, 4, 5]] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 3), np.int32)}, "no kernel takes"),
        ({"x": np.ones((2, 3), bool)}, "dtype that no kernel takes"),
        ({"x": np.ones((2, 2), np.float32)}, "does not broadcast"),
        ({"scale": np.float32(1)}, "rank differs"),
        ({"scale": np.ones((1, 0), np.float32)}, "does not broadcast"),
        ({"scale": np.float16([[1]])}, "scale has the wrong dtype"),
        ({"result": jax.ShapeDtypeStruct((2, 3), np.float32)}, "no kernel takes"),
        ({"rounding": "double"}, "no kernel takes"),
        ({"rounding": "up"}, "unknown rounding 'up'"),
        ({"qmax": np.int32(128)}, "qmin and qmax"),
    ],
)
def test_a_bad_call_is_an_exception(change, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_quantize(**GOOD | change)


def test_an_unknown_instruction_set_is_an_exception(on_cpu):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="'abacus' is not usable"):
        call_quantize(**GOOD | {"backend": "abacus"})
