"""However a function multiplies by a weight or picks from it, the kernel or a look-up serves."""

import block_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packed_functions import FOUR_BITS, as_floats, check, equations, is_packed, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]


def einsum(formula):
    return lambda w, x: jnp.einsum(formula, x, w)


PRODUCTS = {
    "plain": (lambda w, x: x @ w, (70, 20), (3, 70)),
    "transposed": (lambda w, x: x @ w.T, (20, 64), (2, 3, 64)),
    "on the left": (lambda w, x: w @ x, (20, 64), (64, 3)),
    "by a vector": (lambda w, x: w @ x, (20, 64), (64,)),
    "into heads": (einsum("td,dhk->htk"), (64, 3, 8), (5, 64)),
    "out of heads": (einsum("thk,hkd->td"), (4, 24, 20), (5, 4, 24)),
    "depth apart": (einsum("tkh,hdk->dt"), (4, 20, 24), (5, 24, 4)),
    "columns apart": (einsum("td,edf->tfe"), (3, 64, 10), (5, 64)),
    "experts": (einsum("etd,edf->etf"), (3, 64, 10), (3, 5, 64)),
    "a batch axis inside": (einsum("thd,dhk->thk"), (40, 3, 10), (5, 3, 40)),
    "flat": (lambda w, x: x @ w.reshape(20, 64).T, (1280,), (3, 64)),
    "split columns": (
        lambda w, x: einsum("td,dhk->tkh")(w.reshape(64, 4, 6), x),
        (64, 24),
        (3, 64),
    ),
    "joined depth": (lambda w, x: x @ w.transpose(1, 0, 2).reshape(96, 9), (4, 24, 9), (3, 96)),
    "axes of one": (lambda w, x: x @ w[0, :, 0][None], (1, 64, 1, 9), (2, 3, 64)),
    "cast": (lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), (64, 20), (3, 64)),
    "broadcast with its axes swapped": (
        lambda w, x: x @ jax.lax.broadcast_in_dim(w, (1, 64, 64), (2, 1))[0],
        (64, 64),
        (3, 64),
    ),
    "held constant": (lambda w, x: x @ jax.lax.stop_gradient(w), (64, 20), (3, 64)),
    "one of a stack": (lambda w, x: x @ w[2, 1], (3, 2, 64, 20), (3, 64)),
    "the rest of a stack": (lambda w, x: x @ w[1:], (3, 64, 20), (2, 3, 64)),
    "half of the columns": (lambda w, x: x @ w[:, 20:], (64, 40), (3, 64)),
    "a chosen expert": (lambda w, x: x @ w[x.argmax() % 3], (3, 64, 20), (3, 64)),
    "an expert for each row": (
        lambda w, x: jnp.einsum("td,tkdf->tkf", x, w[jnp.argsort(x[:, :4])[:, :2]]),
        (4, 64, 20),
        (5, 64),
    ),
    "under vmap": (lambda w, x: jax.vmap(lambda row: w @ row)(x), (20, 64), (3, 64)),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("recipe", [None, FOUR_BITS], ids=["8 bits", "4 bits"])
def test_a_product_takes_the_kernel(name, recipe):
    fn, w, x = PRODUCTS[name]
    assert is_packed(check(fn, normal(*w), normal(*x), calls=[1], recipe=recipe))


@pytest.mark.thorough
@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize(
    "recipe",
    [
        FOUR_BITS,
        jq.Recipe(),
        jq.Recipe(weights="uint4", block_size=64),
        jq.Recipe(weights=4),
        jq.Recipe(block_size=32),
        jq.Recipe(weights=2, block_size=96),
    ],
)
@pytest.mark.parametrize("rows", [1, 7])
def test_its_bits_are_those_of_the_definition(backend, recipe, rows):
    fn, x = lambda w, x: x @ w, normal(rows, 150)
    small = jq.quantize_weights(fn, normal(150, 40), x, recipe=recipe)
    oracle.assert_product(jq.dynamic(fn)(small, x), x, small.unpack(), recipe.block_size)


def test_products_of_the_same_rows_share_a_call(backend):
    def fn(w, x):
        q, k, v = (jnp.tanh(x.astype(jnp.bfloat16) @ w[n].astype(jnp.bfloat16)) for n in "qkv")
        return q, k, v, (q @ w["q"].astype(jnp.bfloat16))

    weights = {"q": normal(64, 64), "k": normal(64, 20), "v": normal(64, 20, seed=1)}
    check(fn, weights, normal(3, 64), calls=[3, 1])
    mixed = jq.Recipe(weights=4, block_size=32, overrides={"k": {"weights": 8}})
    check(fn, weights, normal(3, 64), calls=[2, 1, 1], recipe=mixed)


def test_parts_of_one_weight_share_calls_too():
    def fn(w, x):
        return [x @ part for part in jnp.split(w, 6, 1)]

    check(fn, normal(64, 60), normal(3, 64), calls=[4, 2])


IDS = np.int32([[3, 0, 299], [-1, 17, 3]])
LOOK_UPS = {
    "indexed": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "out of range": lambda table, ids: (table[ids + 200], jnp.take(table, ids + 200, axis=0)),
    "unsigned": lambda table, ids: table[ids.astype(np.uint8)],
    "transposed": lambda table, ids: table.T[:, ids],
    "one": lambda table, ids: table[ids[1, 1]],
    "one under vmap": lambda table, ids: jax.vmap(lambda i: table[i])(ids[1]),
    "cast": lambda table, ids: table.astype(jnp.bfloat16)[ids],
}


@pytest.mark.parametrize("name", LOOK_UPS)
@pytest.mark.parametrize("recipe", [None, FOUR_BITS, jq.Recipe(weights="uint4", block_size=32)])
@pytest.mark.thorough
def test_a_look_up_decodes_only_its_rows(name, recipe):
    fn = LOOK_UPS[name]
    small = jq.quantize_weights(fn, normal(300, 70), IDS, recipe=recipe)
    assert is_packed(small)
    found, expected = jax.jit(jq.dynamic(fn))(small, IDS), fn(as_floats(small), IDS)
    jax.tree.map(
        lambda *both: np.testing.assert_array_equal(*map(np.float32, both)), found, expected
    )
    made = [
        v.aval for e in equations(jax.make_jaxpr(jq.dynamic(fn))(small, IDS)) for v in e.outvars
    ]
    assert max(aval.size for aval in made if aval.dtype == np.float32) < 300 * 70 / 10


def test_a_tied_table_is_stored_once():
    table = normal(300, 64)
    small = check(lambda w, ids: w[ids] @ w.T, table, IDS, calls=[1])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(small)) == 304 * 64 * 8.5 / 8
    both = check(lambda w, ids: w[0][ids] @ w[1].T, [table, table], IDS, calls=[1])
    assert both[0] is both[1]


OTHER_USES = {
    "itself": lambda w: w,
    "summed": lambda w: (w**2).sum(0),
    "along the other axis": lambda w: w @ jnp.arange(20.0),
    "by itself": lambda w: w.T @ w,
    "an uneven slice": lambda w: w[3:40:2, 1:],
    "rows of the depth": lambda w: w[jnp.array([5, 1])],
    "elements": lambda w: w[jnp.array([5, 1]), jnp.array([2, 19])],
    "across its factors": lambda w: w.reshape(40, 32)[7],
    "broadcast": lambda w: jnp.broadcast_to(w, (2, 64, 20)),
    "as integers": lambda w: (w.astype(jnp.bfloat16).T, w.astype(np.int32)),
    "by integers": lambda w: jax.lax.dot(
        jnp.ones((2, 64), np.int8), w, preferred_element_type="f4"
    ),
    "scanned by row": lambda w: jax.lax.scan(lambda s, row: (s + row, s), jnp.zeros(20), w),
}


@pytest.mark.parametrize("name", OTHER_USES)
@pytest.mark.thorough
def test_any_other_use_decodes_the_weight(name):
    small = jq.quantize_weights(lambda w, x: x @ w, normal(64, 20), normal(64), recipe=FOUR_BITS)
    fn = OTHER_USES[name]
    found, expected = jax.jit(jq.dynamic(fn))(small), fn(as_floats(small))
    jax.tree.map(
        lambda *both: np.testing.assert_allclose(*map(np.float32, both), atol=1e-5), found, expected
    )


def test_weights_that_were_packed_by_hand():
    rng, x = np.random.default_rng(0), normal(3, 64)
    for qtype, block_size in (jq.QASYMM8, None), (jq.QType(4), 32):
        w = oracle.random_weights(rng, 64, 20, qtype, block_size)
        y, rows = jq.dynamic(lambda w, x: (x @ w, w.T[IDS % 20]))(jq.ops.pack(w), x)
        oracle.assert_product(y, x, w, block_size)
        assert_same(rows, oracle.reals(w).T[IDS % 20])
    depthwise = jq.quantize_dynamic(normal(3, 3, 1, 8), axis=-1)
    assert_same(jq.dynamic(lambda w: -w)(jq.ops.pack(depthwise, 8)), -oracle.reals(depthwise))


def test_a_product_whose_sum_would_overflow_runs_in_float():
    w = jq.ops.pack(jq.QArray(np.full((2**17, 2), 127), jq.QParams(1, -128)))
    assert jq.dynamic(jnp.dot)(np.ones(2**17), w).tolist() == pytest.approx([255 * 2**17] * 2, 0.01)
