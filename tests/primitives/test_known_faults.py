"""Kinds of fault that other libraries have shipped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("x", "params", "code"),
    [
        (np.float32(1.7), (1, 0), 2),
        (np.float16(2.6), (1, 0), 3),
        (2.5, (1, 1), 3),
        (-129.0, (1, 0), -128),
        (np.inf, (1, 3), 127),
        (-np.inf, (1, -3), -128),
        (3e9, (1, 0), 127),
        (2.0**32, (0.5, 1, jq.QASYMM8), 255),
        (45.5, (7, 0), 6),
        (np.nan, (1, 5), 5),
    ],
)
def test_quantize(backend, x, params, code):
    function = jax.jit(lambda x: jq.quantize(x, jq.QParams(*params)).values)
    for length in (1, 10, 70):
        assert function(np.full(length, x)).tolist() == [code] * length


@pytest.mark.parametrize("rounding", ["half_even", "double"])
def test_requantize_removes_the_zero_point_first(backend, rounding):
    q = jq.QArray([3], jq.QParams(1, 3))
    assert jq.requantize(q, jq.QParams(4), rounding=rounding).values.tolist() == [0]


def test_output_stage(backend):
    def stage(acc, real, **options):
        return jq.output_stage(acc, *jq.quantize_multiplier(real), **options).tolist()

    assert stage(100, 0.25, bias=40) == 35
    assert stage(10, 1.5) == 15
    assert stage(-2, 0.25, rounding="double") == -1
    assert stage(-2, 0.25, rounding="double_up") == 0
    assert stage([8, 8], [0.5, 0.25]) == [4, 2]
    assert jq.output_stage(7984, 1583594044, 9, rounding="single") == 11
    assert jq.output_stage(7984, 1583594044, 9, rounding="double") == 12


@pytest.mark.large
def test_more_than_2_to_the_31_elements(backend):
    @jax.jit
    def extremes(one):
        x = jnp.full(2**31 + 1, one, jnp.float16)
        codes = jq.quantize(x, jq.QParams(1)).values
        return codes.min(), codes.max()

    assert extremes(1.0) == (1, 1)
