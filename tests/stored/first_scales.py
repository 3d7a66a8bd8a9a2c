"""Functions whose scales the first release, commit ae025b6, named or chose otherwise than today.

first_scales.pickle was written by running this file with that release. It is never written again.
"""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import nn
from networks import decibels, kernel, normal

import jaxquant as jq

FILE = Path(__file__).with_suffix(".pickle")
W = {"table": normal(500, 8), "first": kernel(8, 8), "last": kernel(8, 8, seed=1)}
X, IDS = normal(16, 6, 8), np.random.default_rng(0).integers(0, 499, (16, 6), np.int32)
CAUSAL = np.tril(np.ones((6, 8), np.float32))


def transformer(w, ids):
    h = jnp.asarray(w["table"])[ids]
    for name in "first", "last", "first":
        h += nn.softmax(jnp.where(CAUSAL > 0, nn.standardize(h) @ w[name], -1e9)) @ w["last"]
    return nn.log_softmax(h)


def shifted_ids(w, x):
    return jnp.asarray(w["table"])[(x[:, 1:] + 1).astype(np.int32)] @ w["last"]


def clipped(w, x):
    return nn.silu(nn.softmax(jnp.clip(9 * (x @ w["first"]), -80, 80) / 8) @ w["last"])


def notched(w, x):
    return jnp.where(abs((h := x @ w["first"]) - 18) < 1, 0, nn.relu(h))


CASES = {
    "transformer": (transformer, IDS, {}),
    "with overrides": (transformer, IDS, {"weights": 5, "overrides": {"last": "float"}}),
    "ids as floats": (shifted_ids, np.float32(IDS), {}),
    "clamp before softmax": (lambda w, x: nn.softmax(jnp.clip(x, -10, 10)), 12 * X, {}),
    "clamp inside": (clipped, 5 * X, {}),
    "added mask": (lambda w, x: nn.softmax(x @ w["first"] - 1e9 * (1 - CAUSAL)), X, {}),
    "notch": (notched, 12 * X, {}),
}


def accuracy(name, scales):
    fn, x, _ = CASES[name]
    return float(decibels(jq.convert(fn, scales, W, x)(x).dequantize(), fn(W, x)))


if __name__ == "__main__":
    # It compared only the first batch with the function, and small values hid a clamp.
    found = {
        name: jq.calibrate(fn, W, [x // 40 if x is IDS else x / 40, x], recipe=jq.Recipe(**recipe))
        for name, (fn, x, recipe) in CASES.items()
    }
    FILE.write_bytes(
        pickle.dumps({n: (scales, accuracy(n, scales)) for n, scales in found.items()})
    )
