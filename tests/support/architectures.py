"""Small models of five shapes, as five libraries spell them. Each gives (fn, weights, x)."""

import os

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from networks import normal

os.environ["KERAS_BACKEND"] = "jax"
import keras

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), np.uint8)
IDS = np.random.default_rng(0).integers(1, 40, (16, 6), np.int32) * (
    np.arange(6) <= 2 + np.arange(16)[:, None] % 4
)
SIGNALS = normal(16, 7, 5)


def of_linen(call, x):
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x):
            return call(self, x)

    return Module().apply, jax.jit(Module().init)(KEY, x), x


def linen_unet(_, x):
    skip = nn.relu(nn.Conv(8, (3, 3), padding="REFLECT")(x / 255))
    low = nn.relu(nn.Conv(8, (3, 3))(nn.max_pool(skip, (2, 2), (2, 2))))
    up = nn.ConvTranspose(4, (3, 3), (2, 2))(low), jax.image.resize(low, skip.shape, "bilinear")
    return nn.log_softmax(nn.Conv(3, (1, 1))(jnp.concatenate([*up, skip], -1)))


def linen_detector(_, x):
    near = nn.silu(nn.Conv(8, (3, 3), 2)(x / 255))
    a, b = jnp.split(near, 2, -1)
    far = nn.silu(nn.Conv(8, (3, 3), 2)(jnp.maximum(a, b)))
    joined = jnp.concatenate([jax.image.resize(far, near.shape, "nearest"), near], -1)
    return nn.sigmoid(nn.Conv(5, (1, 1))(joined)).reshape(len(x), -1, 5)


def linen_block(h, mask=None):
    h += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h), mask=mask)
    return h + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(h))))


def linen_vit(module, x):
    h = nn.Conv(8, (4, 4), 4)(x / 127.5 - 1).reshape(len(x), 4, 8)
    token, places = (
        module.param(n, nn.initializers.normal(0.5), (1, s, 8)) for n, s in (("cls", 1), ("at", 5))
    )
    h = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), h], 1) + places
    return nn.Dense(4)(nn.LayerNorm()(linen_block(h))[:, 0])


def linen_encoder(_, ids):
    h = nn.Embed(40, 8)(ids) + nn.Embed(6, 8)(jnp.arange(6))
    mask = nn.combine_masks(nn.make_attention_mask(ids > 0, ids > 0), nn.make_causal_mask(ids))
    return nn.Dense(4)(linen_block(h, mask)[:, 0])


def linen_rnn(_, x):
    both = nn.Bidirectional(nn.RNN(nn.GRUCell(8)), nn.RNN(nn.OptimizedLSTMCell(8)))
    return nn.Dense(4)(both(x).mean(1))


def of_nnx():
    rngs = nnx.Rngs(0)
    layers = nnx.List(
        [
            nnx.Embed(40, 8, rngs=rngs),
            nnx.LayerNorm(8, rngs=rngs),
            nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
            nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs), rngs=False),
            nnx.ConvTranspose(8, 4, (3,), (2,), rngs=rngs),
        ]
    )
    graph, state = nnx.split(layers)

    def fn(state, ids):
        embed, norm, attend, recur, up = nnx.merge(graph, state, copy=True)
        h = norm(embed(ids))
        h += attend(h, mask=nnx.make_attention_mask(ids >= 0, ids > 0))
        return up(recur(h, initial_carry=jnp.zeros((len(ids), 8))))

    return fn, state, IDS


def of_equinox(call, layers, x):
    return lambda layers, x: jax.vmap(lambda x: call(*layers, x))(x), layers, x


def equinox_unet():
    def call(down, up, last, x):
        skip = jax.nn.relu(down((x / 255).transpose(2, 0, 1)))
        low = eqx.nn.MaxPool2d(2, 2)(skip)
        return last(jnp.concatenate([up(low), jax.image.resize(low, skip.shape, "bilinear"), skip]))

    down = eqx.nn.Conv2d(3, 4, 3, padding=1, padding_mode="REFLECT", key=KEY)
    up = eqx.nn.ConvTranspose2d(4, 4, 3, 2, padding=1, output_padding=1, key=KEY)
    return of_equinox(call, (down, up, eqx.nn.Conv2d(12, 2, 1, key=KEY)), IMAGES)


def equinox_encoder():
    def call(embed, norm, attend, rms, cell, ids):
        h = jax.vmap(norm)(jax.vmap(embed)(ids))
        h = jax.vmap(rms)(h + attend(h, h, h, mask=jnp.broadcast_to(ids > 0, (6, 6))))
        return jax.lax.scan(lambda state, x: (cell(x, state), None), jnp.zeros(8), h)[0]

    layers = (
        eqx.nn.Embedding(40, 8, key=KEY),
        eqx.nn.LayerNorm(8),
        eqx.nn.MultiheadAttention(2, 8, key=KEY),
    )
    return of_equinox(call, (*layers, eqx.nn.RMSNorm(8), eqx.nn.GRUCell(8, 8, key=KEY)), IDS)


def of_haiku(call, x):
    model = hk.without_apply_rng(hk.transform(call))
    return model.apply, jax.jit(model.init)(KEY, x), x


def haiku_encoder(ids):
    h = hk.LayerNorm(-1, True, True)(hk.Embed(40, 8)(ids))
    attend = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
    h = hk.RMSNorm(-1)(h + attend(h, h, h, mask=(ids > 0)[:, None, None]))
    core = hk.DeepRNN([hk.GRU(8), hk.LSTM(8)])
    h, _ = hk.dynamic_unroll(core, h, core.initial_state(len(ids)), time_major=False)
    return hk.Conv1DTranspose(4, 3, 2)(h)


def of_keras(call, x):
    keras.utils.set_random_seed(0)
    given = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(given, call(keras.layers, given))
    weights = [
        [v.value for v in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda weights, x: model.stateless_call(*weights, x)[0], weights, x


def keras_unet(layers, x):
    skip = layers.Conv2D(4, 3, activation="relu")(
        layers.ZeroPadding2D()(layers.Rescaling(1 / 255)(x))
    )
    low = layers.MaxPooling2D()(skip)
    ups = [layers.UpSampling2D(interpolation=method)(low) for method in ("nearest", "bilinear")]
    ups += [layers.Conv2DTranspose(4, 3, 2, "same")(low)]
    return layers.Conv2D(2, 1)(layers.Concatenate()([layers.Maximum()(ups), skip]))


def keras_encoder(layers, ids):
    h = layers.LayerNormalization()(layers.Embedding(40, 8, mask_zero=True)(ids))
    h = layers.RMSNormalization()(layers.Add()([h, layers.MultiHeadAttention(2, 4)(h, h)]))
    return layers.Dense(4)(layers.GlobalAveragePooling1D()(h))


def keras_rnn(layers, x):
    return layers.LSTM(8)(layers.GRU(8, return_sequences=True)(x))


# Each with the kinds that it must have.
MODELS = {
    "linen U-Net": (lambda: of_linen(linen_unet, IMAGES), "pad conv_transpose resize log_softmax"),
    "linen detector": (lambda: of_linen(linen_detector, IMAGES), "split maximum resize"),
    "linen ViT": (lambda: of_linen(linen_vit, IMAGES), "concatenate layer_norm rms_norm softmax"),
    "linen encoder": (lambda: of_linen(linen_encoder, IDS), "embedding layer_norm softmax"),
    "linen RNN": (lambda: of_linen(linen_rnn, SIGNALS), "loop"),
    "NNX": (of_nnx, "embedding layer_norm softmax loop conv_transpose"),
    "Equinox U-Net": (equinox_unet, "pad conv_transpose resize"),
    "Equinox encoder": (equinox_encoder, "embedding layer_norm softmax rms_norm loop"),
    "Haiku": (
        lambda: of_haiku(haiku_encoder, IDS),
        "embedding layer_norm softmax rms_norm loop conv_transpose",
    ),
    "Keras U-Net": (lambda: of_keras(keras_unet, IMAGES), "resize conv_transpose maximum"),
    "Keras encoder": (
        lambda: of_keras(keras_encoder, IDS),
        "embedding layer_norm softmax rms_norm",
    ),
    "Keras RNN": (lambda: of_keras(keras_rnn, SIGNALS), "loop"),
}
