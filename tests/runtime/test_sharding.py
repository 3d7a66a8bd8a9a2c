import jax
import numpy as np
import oracle
import pytest
import samples
from cases import CASES, every_case
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from samples import assert_same

import jaxquant as jq


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind), devices=jax.devices("cpu"))


@every_case
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_operands_stay_where_they_are(case, kind):
    mesh = make_mesh(kind)
    operands = case.draw(np.random.default_rng(0), (8, 64), (1, 64))
    specs = [P("rows", "columns")] + [P(None, "columns")] * (len(operands) - 1)
    placed = jax.device_put(list(operands), [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        assert "all-gather" not in samples.compiled_text(case.run, *placed)
        assert_same(jax.jit(case.run)(*placed), case.expect(*operands))


@every_case
def test_kernels_run_on_each_shard_of_an_explicit_mesh(backend, case):
    mesh, operands = (
        make_mesh(AxisType.Explicit),
        case.draw(np.random.default_rng(0), (8, 64), (1, 64)),
    )
    data = jax.device_put(operands[0], NamedSharding(mesh, P("rows", "columns")))
    found = jax.jit(case.run)(data, *operands[1:])
    assert found.sharding.spec == P("rows", "columns")
    assert_same(found, case.expect(*operands))


def test_kernels_run_under_pmap(backend):
    case = CASES["quantize"]
    operands = case.draw(np.random.default_rng(0), (4, 64), (4, 1))
    assert_same(jax.pmap(case.run, backend="cpu")(*operands), case.expect(*operands))


@every_case
def test_kernels_run_on_each_shard_of_a_shard_map(backend, case):
    operands = case.draw(np.random.default_rng(1), (8, 64), (1, 64))
    specs = (P("rows", "columns"),) + (P(None, "columns"),) * (len(operands) - 1)
    function = jax.shard_map(
        case.run, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=specs[0]
    )
    assert_same(jax.jit(function)(*operands), case.expect(*operands))


def test_a_qarray_leaves_shard_map_with_each_shards_scale():
    x = np.float32(np.random.default_rng(2).normal(0, 9, (6, 6)))
    scale, spec = np.float32([[0.1, 0.2], [0.3, 0.4]]), P("rows", "columns")

    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=spec, out_specs=spec)
    def quantize_shard(x, scale):
        return jq.quantize(x, jq.QParams(scale[0, 0], 1))

    q, full = jax.jit(quantize_shard)(x, scale), np.kron(scale, np.ones((3, 3)))
    expected = oracle.dequantize(oracle.quantize(x, full, 1, q.qtype), full, 1)
    assert_same(q.dequantize(), expected)
    assert_same(jq.QArray(q.values, q.params).dequantize(), expected)
