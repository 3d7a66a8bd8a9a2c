"""`dynamic` with a recipe computes what the packed weights will, and trains the float ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from packed_functions import FOUR_BITS, as_floats, assert_near, is_packed, normal
from samples import assert_same

import jaxquant as jq
from jaxquant._weights import packing

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]

IDS = np.int32([3, 0, 99, 17, 3])
WEIGHTS = {
    "table": normal(100, 64),
    "biases": np.where(normal(100, 100) > 0.3, np.float32(-1e9), normal(100, 100, seed=1)),
    "layers": {"fused": normal(3, 64, 90), "down": normal(3, 50, 64), "gain": 1 + normal(3, 64)},
    "experts": normal(2, 64, 64),
}
RECIPES = [
    jq.Recipe(),
    FOUR_BITS,
    jq.Recipe(
        weights="uint4",
        block_size=32,
        overrides={"layers/1": {"weights": 8}, "layers/down/2": "float"},
    ),
]


def network(w, ids):
    @jax.checkpoint
    def layer(x, own):
        up, gate = (x @ part for part in jnp.split(own["fused"], [50], 1))
        return x + (up * jax.nn.sigmoid(gate.mean(-1, keepdims=True))) @ (
            own["down"] * own["gain"]
        ), None

    x, _ = jax.lax.scan(layer, w["table"][ids], w["layers"])
    x = jax.lax.ragged_dot(x, w["experts"], jnp.array([2, 3]))
    return jax.nn.softmax(x @ w["table"].T / 8 + w["biases"][ids])


def loss_of(fn):
    return lambda weights: jnp.square(fn(weights, IDS)).sum()


@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize("recipe", RECIPES, ids=["8 bits", "4 bits", "mixed"])
def test_the_forward_pass_is_the_deployed_one_and_gradients_go_through(recipe):
    packing._rounded.clear_cache()  # Other tests compile it without optimizations.
    small, trained = (
        jq.quantize_weights(network, WEIGHTS, IDS, recipe=recipe),
        jq.dynamic(network, recipe=recipe),
    )
    assert not is_packed(small["biases"])
    assert_same(jax.jit(trained)(WEIGHTS, IDS), jax.jit(jq.dynamic(network))(small, IDS))
    found = jax.jit(jax.grad(loss_of(trained)))(WEIGHTS)
    # The rows' rounding moves the activations of seven products in a row, and so the gradients.
    assert_near(found, jax.jit(jax.grad(loss_of(network)))(as_floats(small)), 0.05)


def test_one_products_gradients_are_exact_without_jit_and_under_vmap():
    w, x = normal(2, 64, 20), np.float32(np.round(127 * np.sin(normal(5, 64) * 9)))
    trained = jq.dynamic(lambda w, x: x @ w, recipe=FOUR_BITS)
    small = [jq.quantize_weights(lambda w, x: x @ w, own, x, recipe=FOUR_BITS) for own in w]
    expected = np.stack([jq.ops.matmul(x, own, to=np.float32) for own in small])
    assert_same(trained(w[0], x), expected[0])
    assert_same(jax.vmap(trained, (0, None))(w, x), expected)
    assert_same(jax.grad(lambda w: trained(w, x).sum())(w[0]), x.T @ np.ones((5, 20), "f"))


def test_products_that_each_cast_the_same_rows():
    def fn(w, x):
        return sum(x.astype(jnp.bfloat16) @ own.astype(jnp.bfloat16) for own in w).astype("f").sum()

    w, x = [normal(64, 20), normal(64, 20, seed=1)], normal(3, 64)
    assert_near(jax.grad(jq.dynamic(fn, recipe=FOUR_BITS))(w, x), jax.grad(fn)(w, x))


def test_a_weight_that_is_not_finite_shows_under_jit():
    w = normal(64, 20)
    w[3, 4] = np.nan
    for recipe in jq.Recipe(), jq.Recipe(block_size=32), FOUR_BITS:
        assert np.isnan(jax.jit(jq.dynamic(lambda w, x: x @ w, recipe=recipe))(w, normal(64))[4])


@pytest.mark.thorough
def test_training_beats_rounding_afterwards():
    def fn(w, x):
        return jnp.tanh(x @ w[0]) @ w[1]

    recipe, teacher = jq.Recipe(weights=2, block_size=32), [normal(64, 96), normal(96, 32)]
    seen, unseen = np.split(normal(3000, 8) @ normal(8, 64) * 5, [2500])
    optimizer, wanted = optax.adam(optax.linear_schedule(3e-3, 0, 150)), fn(teacher, seen)

    def step(state, _):
        loss = lambda w: jnp.square(jq.dynamic(fn, recipe=recipe)(w, seen) - wanted).mean()  # noqa: E731
        updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    (trained, _), _ = jax.lax.scan(step, (teacher, optimizer.init(teacher)), length=150)
    before, after = (
        np.square(
            jq.dynamic(fn)(jq.quantize_weights(fn, w, seen, recipe=recipe), unseen)
            - fn(teacher, unseen)
        ).mean()
        for w in (teacher, trained)
    )
    assert after < before / 3


@pytest.mark.thorough
def test_adapters_of_nnx_train_over_packed_weights_and_merge():
    rngs, x = nnx.Rngs(0), normal(16, 256)
    model = nnx.LoRALinear(
        256, 256, lora_rank=4, b_initializer=nnx.initializers.normal(), rngs=rngs
    )
    small = jq.quantize_weights(fn := lambda model, x: model(x), model, x, recipe=FOUR_BITS)
    adapters = nnx.DiffState(0, nnx.LoRAParam)
    found, expected = (
        nnx.grad(lambda own: jnp.square(jq.dynamic(fn)(own, x)).sum(), argnums=adapters)(own)
        for own in (small, jq.dequantize_weights(small))
    )
    assert_near(found, expected)
    trained = nnx.jit(jq.dynamic(fn, recipe=FOUR_BITS))(model, x)
    assert_same(trained, nnx.jit(jq.dynamic(fn))(small, x))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_dequantize_weights_gives_the_tree_back(dtype):
    weights = {"w": normal(3, 20, 64).astype(dtype), "others": ["text", np.arange(3)]}
    small = jq.quantize_weights(lambda w, x: w["w"][1] @ x, weights, np.ones(64, dtype))
    found = jq.dequantize_weights(small)
    assert found["others"][0] == "text" and found["others"][1] is weights["others"][1]
    assert_same(found["w"], np.asarray(small["w"].unpack().dequantize()).astype(dtype))


def test_what_cannot_be_trained_is_refused():
    def packs(w):
        return jq.dynamic(jnp.dot)(jq.quantize_weights(jnp.dot, w, normal(64)), normal(64)).sum()

    for transformed in jax.grad(packs), jax.grad(jax.jit(packs)), jax.jacfwd(packs):
        with pytest.raises(TypeError, match=r"no gradient.*dynamic\(fn, recipe=recipe\)"):
            transformed(normal(20, 64))
    assert not jax.grad(lambda w: packs(jax.lax.stop_gradient(w)))(normal(20, 64)).any()
    with pytest.raises(ValueError, match="max_bits must be None"):
        jq.dynamic(network, recipe=jq.Recipe(max_bits=5))
    with pytest.raises(TypeError, match="recipe must be a Recipe"):
        jq.dynamic(network, recipe=4)


def test_a_recipe_refuses_what_would_silently_not_train():
    def loss(w, ids):
        return (w["table"][ids] @ w["table"].T).sum()

    def step(w, ids):
        return jax.tree.map(lambda x, slope: x - 0.1 * slope, w, jax.grad(loss)(w, ids))

    w, ids = {"table": jnp.ones((32, 32))}, jnp.arange(3)
    with pytest.raises(ValueError, match="must not return updated weights, got 'table'"):
        jq.dynamic(step, recipe=jq.Recipe())(w, ids)
    with pytest.raises(TypeError, match="first positional argument, got one with no floats"):
        jq.dynamic(lambda ids, w: loss(w, ids), recipe=jq.Recipe())(ids, w)
