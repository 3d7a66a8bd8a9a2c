"""The handlers of attention and of writes in place trust none of their buffers."""

import jax
import numpy as np
import pytest

import jaxquant  # noqa: F401 (registers the targets)

pytestmark = pytest.mark.usefixtures("on_cpu")

# The axes are the stack, the keys and each operand's own.
GOOD = {
    "query": np.zeros((1, 1, 16), np.float32),
    "key": np.zeros((1, 4, 16), np.float32),
    "value": np.arange(8, dtype=np.float32).reshape(2, 4, 1),
    "choices": np.zeros((1, 1, 2), np.int32),
    "factors": np.ones((1, 1, 2), np.float32),
    "bounds": np.int32([[[0, 4]]]),
    "mask": np.ones((1, 1, 1), np.uint8),
    "bias": np.zeros((1, 1, 1), np.float32),
}


def attend(result=(1, 1, 1), numbers=(1, 0, 0, 0, 0, 0, 0), **change):
    target = jax.ffi.ffi_call("jaxquant_attention_v1", jax.ShapeDtypeStruct(result, np.float32))
    operands = [operand for operand in (GOOD | change).values() if operand is not None]
    return target(
        *operands, backend="auto", numbers=np.int64(numbers), fill=np.float32(-1e9)
    ).item()


def test_choices_and_bounds_are_clamped():
    assert attend(bounds=np.int32([[[-(2**31), 2**31 - 1]]])) == 1.5
    assert attend(bounds=np.int32([[[2, 9]]]), choices=np.int32([[[-5, 2**31 - 1]]])) == 6.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": None}, "number of buffers"),
        ({"numbers": (1, 0)}, "seven numbers"),
        ({"numbers": (2, 0, 0, 0, 0, 0, 0)}, "need two axes"),
        ({"numbers": (-1, 0, 0, 0, 0, 0, 0)}, "need two axes"),
        ({"numbers": (1, 0, 8, 0, 0, 0, 0)}, "blocks of 16 or 32"),
        ({"numbers": (1, 0, 8, 16, 0, 0, 0)}, "bytes of a cache"),
        ({"numbers": (1, *[0] * 6, 1, 4, 16, 2, 8, 1)}, "shape does not fit"),
        ({"result": (1, 1, 2)}, "matching widths"),
        ({"query": np.zeros((1, 16), np.float32)}, "rank differs"),
        ({"query": np.zeros((1, 2, 16), np.float32)}, "does not broadcast"),
        ({"key": np.zeros((1, 3, 16), np.float32)}, "differ in length"),
        ({"key": np.zeros((0, 4, 16), np.float32)}, "is empty"),
        ({"key": np.zeros((1, 4, 16), np.int32)}, "must be floats"),
        ({"bounds": np.zeros((1, 1, 1), np.int32)}, "wrong size"),
        ({"mask": np.ones((1, 1, 3), np.uint8)}, "wrong size"),
        ({"bias": np.ones((1, 1, 4), np.float16)}, "bias has the wrong dtype"),
    ],
)
def test_a_bad_call_of_attention_is_an_exception(change, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        attend(**change)


def write(starts, windows=(1, 1, 2), clips=False, result=(2, 3)):
    target = jax.ffi.ffi_call("jaxquant_write_windows_v1", jax.ShapeDtypeStruct(result, np.int8))
    operands = np.zeros((2, 3), np.int8), np.ones(windows, np.int8), np.int32(starts)
    return target(*operands, backend="auto", clips=clips).tolist()


def test_a_window_outside_is_dropped_or_moved():
    assert write([[2**31 - 1, -(2**31)]]) == [[0, 0, 0], [0, 0, 0]]
    assert write([[2**31 - 1, -(2**31)]], clips=True) == [[0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [[0]]}, "a start on each axis"),
        ({"windows": (2, 1, 2)}, "a start on each axis"),
        ({"windows": (1, 1, 4)}, "larger than the array"),
        ({"result": (2, 2)}, "do not match"),
    ],
)
def test_a_bad_write_is_an_exception(change, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        write(**{"starts": [[0, 0]]} | change)
