"""Packed weights on four devices: they keep their sharding, and each shard runs the kernel."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from packed_functions import FOUR_BITS, assert_near, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("lenient", "on_cpu")]

KINDS = [AxisType.Auto, AxisType.Explicit]
IDS = np.int32([[3, 0, 199, 50], [120, 17, 3, 49]])
# A quarter of the hidden width is no multiple of a panel or of a block.
WEIGHTS = {"table": normal(200, 64), "up": normal(2, 64, 200), "down": normal(2, 200, 64)}
SPECS = {"table": P("x", None), "up": P(None, None, "x"), "down": P(None, "x", None)}


def mesh_of(kind, **sizes):
    kinds = (kind,) * len(sizes)
    return jax.make_mesh((*sizes.values(),), (*sizes,), kinds, devices=jax.devices("cpu"))


def placed(tree, specs, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs)


def network(kind, rows=None):
    stated = {"out_sharding": P(rows)} if kind == AxisType.Explicit else {}

    def fn(w, ids):
        def layer(x, own):
            return x + jnp.matmul(jnp.tanh(x @ own[0]), own[1], **stated), None

        x, _ = jax.lax.scan(layer, w["table"].at[ids].get(**stated), (w["up"], w["down"]))
        return x @ w["table"].T

    return fn


def assert_stays_sharded(fn, small, *args, shards=4, products=3):
    for leaf in jax.tree.leaves(small):
        assert leaf.addressable_shards[0].data.size * shards == leaf.size
    text = jax.jit(jq.dynamic(fn)).lower(small, *args).compile().as_text()
    assert text.count('custom_call_target="jaxquant_block_product') == products
    assert not re.search(r"all-gather|all-to-all|collective-permute", text)
    assert not re.search(r"= \(?[su]8\[.*all-reduce", text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", [None, FOUR_BITS], ids=["8 bits", "4 bits"])
@pytest.mark.parametrize("rows", [None, "data"])
def test_a_network_is_split_along_columns_and_depths(kind, recipe, rows):
    mesh, fn = mesh_of(kind, data=2, x=2) if rows else mesh_of(kind, x=4), network(kind, rows)
    with jax.set_mesh(mesh):
        weights, ids = placed(WEIGHTS, SPECS, mesh), placed(IDS, P(rows), mesh)
        small = jq.quantize_weights(fn, weights, ids, recipe=recipe)
        assert_stays_sharded(fn, small, ids, shards=mesh.shape["x"])
        found, floats = jax.jit(jq.dynamic(fn))(small, ids), jq.dequantize_weights(small)
        expected = jax.jit(fn)(floats, ids)
    assert_near(found, expected)
    assert_near(floats, WEIGHTS, 0.15)
    assert found.sharding.is_equivalent_to(expected.sharding, 3)
    for name, w in floats.items():
        assert w.sharding.is_equivalent_to(weights[name].sharding, w.ndim)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spec", [P(None, "x"), P("x", None), P("y", "x"), P(None, ("x", "y"))], ids=str
)
@pytest.mark.parametrize("recipe", [None, FOUR_BITS], ids=["8 bits", "4 bits"])
def test_sharding_changes_no_code(kind, spec, recipe):
    stated = {"out_sharding": P(None, spec[1])} if kind == AxisType.Explicit else {}
    w, x, mesh = normal(128, 40), normal(5, 128), mesh_of(kind, x=2, y=2)
    whole = jq.quantize_weights(lambda w, x: x @ w, w, x, recipe=recipe)
    expected = np.asarray(jq.dynamic(lambda w, x: x @ w)(whole, x))

    def fn(w, x):
        return jnp.matmul(x, w, **stated)

    with jax.set_mesh(mesh):
        small = jq.quantize_weights(fn, placed(w, spec, mesh), x, recipe=recipe)
        found, floats, codes = (
            jq.dynamic(fn)(small, x),
            jq.dequantize_weights(small),
            small.unpack(),
        )
    assert_same(floats, jq.dequantize_weights(whole))
    assert_same(codes.values, whole.unpack().values)
    if spec[0] is None:
        assert_same(found, expected)
    else:  # Each shard rounds its own part of a row, and the sums are added in another order.
        assert_near(found, expected, 1e-6 if recipe else 0.02)


def in_shard_map(mesh):
    def fn(w, x):
        def local(up, down, x):
            return jax.lax.psum(jnp.tanh(x @ up) @ down, "x")

        specs = P(None, "x"), P("x", None), P()
        layer = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())
        return jax.lax.scan(lambda x, own: (layer(*own, x), None), x, (w["up"], w["down"]))[0]

    return fn, *({name: tree[name] for name in ("up", "down")} for tree in (WEIGHTS, SPECS))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_enter_a_shard_map(kind):
    mesh, x = mesh_of(kind, x=4), normal(3, 64)
    fn, weights, specs = in_shard_map(mesh)
    with jax.set_mesh(mesh):
        small = jq.quantize_weights(fn, placed(weights, specs, mesh), x, recipe=FOUR_BITS)
        assert_stays_sharded(fn, small, x, products=2)
        expected = jax.jit(fn)(jq.dequantize_weights(small), x)
        assert_near(jax.jit(jq.dynamic(fn))(small, x), expected)


def test_weights_of_one_device_enter_a_shard_map_too():
    fn, weights, _ = in_shard_map(mesh_of(AxisType.Auto, x=4))
    small = jq.quantize_weights(fn, weights, x := normal(3, 64), recipe=FOUR_BITS)
    assert jax.jit(jq.dynamic(fn)).lower(small, x).as_text().count("@jaxquant_block_product") == 2
    assert_near(jax.jit(jq.dynamic(fn))(small, x), jax.jit(fn)(jq.dequantize_weights(small), x))


@pytest.mark.parametrize("kind", KINDS)
def test_scaled_weights_and_mixed_stacks_enter_a_shard_map(kind):
    mesh, x = mesh_of(kind, x=4), normal(3, 64)
    inner, weights, specs = in_shard_map(mesh)
    fn, recipe = (
        lambda w, x: inner(w | {"up": w["up"] / 2}, x),
        jq.Recipe(overrides={"down/1": {"weights": 4}}),
    )
    with jax.set_mesh(mesh):
        small = jq.quantize_weights(fn, placed(weights, specs, mesh), x, recipe=recipe)
        assert_stays_sharded(fn, small, x, products=3)
        assert_near(jax.jit(jq.dynamic(fn))(small, x), jax.jit(fn)(jq.dequantize_weights(small), x))


def test_spare_bits_on_an_explicit_mesh():
    w, x = placed(normal(64, 64), P(None, "x"), mesh_of(AxisType.Explicit, x=4)), normal(9, 64)
    recipe = jq.Recipe(weights=4, block_size=32, max_bits=9)
    assert jq.quantize_weights(lambda w, x: x @ w, w, x, recipe=recipe, batches=[x]).qtype.bits == 8


def test_ragged_experts_are_split_among_devices():
    w, x = placed(normal(8, 64, 20), P("x"), mesh_of(AxisType.Auto, x=4)), normal(30, 64)
    fn = lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([3, 0, 9, 1, 2, 5, 4, 4]))  # noqa: E731
    small = jq.quantize_weights(fn, w, x)
    assert_stays_sharded(fn, small, x, products=1)
    assert_near(jax.jit(jq.dynamic(fn))(small, x), fn(np.asarray(w), x))


def test_experts_are_split_among_devices():
    mesh, x = mesh_of(AxisType.Auto, x=4), normal(8, 3, 64)
    w, x = placed([normal(8, 64, 20), x], [P("x"), P("x")], mesh)
    small = jq.quantize_weights(fn := lambda w, x: x @ w, w, x)
    assert_stays_sharded(fn, small, x, products=1)
    assert_near(jax.jit(jq.dynamic(fn))(small, x), fn(w, x))


@pytest.mark.parametrize("kind", KINDS)
def test_batches_a_report_training_and_a_file(kind, tmp_path):
    mesh, x = mesh_of(kind, x=4), normal(300, 8) @ normal(8, 64)
    fn, weights, specs = in_shard_map(mesh)
    with jax.set_mesh(mesh):
        weights = placed(weights, specs, mesh)
        plain, small = (
            jq.quantize_weights(fn, weights, x, recipe=FOUR_BITS, batches=batches)
            for batches in (None, [x])
        )
        assert_stays_sharded(fn, small, x, products=2)
        before, after = (jq.report(fn, own, weights, x[::-1]) for own in (plain, small))
        assert all(new.snr > old.snr + 2 for old, new in zip(before, after, strict=True))
        run = jax.jit(jq.dynamic(fn))
        jq.save(small, tmp_path / "small")
        shardings = jax.tree.map(lambda leaf: leaf.sharding, small)
        assert_same(run(jax.device_put(jq.load(tmp_path / "small"), shardings), x), run(small, x))

        def gradient(fn, weights):
            return jax.jit(jax.value_and_grad(lambda w: jnp.square(fn(w, x)).sum()))(weights)

        found = gradient(jq.dynamic(fn, recipe=FOUR_BITS), weights)
        assert_near(found, gradient(fn, jq.dequantize_weights(plain)))
