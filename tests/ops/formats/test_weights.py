"""Preparing a layer: packing, biases and batch normalization."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify
from samples import assert_same, centred, random_qarray

import jaxquant as jq
from jaxquant import ops


@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QSYMM8, jq.QType(4)], ids=repr)
@pytest.mark.parametrize(("shape", "groups"), [((9, 17), 1), ((3, 2, 6), 3), ((3, 3, 1, 8), 4)])
def test_unpack_gives_the_weights_back(qtype, shape, groups):
    w = random_qarray(np.random.default_rng(0), qtype, shape, -1)
    packed = pickle.loads(pickle.dumps(ops.pack(w, groups)))
    jax.tree.map(assert_same, packed.unpack(), w)
    jax.tree.map(assert_same, jax.jit(ops.pack, static_argnums=1)(w, groups), packed)


def test_the_stored_layout():
    """Checkpoints hold it, so it may never change."""
    packed = ops.pack(jq.QArray([[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]], jq.QParams(1)))
    lines = np.zeros((1, 1, 3, 64), np.int8)
    lines[0, 0, :, :8] = (
        [1, 3, 5, 7, 2, 4, 6, 8],
        [9, 0, 0, 0, 10, 0, 0, 0],
        [25, 0, 0, 0, 30, 0, 0, 0],
    )
    assert_same(packed.values, lines)


@pytest.mark.parametrize("choice", ["auto", "jnp"])
def test_export_with_a_symbolic_batch(choice):
    rng = np.random.default_rng(1)
    x, w = random_qarray(rng, jq.QASYMM8, (5, 4, 4, 3)), random_qarray(rng, jq.QSYMM8, (1, 1, 3, 6))
    layer = jax.jit(lambda codes, w: ops.conv(jq.QArray(codes, x.params), w, to=jnp.int32))
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 4, 4, 3"), np.uint8)
    allowed = [export.DisabledSafetyCheck.custom_call("jaxquant_product_v1")]
    with jq.use_backend(choice):
        stored = export.export(layer, disabled_checks=allowed)(batch, ops.pack(w)).serialize()
    found = export.deserialize(stored).call(x.values, ops.pack(w))
    assert_same(found, np.int32(centred(x) @ centred(w)[0, 0]))


def test_quantize_bias():
    rng = np.random.default_rng(2)
    x, w = random_qarray(rng, jq.QASYMM8, (3, 5)), random_qarray(rng, jq.QSYMM8, (5, 40), 1)
    bias = np.float32(rng.normal(0, 50, 40))
    expected = np.int32(np.rint(bias / (np.ravel(x.scale) * np.ravel(w.scale))))
    for operands in [(x, w), (x.params, w.params), (x, ops.pack(w))]:
        assert_same(ops.quantize_bias(bias, *operands), expected)


def test_fold_batch_norm():
    rng = np.random.default_rng(3)
    x, w = rng.normal(size=(6, 5)), rng.normal(size=(5, 4))
    bias, mean, variance, scale, offset = rng.uniform(0.5, 2, (5, 4))
    folded = ops.fold_batch_norm(w, bias, mean=mean, variance=variance, scale=scale, offset=offset)
    expected = (x @ w + bias - mean) / np.sqrt(variance + 1e-5) * scale + offset
    np.testing.assert_allclose(
        x @ np.asarray(folded[0]) + np.asarray(folded[1]), expected, atol=1e-5
    )


DEEP = jq.QArray(np.full((60000, 2), [127, 1], np.int8), jq.QParams(1.0, qtype=jq.QSYMM8))
ONES = jq.QArray(np.full((1, 60000), 127, np.int8), jq.QParams(1.0, -128))
IMAGE, FILTERS = ops.reshape(ONES, (1, 2, 2, -1)), ops.reshape(DEEP, (2, 2, -1, 2))
DEEP_PRODUCTS = {
    "matmul": lambda bias: ops.matmul(ONES, DEEP, bias=bias, to=np.int32),
    "packed": lambda bias: ops.matmul(ONES, ops.pack(DEEP), bias=bias, to=np.int32),
    "conv": lambda bias: ops.conv(IMAGE, FILTERS, padding="VALID", bias=bias, to=np.int32),
    "conv_transpose": lambda bias: ops.conv_transpose(
        IMAGE, FILTERS, padding="VALID", bias=bias, to=np.int32
    )[:, 1, 1],
}


@pytest.mark.parametrize("name", DEEP_PRODUCTS)
def test_a_product_refuses_a_bias_that_could_overflow_with_its_sum(name):
    product, fitting = DEEP_PRODUCTS[name], np.int32([2e8, 2e9])
    assert (
        product(fitting).ravel().tolist() == (fitting + 60000 * 255 * np.array([127, 1])).tolist()
    )
    with pytest.raises(ValueError, match="greatest sum that the weights can give must be within"):
        product(np.int32([3e8, 0]))
    error, _ = checkify.checkify(jax.jit(product))(np.int32([3e8, 0]))
    assert "greatest sum that the weights can give" in error.get()
