"""The handler of products in blocks trusts none of its buffers."""

import jax
import numpy as np
import pytest

import jaxquant  # noqa: F401 (registers the targets)

pytestmark = pytest.mark.usefixtures("on_cpu")

OWN = (1, 1, 1, 1)
GOOD = {
    "rows": np.full((1, 1, 1, 64), 127, np.float32),
    "panels": np.int8([-0x67, -0x56]).repeat(8 * 64).reshape(2, 1, 8, 64),  # codes of 1, and of 2
    "scales": np.ones((2, 1, 2, 16), np.float32),
    "zero_points": np.zeros(OWN, np.int8),
    "choice": np.zeros(OWN, np.int32),
    "bias": np.zeros(OWN, np.float32),
}


def call(result=(1, 1, 1, 3), dtype=np.float32, bits=4, version=2, **change):
    name = f"jaxquant_block_product_v{version}"
    target = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(result, dtype)])
    operands = [operand for operand in (GOOD | change).values() if operand is not None]
    return target(*operands, backend="auto", bits=np.int64(bits))[0].ravel().tolist()


@pytest.mark.parametrize(("choice", "code"), [(0, 1), (1, 2), (-(2**31), 1), (2**31 - 1, 2)])
def test_a_choice_is_clamped(choice, code):
    assert call(choice=np.full(OWN, choice, np.int32)) == [64 * 127 * code] * 3


def test_exported_programs_of_the_first_version_round_as_they_did():
    rows = np.full((1, 1, 1, 64), 127, np.float32)
    rows[..., 0] = 127 * 1024
    assert call(rows=rows, version=1) == [127 * (1024 + 32)] * 3
    assert call(rows=rows, version=2) == [127 * (1024 + 63)] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": None}, "number of buffers"),
        ({"bits": 2}, "bits must be 4, 6 or 8"),
        ({"bits": 8}, "blocks do not fit"),
        ({"dtype": np.int32}, "must be of floats"),
        ({"result": (1, 1, 1, 17)}, "panels do not fit"),
        ({"result": (1, 1, 2, 3)}, "wrong shape"),
        ({"result": (3,)}, "too few axes"),
        ({"result": (2, 1, 1, 1, 3)}, "rank differs"),
        ({"rows": np.ones((1, 1, 1, 65), np.float32)}, "blocks do not fit"),
        ({"rows": np.ones((1, 1, 1, 64), np.int32)}, "rows of floats"),
        ({"panels": np.ones((2, 1, 8, 32), np.int8)}, "panels do not fit"),
        ({"panels": np.ones((0, 1, 8, 64), np.int8)}, "panels do not fit"),
        ({"scales": np.ones((1, 1, 2, 16), np.float32)}, "parameters do not fit"),
        ({"scales": np.ones((2, 1, 0, 16), np.float32)}, "blocks do not fit"),
        ({"scales": np.ones((2, 1, 8, 16), np.float32)}, "blocks do not fit"),
        ({"scales": np.ones((2, 1, 2, 16), np.int32)}, "floats, uint16 or int16"),
        ({"zero_points": np.ones((2, 1, 1, 16), np.int8)}, "parameters do not fit"),
        ({"choice": np.zeros(OWN, np.int8)}, "choice has the wrong dtype"),
        ({"bias": np.zeros((1, 1, 1, 2), np.float32)}, "wrong shape"),
    ],
)
def test_a_bad_call_is_an_exception(change, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(**change)
