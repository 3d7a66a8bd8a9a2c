"""Arm Compute Library 20.08 as the oracle. `.ci/arm` runs this under qemu."""

import ctypes

import numpy as np
import pytest
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.acl


def acl_output_stage(acc, bias, qtype, *scalars):
    result = np.empty(acc.shape, qtype.dtype)
    pointers = (array.ctypes.data_as(ctypes.c_void_p) for array in (acc, bias, result))
    driver = ctypes.CDLL("libacl_driver.so")
    driver.acl_output_stage(*pointers, *acc.shape, qtype.bits, qtype.signed, *map(int, scalars))
    return result


@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QSYMM16], ids=repr)
def test_output_stage(backend, qtype):
    rng = np.random.default_rng(0)
    # ACL wraps where we saturate, so the sums stay small. It shifts left only for 16-bit results.
    for shift in range(-3 if qtype.bits == 16 else 0, 15):
        for multiplier in (2**30, *rng.integers(2**30, 2**31, 3)):
            reach = 2 ** (qtype.bits + shift)
            acc = rng.integers(-reach, reach, (20, 131), np.int32)
            bias = rng.integers(-999, 999, 131, np.int32)
            zero_point = 0 if qtype.symmetric else rng.integers(qtype.qmin, qtype.qmax)
            margin = rng.choice([0, 30])
            low, high = qtype.qmin + margin, qtype.qmax - margin
            ours = jq.output_stage(
                acc,
                multiplier,
                shift,
                bias=bias,
                zero_point=zero_point,
                qtype=qtype,
                min=low,
                max=high,
            )
            theirs = acl_output_stage(acc, bias, qtype, multiplier, shift, zero_point, low, high)
            assert_same(ours, theirs)
