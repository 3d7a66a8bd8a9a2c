"""Models of Flax and Equinox need no change."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from packed_functions import FOUR_BITS, as_floats, assert_near, check, is_packed, kernel_calls

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.thorough, pytest.mark.usefixtures("lenient")]

IDS = np.int32([[3, 1, 40, 7, 9], [0, 2, 2, 49, 5]])


def count_packed(small):
    return sum(map(is_packed, jax.tree.leaves(small, is_leaf=is_packed)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(64)(nn.gelu(nn.Dense(96)(x))), None


class Linen(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, ids):
        table, stacked = nn.Embed(50, 64), {"params": self.axis}
        blocks = nn.scan(
            nn.remat(Block), variable_axes=stacked, split_rngs={"params": True}, length=2
        )
        return table.attend(blocks()(table(ids), None)[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    model = Linen(axis)
    weights = jax.jit(model.init)(jax.random.key(0), IDS)
    assert count_packed(check(model.apply, weights, IDS, calls=[3, 1, 1, 1, 1])) == 7


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(50, 64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, keep_rngs=False, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )

    def __call__(self, ids):
        step = nnx.scan(lambda x, own: jnp.tanh(own(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.table.attend(step(self.attention(self.table(ids)), self.layers))


def test_nnx():
    model = Nnx(nnx.Rngs(0))
    graph, state = nnx.split(model)
    calls = [3, 1, 1, 1]
    assert count_packed(check(lambda model, ids: model(ids), model, IDS, calls=calls)) == 6
    assert (
        count_packed(check(lambda s, ids: nnx.merge(graph, s)(ids), state, IDS, calls=calls)) == 6
    )


def test_equinox():
    keys = jax.random.split(jax.random.key(0), 3)
    model = (
        eqx.nn.Embedding(50, 64, key=keys[0]),
        eqx.nn.MultiheadAttention(4, 64, key=keys[1]),
        eqx.nn.MLP(64, 10, 96, 1, key=keys[2]),
    )

    def fn(model, ids):
        table, attention, head = model

        def one(ids):
            x = jax.vmap(table)(ids)
            return jax.vmap(head)(attention(x, x, x))

        return jax.vmap(one)(ids)

    small = jq.quantize_weights(fn, model, IDS, recipe=FOUR_BITS)
    assert count_packed(small) == 7
    assert kernel_calls(lambda ids: jq.dynamic(fn)(small, ids), IDS) == [3, 1, 1, 1]
    assert_near(eqx.filter_jit(jq.dynamic(fn))(small, IDS), fn(as_floats(small), IDS))


def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    layers = keras.layers.Embedding(50, 64), keras.layers.Dense(96, "gelu"), keras.layers.Dense(50)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])

    def fn(variables, ids):
        return model.stateless_call(variables, [], ids)[0]

    small = jq.quantize_weights(fn, model.trainable_variables, IDS)
    assert count_packed(small) == 3
    assert kernel_calls(jq.dynamic(fn), small, IDS) == [1, 1]
    assert_near(jax.jit(jq.dynamic(fn))(small, IDS), model(IDS))
    with pytest.raises(TypeError, match="got Sequential with none in it"):
        jq.quantize_weights(lambda model, ids: model(ids), model, IDS)
