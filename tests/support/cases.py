"""Each primitive as a function of plain operands, beside its oracle."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import oracle
import pytest
import samples

import jaxquant as jq

QTYPE = jq.QASYMM8_SIGNED


class Case(NamedTuple):
    run: Callable
    expect: Callable
    # (rng, data shape, parameter shape) -> operands, the data first
    draw: Callable


def _affine(rng, shape):
    return samples.scales(rng, shape), np.float32(samples.zero_points(rng, QTYPE, shape))


def _draw_quantize(rng, shape, held):
    scale, zero_point = _affine(rng, held)
    return samples.near_ties(rng, scale, shape, reach=128), scale, zero_point


def _draw_output_stage(rng, shape, held):
    ranges = [(2**30, 2**31), (4, 9), (-999, 999), (-20, 20)]
    parameters = (np.int32(rng.integers(*bounds, held)) for bounds in ranges)
    return np.int32(rng.integers(-20000, 20000, shape)), *parameters


def _requantize(rounding):
    return Case(
        lambda codes, s, z, new_s, new_z: (
            jq.requantize(
                jq.QArray(codes, jq.QParams(s, z)), jq.QParams(new_s, new_z), rounding=rounding
            ).values
        ),
        lambda *operands: oracle.requantize(*operands, QTYPE, rounding),
        lambda rng, shape, held: (
            samples.codes(rng, QTYPE, shape),
            *_affine(rng, held),
            *_affine(rng, held),
        ),
    )


def _run_output_stage(acc, *parameters):
    axis = next((i for i, size in enumerate(np.shape(parameters[0])) if size != 1), -1)
    multiplier, shift, bias, zero_point = parameters
    return jq.output_stage(acc, multiplier, shift, bias=bias, zero_point=zero_point, axis=axis)


CASES = {
    "quantize": Case(
        lambda x, s, z: jq.quantize(x, jq.QParams(s, z)).values,
        lambda x, s, z: oracle.quantize(x, s, z, QTYPE),
        _draw_quantize,
    ),
    "dequantize": Case(
        lambda codes, s, z: jq.QArray(codes, jq.QParams(s, z)).dequantize(),
        oracle.dequantize,
        lambda rng, shape, held: (samples.codes(rng, QTYPE, shape), *_affine(rng, held)),
    ),
    "fake_quantize": Case(
        lambda x, s, z: jq.fake_quantize(x, jq.QParams(s, z)),
        lambda x, s, z: oracle.fake_quantize(x, s, z, QTYPE),
        _draw_quantize,
    ),
    "requantize": _requantize("half_even"),
    "requantize_fixed": _requantize("double"),
    "output_stage": Case(
        _run_output_stage,
        lambda acc, m, n, bias, z: oracle.output_stage(acc, m, n, QTYPE, "double", bias, z),
        _draw_output_stage,
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
