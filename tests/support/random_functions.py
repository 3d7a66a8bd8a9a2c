"""Seeded random functions, from the steps that people use and from near misses of each pattern."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from networks import conv

BATCH, TOKENS, WIDTH = 256, 6, 8
CAUSAL = np.tril(np.ones((TOKENS, TOKENS), np.float32))


def attention(masked):
    def step(w, h):
        scores = jnp.einsum("bik,bjk->bij", h @ w["w"], h) / 4
        return nn.softmax(masked(scores)) @ h

    return step


def windowed(h, start, combine):
    return lax.reduce_window(h, start, combine, (1, 3, 1), (1, 1, 1), "SAME")


def exp_over(total):
    def step(w, h):
        exponentials = jnp.exp(h - h.max(-1, keepdims=True))
        return exponentials / total(exponentials)

    return step


def batch_norm(w, h, mean, variance):
    return (h - mean) * lax.rsqrt(variance + 1e-5) * w["gain"] + w["b"]


# Each takes and gives (batch, TOKENS, WIDTH).
LAYERS = {
    "dense": lambda w, h: h @ w["w"] + w["b"],
    "dense, relu": lambda w, h: nn.relu(h @ w["w"] + w["b"]),
    "dense, pruned": lambda w, h: h @ (w["w"] * (np.arange(WIDTH) % 3 > 0)) + w["b"],
    "dense, batch norm": lambda w, h: batch_norm(w, h @ w["w"], w["b"], w["gain"] ** 2),
    "conv": lambda w, h: conv(h[:, None], w["window"])[:, 0] + w["b"],
    "residual": lambda w, h: h + nn.gelu(h @ w["w"]),
    "pre-norm residual": lambda w, h: h + nn.standardize(h) @ w["w"],
    "gate": lambda w, h: h * nn.sigmoid(h.mean(1, keepdims=True) @ w["w"]),
    "attention": attention(lambda s: s),
    "attention, where": attention(lambda s: jnp.where(CAUSAL > 0, s, -1e9)),
    "attention, added": attention(lambda s: s + (1 - CAUSAL) * -1e9),
    "attention, -1e4": attention(lambda s: s - (1 - CAUSAL) * 1e4),
    "attention, -inf": attention(lambda s: s + np.float32(np.where(CAUSAL > 0, 0, -np.inf))),
}
OTHERS = {
    "relu": lambda w, h: nn.relu(h),
    "relu6": lambda w, h: nn.relu6(3 * h),
    "leaky": lambda w, h: nn.leaky_relu(h, 0.1),
    "tanh": lambda w, h: jnp.tanh(h),
    "sigmoid": lambda w, h: nn.sigmoid(h),
    "silu": lambda w, h: nn.silu(h),
    "hard swish": lambda w, h: nn.hard_swish(h),
    "elu": lambda w, h: nn.elu(h),
    "relu with a notch": lambda w, h: notched(h * 40) / 40,
    "tiny, shifted relu": lambda w, h: jnp.maximum(h * 1e-7, 5e-8) * 1e7,
    "clip": lambda w, h: jnp.clip(h, -1, 1.25),
    "gain": lambda w, h: h * w["gain"] - w["b"],
    "reversed difference": lambda w, h: w["b"] - h,
    "places": lambda w, h: h + w["places"],
    "square": lambda w, h: h * h,
    "softmax": lambda w, h: nn.softmax(h),
    "softmax of tokens": lambda w, h: nn.softmax(2 * h, 1),
    "softmax by hand": exp_over(lambda e: e.sum(-1, keepdims=True)),
    "softmax by logarithm": lambda w, h: jnp.exp(nn.log_softmax(h / 2)),
    "softmin": lambda w, h: nn.softmax(-h),
    "softmax, clipped": lambda w, h: nn.softmax(jnp.clip(8 * h, -10, 10)),
    "softmax, prior": lambda w, h: nn.softmax(h + np.log(np.float32([9] + [1] * (WIDTH - 1)))),
    "softmax, bounded": lambda w, h: nn.softmax(jnp.tanh(h)),
    "softmax, normalized": lambda w, h: nn.softmax(
        h / jnp.sqrt((h * h).sum(-1, keepdims=True) + 1e-3)
    ),
    "softmax, plus one": exp_over(lambda e: 1 + e.sum(-1, keepdims=True)),
    "softmax, over the mean": exp_over(lambda e: e.mean(-1, keepdims=True)),
    "softmax, other axis": exp_over(lambda e: e.sum(1, keepdims=True)),
    "softmax, masked": lambda w, h: nn.softmax(h - 1e9 * np.float32(np.arange(WIDTH) > 5)),
    "log-softmax": lambda w, h: nn.log_softmax(h),
    "layer norm": lambda w, h: nn.standardize(h) * w["gain"],
    "centred": lambda w, h: h - h.mean(-1, keepdims=True),
    "max pool": lambda w, h: windowed(h, -np.inf, lax.max),
    "average pool": lambda w, h: windowed(h, 0.0, lax.add) / 3,
    "not quite an average": lambda w, h: windowed(h, 0.0, lax.add) / 2,
    "masked maximum": lambda w, h: h - (h[:, None] - 1e9 * (1 - CAUSAL)[..., None]).max(2),
    "shifted": lambda w, h: jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    "padded with one": lambda w, h: jnp.pad(h[:, 1:], ((0, 0), (0, 1), (0, 0)), constant_values=1),
    "halves swapped": lambda w, h: jnp.concatenate(jnp.split(h, 2, -1)[::-1], -1),
    "shuffled": lambda w, h: h.reshape(-1, TOKENS, 2, 4).swapaxes(2, 3).reshape(h.shape),
    "rows merged": lambda w, h: (h.reshape(-1, WIDTH) @ w["w"]).reshape(h.shape),
    "time first": lambda w, h: jnp.cumsum(h.swapaxes(0, 1), 0).swapaxes(0, 1),
    "sorted": lambda w, h: jnp.sort(h, 1),
    "mapped": lambda w, h: jax.vmap(lambda row: row[::-1] @ w["w"])(h),
    "recurrent": lambda w, h: lax.scan(
        lambda state, row: (jnp.tanh(state @ w["w"] + row),) * 2, 0 * h[:, 0], h.swapaxes(0, 1)
    )[1].swapaxes(0, 1),
}
MIXING = {
    "training batch norm": lambda w, h: batch_norm(w, h, h.mean((0, 1)), h.var((0, 1))),
    "a little of the mean": lambda w, h: h + 1e-3 * h.mean(0),
    "the neighbour": lambda w, h: h + jnp.roll(h, 1, 0),
    "running total": lambda w, h: jnp.cumsum(h, 0),
    "softmax of examples": lambda w, h: nn.softmax(h, 0),
    "greatest of all": lambda w, h: h / abs(h).max(),
}
HEADS = {
    "as it is": lambda w, h: h,
    "pooled": lambda w, h: h.mean(1) @ w["w"] + w["b"],
    "first token": lambda w, h: nn.softmax(h[:, 0] @ w["w"]),
    "boxes and scores": lambda w, h: jnp.concatenate([320 + 50 * h[:, 0], nn.sigmoid(h[:, 1])], -1),
    "two results": lambda w, h: {"greatest": h.max(1), "all": h @ w["w"]},
}
STEMS = {
    "features": lambda w, x: x,
    "pixels": lambda w, x: x / 127.5 - 1,
    "tokens": lambda w, x: jnp.asarray(w["table"])[x],
    "tokens as floats": lambda w, x: jnp.asarray(w["table"])[x.astype(np.int32)],
}


def notched(x):
    return jnp.where(abs(x - 27) < 3, 0, nn.relu(x))


def random_function(seed):
    """The function, its weights, an input, and the names of its steps."""
    rng = np.random.default_rng(seed)

    def pick(table):
        return list(table)[rng.integers(len(table))]

    def normal(*shape, spread=1.0):
        return np.float32(rng.normal(0, spread, shape))

    stem = pick(STEMS) if rng.random() < 0.4 else "features"
    middle = [pick(LAYERS if rng.random() < 0.45 else OTHERS) for _ in range(rng.integers(1, 5))]
    if rng.random() < 0.1:
        middle.insert(rng.integers(len(middle) + 1), pick(MIXING))
    names, steps = [stem, *middle, pick(HEADS)], STEMS | LAYERS | OTHERS | MIXING | HEADS
    weights = [
        {
            "w": normal(WIDTH, WIDTH, spread=WIDTH**-0.5),
            "window": normal(1, 3, WIDTH, WIDTH, spread=0.2),
            "b": normal(WIDTH, spread=0.3),
            "gain": 1 + normal(WIDTH, spread=0.2),
            "places": normal(TOKENS, WIDTH),
            "table": normal(1000, WIDTH),
        }
        for _ in names
    ]
    x = {
        "features": normal(BATCH, TOKENS, WIDTH),
        "pixels": np.float32(rng.integers(0, 256, (BATCH, TOKENS, WIDTH))),
        "tokens": np.int32(rng.integers(0, 1000, (BATCH, TOKENS))),
        "tokens as floats": np.float32(rng.integers(0, 1000, (BATCH, TOKENS))),
    }[stem]

    def fn(weights, x):
        for name, w in zip(names, weights, strict=True):
            x = steps[name](w, x)
        return x

    return fn, weights, x, names
