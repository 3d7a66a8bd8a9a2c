"""The kernels that go from codes to codes by way of floats: each back end gives the same bits."""

import jax
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, random_qarray

import jaxquant as jq
from jaxquant import ops
from jaxquant.ops._rows.by_floats import masked_softmax, normalize

LENGTHS = [1, 7, 64, 301]


def assert_as_defined(compute, reals, to):
    """It has the bits of the definition, which round the real numbers but near a tie."""
    found = jax.jit(compute)().values
    with jq.use_backend("jnp"):
        assert_same(found, jax.jit(lambda: compute())().values)
    steps = np.clip(reals / np.float64(to.scale) + int(to.zero_point), *oracle.code_range(to.qtype))
    assert abs(np.float64(found) - steps).max() < 0.52


@pytest.mark.optimized
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize("given", [jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QSYMM16], ids=repr)
@pytest.mark.parametrize("wanted", [jq.QASYMM8_SIGNED, jq.QSYMM16], ids=repr)
def test_normalize(backend, length, centres, given, wanted):
    rng = np.random.default_rng(length)
    q, (gain, offset) = (
        random_qarray(rng, given, (3, 9, length)),
        np.float32(rng.normal(size=(2, length))),
    )
    x, to = np.float64(samples.reals(q)), jq.choose_params([-3, 4], wanted)
    x = x - centres * x.mean(-1, keepdims=True)
    reals = x / (np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.5) + 0.25) * gain + offset
    options = {"centres": centres, "inner_epsilon": 0.5, "outer_epsilon": 0.25}
    assert_as_defined(lambda: normalize(q, gain=gain, offset=offset, to=to, **options), reals, to)


@pytest.mark.optimized
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QSYMM16], ids=repr)
def test_masked_softmax(backend, length, qtype):
    rng = np.random.default_rng(length)
    q = random_qarray(rng, qtype, (2, 3, 5, length), scale=np.array([2, 9]) / 2**qtype.bits)
    mask = np.float32(rng.choice([0, 0, 1.5, -1e9, -np.inf], (2, 1, 5, length)))
    mask[..., 0] = 0
    terms, to = np.exp(0.7 * np.float64(samples.reals(q)) + mask), jq.choose_params([0, 1], qtype)
    assert_as_defined(
        lambda: masked_softmax(q, mask, to=to, beta=0.7), terms / terms.sum(-1, keepdims=True), to
    )


def test_a_table_of_16_bit_codes(backend):
    q = jq.QArray(
        np.random.default_rng(0).permutation(samples.all_codes(jq.QSYMM16))[:-3],
        jq.QParams(1, 0, jq.QSYMM16),
    )
    assert_same(
        ops.apply(lambda x: -x // 2, q, to=q.params).values, np.int16(-np.int32(q.values) // 2)
    )
