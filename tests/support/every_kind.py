"""Five small functions that together have every kind of layer, and their weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from networks import conv, kernel, normal

W = {
    "stem": kernel(3, 3, 8, 16),
    "depthwise": kernel(3, 3, 1, 16),
    "pointwise": kernel(1, 1, 16, 8),
    "grouped": kernel(3, 3, 4, 8),
    "up": kernel(3, 3, 8, 8),
    "q": kernel(8, 8),
    "k": kernel(8, 8, seed=1),
    "table": normal(50, 8) * np.float32(np.geomspace(0.01, 1, 50))[:, None],
    "gain": 1 + normal(8, spread=0.2),
    "b": normal(8, spread=0.3),
}
IMAGES, TOKENS = normal(4, 6, 6, 8), normal(4, 5, 8)
IDS = np.random.default_rng(0).integers(0, 50, (4, 5), np.int32)


def pooled(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def mobile(w, x):
    y = nn.relu6(conv(nn.hard_swish(conv(x, w["stem"])), w["depthwise"], feature_group_count=16))
    y = conv(y * nn.sigmoid(y.mean((1, 2), keepdims=True)), w["pointwise"]) + w["b"]
    y = conv(nn.leaky_relu(x + y), w["grouped"], (2, 2), [(1, 1)] * 2, feature_group_count=2)
    return nn.softmax(nn.silu(y).sum((1, 2)) / 4 @ w["q"])


def u_net(w, x):
    small = jnp.maximum(pooled(x, -np.inf, lax.max), pooled(x, 0.0, lax.add) / 4 + w["b"])
    up = nn.relu(lax.conv_transpose(small, w["up"], (2, 2), "SAME"))
    resized = jax.image.resize(jnp.tanh(small), x.shape, "bilinear")
    joined = jnp.concatenate([up, jnp.clip(resized - x, -1, 1)], -1)
    return jnp.pad(joined, ((0, 0), (1, 0), (0, 1), (0, 0)), constant_values=0.5)


def transformer(w, ids):
    h = nn.standardize(jnp.asarray(w["table"])[ids]) * w["gain"] + w["b"]
    heads = (y.reshape(-1, 5, 2, 4) for y in (h @ w["q"], h @ w["k"], h))
    h += nn.dot_product_attention(*heads, mask=(ids > 5)[:, None, None]).reshape(h.shape)
    h = nn.gelu(h @ w["k"], approximate=False) + nn.gelu(h)
    return nn.log_softmax(h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) / 2)


def recurrent(w, x):
    def step(h, x):
        return (h := jnp.tanh(h @ w["q"] + nn.elu(x @ w["k"]))), h

    return lax.scan(step, jnp.zeros((len(x), 8)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def grouped(w, x):
    y = nn.standardize(x.reshape(-1, 6, 6, 2, 4), (1, 2, 4)).reshape(x.shape)
    return conv(y * w["gain"] + w["b"], w["up"])


CASES = {
    "mobile": (mobile, IMAGES),
    "u-net": (u_net, IMAGES),
    "transformer": (transformer, IDS),
    "recurrent": (recurrent, TOKENS),
    "grouped": (grouped, IMAGES),
}
