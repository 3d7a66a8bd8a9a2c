"""What rounding would ruin, or would save nothing, stays in float unless an override names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packed_functions import FOUR_BITS, as_floats, assert_near, is_packed, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
X, IDS = normal(3, 128), np.int32([0, 7, 39])
ANGLES = np.arange(40)[:, None] * 1e4 ** -np.linspace(0, 1, 32)


def adapted(w, x):
    return (x @ w["frozen"] + x @ w["down"] @ w["up"]) * jax.nn.softmax(x @ w["router"])[:, :1]


ADAPTED = {"frozen": normal(128, 256), "router": normal(128, 8)}
ADAPTED |= {"down": normal(128, 4), "up": normal(4, 256)}


def packed_names(small):
    return {name for name, leaf in small.items() if is_packed(leaf)}


def test_adapters_and_routers_stay_floats_and_train():
    small = jq.quantize_weights(adapted, ADAPTED, X, recipe=FOUR_BITS)
    assert packed_names(small) == {"frozen"}
    adapters = {name: small[name] for name in ("down", "up")}
    found = jax.grad(lambda own: jq.dynamic(adapted)(small | own, X).sum())(adapters)
    assert_near(found, jax.grad(lambda own: adapted(as_floats(small) | own, X).sum())(adapters))


def test_an_override_still_packs_them():
    small = jq.quantize_weights(adapted, ADAPTED, X, recipe=jq.Recipe(overrides={"router": {}}))
    assert packed_names(small) == {"frozen", "router"}


def look_up(w, ids):
    return jnp.asarray(w["table"])[ids]


EXACT = {
    "biases with a mask": np.where(np.tri(40), normal(40, 40), -1e9),
    "an infinite mask": np.where(np.tri(40), 0, -np.inf),
    "cosines": np.cos(ANGLES),
    "sines in bfloat16": np.sin(ANGLES).astype(jnp.bfloat16),
    "both, interleaved": np.stack([np.sin(ANGLES), np.cos(ANGLES)], -1),
}


@pytest.mark.parametrize("name", EXACT)
def test_tables_of_masks_and_cosines_stay_exact(name):
    weights = {"table": jnp.asarray(EXACT[name])}
    small = jq.quantize_weights(look_up, weights, IDS, recipe=FOUR_BITS)
    assert_same(jq.dynamic(look_up)(small, IDS), look_up(weights, IDS))


def test_under_jit_such_a_table_is_refused():
    pack = jax.jit(lambda table: jq.quantize_weights(look_up, {"table": table}, IDS))
    assert packed_names(pack(normal(40, 40))) == {"table"}
    with pytest.raises(Exception, match="'table' holds masks or cosines"):
        jax.block_until_ready(pack(EXACT["biases with a mask"]))
    jax.effects_barrier()


@pytest.mark.parametrize(
    "table", [normal(40, 32).clip(-0.1, 0.1) * 10, np.ones((40, 32))], ids=range(2)
)
def test_other_tables_are_packed(table):
    assert packed_names(jq.quantize_weights(look_up, {"table": table}, IDS)) == {"table"}


def test_a_narrowing_cast_is_not_passed_over():
    def fn(w, x):
        return x @ w.astype(jnp.float8_e5m2).astype(np.float32)

    w, x = np.full((64, 16), 1.1, np.float32), np.ones((1, 64), np.float32)
    for small in (jq.quantize_weights(f, w, x) for f in (fn, lambda w, x: x @ w)):
        assert_same(jq.dynamic(fn)(small, x), np.full((1, 16), 64, np.float32))


@pytest.mark.parametrize(
    "stated",
    [
        {"activations": 16},
        {"method": "mse"},
        {"smoothing": 0.5},
        {"outputs": "float"},
        {"min_snr": 9},
    ],
    ids=str,
)
def test_fields_that_would_be_ignored_are_refused(stated):
    with pytest.raises(ValueError, match=f"must leave {next(iter(stated))} at its default"):
        jq.quantize_weights(adapted, ADAPTED, X, recipe=jq.Recipe(**stated))


def test_so_are_they_in_an_override():
    recipe = jq.Recipe(activations=8, overrides={"frozen": {"activations": 4}})
    with pytest.raises(ValueError, match=r"must leave activations at its default, got QType\(4"):
        jq.quantize_weights(adapted, ADAPTED, X, recipe=recipe)


@pytest.mark.parametrize("weights", [4, 8])
def test_a_vocabularys_table_and_head_get_8_bits_in_blocks(weights):
    def fn(w, ids):
        return jnp.tanh(w["table"][ids] @ w["up"]) @ w["down"] @ w["head"]

    shapes = {"table": (96, 64), "up": (64, 96), "down": (96, 64), "head": (64, 96)}
    floats, ids = (
        {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()},
        np.arange(3),
    )

    def types(**overrides):
        small = jq.quantize_weights(
            fn, floats, ids, recipe=jq.Recipe(weights=weights, overrides=overrides)
        )
        return [(small[name].qtype.bits, small[name].block_size) for name in shapes]

    assert types() == [(8, 32), (weights, None), (weights, None), (8, 32)]
    assert types(head={}, table={"weights": 5}) == [(5, None), *[(weights, None)] * 3]


def test_a_head_is_known_without_its_table():
    floats = [normal(64, 64), normal(64, 8192)]
    small = jq.quantize_weights(
        lambda w, x: x @ w[0] @ w[1], floats, normal(64), recipe=jq.Recipe(weights=4)
    )
    assert [w.qtype.bits for w in small] == [4, 8]
