import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import CASES
from jax.experimental import checkify
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda

X = np.ones((2, 6), np.float32)
ACC = np.ones((2, 6), np.int32)
UNIT = jq.QParams(1)
Q = jq.QArray(np.ones((2, 6), np.int8), UNIT)

WRONG_TYPES = {
    "x must be float32, float16 or bfloat16, got int32": lambda: jq.quantize(ACC, UNIT),
    "x must be an array of real numbers, got complex": lambda: jq.quantize(1j, UNIT),
    "x must be an array of real numbers, got str": lambda: jq.quantize("1", UNIT),
    "x must be an array of real numbers: a QArray": lambda: jq.quantize(Q, UNIT),
    "x must be an array of real numbers: setting": lambda: jq.quantize([[1], [1, 2]], UNIT),
    "params must be a QParams, got float": lambda: jq.quantize(X, 0.5),
    "q must be a QArray, got an array": lambda: jq.dequantize(X),
    "dtype must be float32, float16 or bfloat16, got int8": lambda: jq.dequantize(Q, np.int8),
    "values of q must be int8, got float32": lambda: jq.dequantize(jax.tree.map(jnp.float32, Q)),
    "acc must be int32, got float32": lambda: jq.output_stage(X, 1, 1),
    "multiplier must be integers": lambda: jq.output_stage(ACC, 0.25, 1),
    "bias must be integers": lambda: jq.output_stage(ACC, 1, 1, bias=X[0]),
    "qtype must be a QType": lambda: jq.output_stage(ACC, 1, 1, qtype=np.int32),
    "rounding must be one of .* got None": lambda: jq.quantize(X, UNIT, rounding=None),
}
WRONG_VALUES = {
    "rounding must be one of .* got 'double'": lambda: jq.quantize(X, UNIT, rounding="double"),
    "rounding must be one of .* got 'up'": lambda: jq.requantize(Q, UNIT, rounding="up"),
    "axis must be from -2 to 1": lambda: jq.quantize(X, jq.QParams([1, 1], axis=2)),
    r"scale .* shape \(6,\).* got shape \(2,\)": lambda: jq.quantize(X, jq.QParams([1, 1], axis=1)),
    "scale .* an axis to lie along": lambda: jq.quantize(X, jq.QParams(X[0])),
    "block_size must divide the size 6": lambda: jq.quantize(
        X, jq.QParams(1, axis=1, block_size=4)
    ),
    r"scale .* shape \(2, 2\)": lambda: jq.quantize(X, jq.QParams(X, axis=1, block_size=3)),
    "scale must be positive.* got -1": lambda: jq.quantize(X, jax.tree.map(jnp.negative, UNIT)),
    "shift must be from -30 to 31, got 32": lambda: jq.output_stage(ACC, 1, 32),
    "shift must be from -30 to 31, got -31": lambda: jq.output_stage(ACC, 1, [0] * 5 + [-31]),
    "multiplier must be from 0 to 2147483647, got -1": lambda: jq.output_stage(ACC, -1, 1),
    "multiplier .* got 2147483648": lambda: jq.output_stage(ACC, 2**31, 1),
    "acc .* got 4294967296": lambda: jq.output_stage([2**32], 1, 1),
    r"bias .* shape \(6,\)": lambda: jq.output_stage(ACC, 1, 1, bias=[1, 2]),
    "min must be at most max, 3, got 4": lambda: jq.output_stage(ACC, 1, 1, min=4, max=3),
    "min must be .* to 127, got 200": lambda: jq.output_stage(ACC, 1, 1, min=200),
    "zero_point must be from -128 to 127": lambda: jq.output_stage(ACC, 1, 1, zero_point=128),
    "zero_point must be 0": lambda: jq.output_stage(ACC, 1, 1, zero_point=1, qtype=jq.QSYMM8),
    "axis must be from -2 to 1 .* got 5": lambda: jq.output_stage(ACC, 1, 1, axis=5),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_types(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message]()


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values(message):
    with pytest.raises(ValueError, match=message):
        WRONG_VALUES[message]()


def test_constants_are_checked_while_tracing():
    with pytest.raises(ValueError, match="scale must be positive"):
        jax.jit(lambda x: jq.quantize(x, jq.QParams(0.0))).trace(X)
    with pytest.raises(ValueError, match="min must be at most max"):
        jax.jit(lambda acc: jq.output_stage(acc, 1, 1, min=1, max=0)).trace(ACC)


BAD_SCALES = np.float32([0, -0.0, -1, np.nan, np.inf, -np.inf, -3e38])[:, None]
WILD = np.int32([oracle.INT32_MIN, oracle.INT32_MAX, -129, 128, -31, 32, 64])[:, None]


def test_bad_traced_values_follow_ieee_or_are_clamped(backend):
    rng, qtype = np.random.default_rng(0), jq.QASYMM8_SIGNED
    x, clamped = np.float32(rng.normal(0, 50, (7, 40))), np.clip(WILD, -128, 127)
    result = jax.jit(CASES["quantize"].run)(x, BAD_SCALES, WILD)
    assert_same(result, oracle.quantize(x, BAD_SCALES, clamped, qtype))

    codes = x.astype(np.int32).astype(np.int8)
    result = jax.jit(CASES["dequantize"].run)(codes, BAD_SCALES, WILD)
    assert_same(result, oracle.dequantize(codes, BAD_SCALES, clamped))
    result = jax.jit(CASES["requantize"].run)(codes, BAD_SCALES, WILD, 1.0, 0)
    assert_same(result, oracle.requantize(codes, BAD_SCALES, clamped, 1, 0, qtype, "half_even"))

    acc = x.astype(np.int32)
    result = jax.jit(CASES["output_stage"].run)(acc, WILD[::-1], WILD, WILD, WILD)
    multiplier, shift = np.maximum(WILD[::-1], 0), np.clip(WILD, -30, 31)
    assert_same(result, oracle.output_stage(acc, multiplier, shift, qtype, "double", WILD, clamped))


def test_a_bad_traced_ratio_of_scales_is_zero_or_the_largest(backend):
    ones = np.ones((7, 40), np.int8)
    result = jax.jit(CASES["requantize_fixed"].run)(ones, BAD_SCALES, 0, 1.0, 9)
    assert_same(result, np.where(np.isposinf(BAD_SCALES), 127 * ones, 9 * ones))


CHECKED = {
    "scale must be positive": (lambda v: jq.quantize(X, jq.QParams(v)).values, 1.0, np.nan),
    "zero_point must be from": (lambda v: jq.requantize(Q, jq.QParams(1, v)).values, 127, 128),
    "scale must be": (lambda v: jq.QArray(1, jq.QParams(v)).dequantize(), 1.0, 0.0),
    "shift must be": (lambda v: jq.output_stage(ACC, 1, v), 31, 32),
    "multiplier must be": (lambda v: jq.output_stage(ACC, v, 1), 0, -1),
    "min must be at most max": (lambda v: jq.output_stage(ACC, 1, 1, min=v, max=3), 3, 4),
    "real must be": (jq.quantize_multiplier, 0.0, -1.0),
}


@pytest.mark.parametrize("message", CHECKED)
def test_checkify_reports_bad_traced_values(message):
    function, good, bad = CHECKED[message]
    for checked in (
        checkify.checkify(jax.jit(function)),
        jax.jit(checkify.checkify(function)),
        lambda v: checkify.checkify(jax.vmap(function))(jnp.array([good, v])),
        lambda v: checkify.checkify(lambda v: jax.lax.map(function, v))(jnp.array([v, good])),
    ):
        assert checked(good)[0].get() is None
        assert message in checked(bad)[0].get()


@pytest.mark.parametrize("message", CHECKED)
def test_without_checkify_the_checks_have_no_effect(message):
    """An effect would take `jit` off its fast dispatch path."""
    function, good, _ = CHECKED[message]
    mapped = jax.vmap(jax.vmap(jax.jit(function)))
    for transformed in (mapped, jax.checkpoint(mapped), lambda v: jax.lax.map(mapped, v[None])):
        assert not jax.make_jaxpr(transformed)(jnp.array([[good, good]])).effects
