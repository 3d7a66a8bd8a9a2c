import jax
import numpy as np
import oracle
import pytest
from jax import export
from samples import assert_same

import jaxquant as jq

CHOICES = ["cuda" if "cuda" in jq.backends() else "auto", "jnp"]
TARGETS = ["quantize_v1", "dequantize_v1", "requantize_v1", "output_stage_v1"]
ALLOWED = [export.DisabledSafetyCheck.custom_call(f"jaxquant_{name}") for name in TARGETS]
EVERY_TARGET = [export.DisabledSafetyCheck.custom_call(name) for name in jq.custom_calls()]


@pytest.mark.parametrize("choice", CHOICES)
def test_round_trip_with_a_symbolic_batch(choice):
    def model(x, params):
        q = jq.requantize(
            jq.quantize(x, params), jq.QParams(np.full((1, 2), 0.3), axis=1, block_size=4)
        )
        acc = q.values.astype(np.int32) * 100
        return q, q.dequantize(), jq.output_stage(acc, 2**30, 6)

    qtype, scale = jq.QType(6), np.linspace(0.1, 0.8, 8, dtype=np.float32)
    params = jq.QParams(scale, 3, qtype, axis=-1)
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 8"), np.float32)
    with jq.use_backend(choice):
        allowed = [] if choice == "jnp" else ALLOWED
        exported = export.export(jax.jit(model), disabled_checks=allowed)(batch, params)
    restored = export.deserialize(exported.serialize())
    assert restored.mlir_module().count("@jaxquant_") == len(allowed)

    for size in (1, 37):
        x = np.float32(np.random.default_rng(size).normal(0, 5, (size, 8)))
        q, reals, staged = restored.call(x, params)
        first = oracle.quantize(x, scale, 3, qtype)
        codes = oracle.requantize(first, scale, 3, 0.3, 0, q.qtype, "half_even")
        assert_same(q.values, codes)
        assert_same(reals, oracle.dequantize(codes, 0.3, 0))
        assert_same(staged, oracle.output_stage(codes * np.int32(100), 2**30, 6, q.qtype))


def test_a_definition_beside_the_same_jnp_operation_with_a_symbolic_batch():
    def both(x, scale):
        return jax.numpy.where(x > 0, x, scale), jq.quantize(x, jq.QParams(scale)).values

    batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 2"), np.float32)
    with jq.use_backend("jnp"):
        exported = export.export(jax.jit(both))(batch, np.float32(0.5))
    floats, codes = exported.call(np.float32([[-1, 3]]), np.float32(0.5))
    assert (floats.tolist(), codes.tolist()) == ([[0.5, 3]], [[-2, 6]])


@pytest.mark.parametrize("choice", CHOICES)
def test_training_and_calibration_with_a_symbolic_batch(choice):
    def step(x, observer):
        def loss(params):
            return jq.fake_quantize(x, params, lsq_scaling=True).sum()

        observer = observer.update(x)
        return observer, jax.grad(loss)(observer.choose_params()), jq.quantize_dynamic(x, axis=0)

    batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 8"), np.float32)
    x, observer = np.float32(np.random.default_rng(0).normal(0, 5, (37, 8))), jq.MinMaxObserver(8)
    with jq.use_backend(choice):
        stored = export.export(jax.jit(step), disabled_checks=EVERY_TARGET)(
            batch, observer
        ).serialize()
        expected = jax.jit(step)(x, observer)
    found = export.deserialize(stored).call(x, observer)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


@pytest.mark.usefixtures("on_cpu")
def test_the_public_list_allows_every_custom_call():
    def averages(q):
        return jq.ops.avg_pool(q, 2).values, jq.ops.mean(q, (1, 2)).values

    q = jq.QArray(np.arange(32, dtype=np.int8).reshape(1, 2, 2, 8), jq.QParams(0.5))
    exported = export.export(jax.jit(averages), platforms=["cpu"], disabled_checks=EVERY_TARGET)(q)
    assert "@jaxquant_round_sums_v1" in exported.mlir_module()
    for codes in exported.call(q):
        assert codes.ravel().tolist() == list(range(12, 20))
