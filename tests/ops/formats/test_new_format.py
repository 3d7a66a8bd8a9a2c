"""A packed format is one record, and the products and files follow from it."""

import jax
import numpy as np
import pytest
from samples import assert_same, centred, random_qarray, reals

import jaxquant as jq
from jaxquant import ops
from jaxquant.ops.formats.packed import FORMATS, Format, Leaf, PackedWeights

TRANSPOSED = Format(
    name="transposed",
    pack=lambda w, groups: PackedWeights._of(
        "transposed", (w.values.T[None, None], w.scale, w.zero_point), w.qtype, w.shape
    ),
    unpack=lambda w: (w.values[0, 0].T, w.scale, w.zero_point),
    leaves=lambda w: [Leaf(["int8"], [(1, 1, *w.shape[::-1])])],
)


def test_a_toy_format(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, TRANSPOSED.name, TRANSPOSED)
    rng = np.random.default_rng(0)
    x, w = random_qarray(rng, jq.QASYMM8, (3, 32)), random_qarray(rng, jq.QSYMM8, (32, 5), axis=1)
    jq.save(ops.pack(w, format="transposed"), path := tmp_path / "weights.safetensors")
    packed = jq.load(path)
    assert_same(packed.values[0, 0], np.asarray(w.values).T)

    sums = jax.jit(lambda w: ops.matmul(x, w, to=np.int32))(packed)
    assert_same(sums, np.int32(centred(x) @ centred(w)))
    rows = x.dequantize()
    expected = ops.matmul(rows, ops.pack(w), to=np.float32)
    assert_same(ops.matmul(rows, packed, to=np.float32), expected)
    # `dynamic` unpacks it to floats. The tolerance is float32's rounding in a sum of 32.
    found = jq.dynamic(lambda w, x: x @ w)(packed, rows)
    np.testing.assert_allclose(found, reals(x) @ reals(w), atol=1e-3)

    monkeypatch.delitem(FORMATS, TRANSPOSED.name)
    with pytest.raises(ValueError, match="format 'transposed' .* needs a newer jaxquant"):
        packed.unpack()
