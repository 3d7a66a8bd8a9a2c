import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq


@pytest.mark.parametrize(
    ("qtype", "dtype", "qmin", "qmax", "text"),
    [
        (jq.QASYMM8, np.uint8, 0, 255, "QASYMM8"),
        (jq.QASYMM8_SIGNED, np.int8, -128, 127, "QASYMM8_SIGNED"),
        (jq.QSYMM8, np.int8, -128, 127, "QSYMM8"),
        (jq.QASYMM16, np.uint16, 0, 65535, "QASYMM16"),
        (jq.QSYMM16, np.int16, -32768, 32767, "QSYMM16"),
        (jq.QType(2), np.int8, -2, 1, "QType(2)"),
        (jq.QType(9, False), np.uint16, 0, 511, "QType(9, signed=False)"),
        (jq.QType(4, narrow=True), np.int8, -7, 7, "QType(4, narrow=True)"),
    ],
)
def test_range_dtype_and_repr(qtype, dtype, qmin, qmax, text):
    assert (qtype.dtype, qtype.qmin, qtype.qmax, repr(qtype)) == (dtype, qmin, qmax, text)


@pytest.mark.parametrize("name", [jnp.uint8, np.uint8, np.dtype("uint8"), "UINT8", "qasymm8"])
def test_dtypes_and_names_serve(name):
    assert jq.QParams(1, 0, name).qtype == jq.QASYMM8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1,), ValueError, "bits must be from 2 to 16, got 1"),
        ((17,), ValueError, "got 17"),
        ((8.0,), TypeError, "bits must be a concrete integer"),
        ((8, "no"), TypeError, "signed must be True or False"),
        ((8, False, True, True), ValueError, "needs the code 0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jq.QType(*arguments)
