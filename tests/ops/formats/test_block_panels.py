"""The packed format of weights in blocks, as docs/storage.md states it."""

import pickle

import block_oracle as oracle
import jax
import numpy as np
import pytest
from block_oracle import random_weights
from samples import assert_same, centred

import jaxquant as jq
from jaxquant import ops

INT4 = jq.QType(4, symmetric=True)


@pytest.mark.parametrize("qtype", [INT4, jq.QType(4, False), jq.QASYMM8, jq.QSYMM8], ids=repr)
def test_each_number_lies_where_the_contract_says(qtype):
    w = random_weights(np.random.default_rng(0), 128, 21, qtype, 64)
    packed, offset = ops.pack(w), (not qtype.signed) << qtype.bits - 1
    (depth, column), values = np.indices(w.shape), np.asarray(packed.values)[0]
    panel, place = divmod(column, 16)
    if qtype.bits == 4:
        byte = values[panel, depth // 8, 4 * place + depth % 4].view(np.uint8)
        codes = (byte >> depth % 8 // 4 * 4 & 15) - 8
    else:
        codes = np.int64(values[panel, depth // 4, 4 * place + depth % 4])
    assert packed.values.nbytes == 128 * 32 * qtype.bits // 8
    np.testing.assert_array_equal(codes + offset, w.values)
    at = 0, panel[::64], depth[::64] // 64, place[::64]
    assert_same(np.asarray(packed.scale)[at], w.scale)
    if qtype.symmetric:
        assert packed.zero_point is None
    else:
        np.testing.assert_array_equal(np.int32(packed.zero_point)[at] + offset, w.zero_point)


@pytest.mark.parametrize("qtype", [INT4, jq.QType(2, False), jq.QASYMM8, jq.QType(5)], ids=repr)
@pytest.mark.parametrize(("depth", "block_size"), [(64, 32), (288, 96), (13, None)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_unpack_loses_nothing(qtype, depth, block_size, transform):
    w = random_weights(np.random.default_rng(1), depth, 19, qtype, block_size)
    found = transform(lambda w: ops.pack(w, format="block panels").unpack())(w)
    assert found.qtype == qtype
    jax.tree.map(assert_same, found, w)


def test_parameters_that_columns_or_blocks_share():
    codes = np.random.default_rng(2).integers(-8, 8, (64, 3))
    w = jq.QArray(codes, jq.QParams([[0.5], [0.25]], 3, "int4", axis=0, block_size=32))
    assert_same(ops.pack(w).unpack().dequantize(), oracle.reals(w))


def test_two_codes_of_4_bits_share_a_byte_and_a_product_of_codes_takes_them():
    w = random_weights(np.random.default_rng(3), 64, 16, INT4)
    assert ops.pack(w).values.nbytes == 64 * 16 // 2
    x = jq.QArray(np.random.default_rng(4).integers(-128, 128, (3, 64)), jq.QParams(0.5))
    for packed in ops.pack(w), ops.pack(w, format="quad panels"):
        assert_same(ops.matmul(x, packed, to=np.int32), np.int32(centred(x) @ centred(w)))


@pytest.mark.parametrize("qtype", [INT4, jq.QASYMM8], ids=repr)
def test_they_are_stored_whole(qtype, tmp_path):
    packed = ops.pack(random_weights(np.random.default_rng(4), 64, 5, qtype, 32))
    jq.save(packed, tmp_path / "w.safetensors")
    for found in jq.load(tmp_path / "w.safetensors"), pickle.loads(pickle.dumps(packed)):
        jax.tree.map(assert_same, found, packed)


@pytest.mark.parametrize(
    ("shape", "granularity", "options", "message"),
    [
        (
            (64, 4),
            {"axis": 0, "block_size": 16},
            {},
            "multiple of 32 along axis 0, got blocks of 16",
        ),
        ((64, 4), {"axis": 0}, {}, "got blocks of 1"),
        ((64, 4), {"axis": 0, "block_size": 32}, {"format": "quad panels"}, "per output channel"),
        ((2, 64, 4), {}, {"format": "block panels"}, "must be a matrix"),
        ((64, 4), {}, {"format": "q4_0"}, "format must be one of"),
    ],
)
def test_what_is_refused(shape, granularity, options, message):
    with pytest.raises(ValueError, match=message):
        ops.pack(jq.quantize_dynamic(np.ones(shape), **granularity), **options)
