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


ONE, UNIT = np.int32([[1]]), np.float32([[1]])
SUMS = {
    "sums": np.int32([[5, 7, -5]]),
    "summands": 2 * ONE,
    "divisor": 2 * ONE,
    "input_scale": UNIT,
    "input_zero_point": 0 * ONE,
    "scale": UNIT,
    "zero_point": 0 * UNIT,
}


def call_round_sums(dtype=np.int8, **change):
    given = SUMS | {name: GOOD[name] for name in ("backend", "rounding", "qmin", "qmax")} | change
    operands = [operand for name in SUMS if (operand := given.pop(name)) is not None]
    call = jax.ffi.ffi_call("jaxquant_round_sums_v1", jax.ShapeDtypeStruct((1, 3), dtype))
    return call(*operands, **{k: v for k, v in given.items() if v is not None}).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sums": np.int8([[5, 7, -5]])}, "sums has the wrong dtype"),
        ({"sums": np.int32([[5, 7]])}, "does not broadcast"),
        ({"divisor": UNIT}, "divisor has the wrong dtype"),
        ({"summands": np.int32([2])}, "rank differs"),
        ({"zero_point": None}, "number of buffers"),
        ({"dtype": np.float32}, "no kernel takes"),
        ({"dtype": np.uint8}, "qmin and qmax"),
        ({"rounding": "stochastic"}, "unknown rounding"),
        ({"qmin": None}, "qmin is missing"),
        ({"qmin": np.int64(0)}, "qmin is missing or has the wrong type"),
    ],
)
def test_a_bad_call_of_round_sums(on_cpu, change, message):
    assert call_round_sums() == [[2, 4, -2]]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_round_sums(**change)


@pytest.mark.parametrize("rounding", ["half_even", "double"])
def test_round_sums_survives_any_values(on_cpu, rounding):
    for count, scale in [(0, np.nan), (-(2**31), 0), (2**31 - 1, np.inf), (-1, -1)]:
        counts = dict.fromkeys(("summands", "divisor", "input_zero_point"), count * ONE)
        for name in ("scale", "input_scale"):
            call_round_sums(**counts, **{name: scale * UNIT}, rounding=rounding)


def test_wide_softmax_keeps_to_its_table(on_cpu):
    codes = np.int16([[-(2**15), 0, 2**15 - 1]])
    call = jax.ffi.ffi_call("jaxquant_wide_softmax_v1", jax.ShapeDtypeStruct((1, 3), np.int16))
    options = {"backend": "auto", "qmin": np.int32(-5), "qmax": np.int32(5)}
    for value in 0, -1, -(2**31), 2**31 - 1:
        found = call(codes, np.full((1, 1024), value, np.int32), *[value * ONE] * 3, **options)
        assert abs(np.asarray(found)).max() <= 5
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="table has the wrong size"):
        call(codes, np.zeros((1, 512), np.int32), *[ONE] * 3, **options).tolist()


def test_a_shared_extent_joins_the_shares_of_every_task(on_cpu):
    x = np.linspace(-1, 2, 2**19, dtype=np.float32).reshape(2, -1)
    result = jax.ShapeDtypeStruct((1, 1), np.float32)
    above, below = jax.ffi.ffi_call("jaxquant_extent_v1", (result, result))(x, backend="auto")
    assert (above.item(), below.item()) == (2, 1)


def test_an_unknown_instruction_set_is_an_exception(on_cpu):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="'abacus' is not usable"):
        call_quantize(**GOOD | {"backend": "abacus"})
