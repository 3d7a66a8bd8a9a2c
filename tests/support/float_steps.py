"""Steps that have no integer layer, and that a file can hold as float operators."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from networks import kernel, normal

import jaxquant as jq

W, X = {"first": kernel(8, 8), "stack": kernel(5, 8, 8), "b": normal(8)}, normal(4, 5, 8)
IN_FLOAT = jq.Recipe(overrides={"*": "float"}, outputs="float")


def counted(w, h):
    def step(state, row):
        return (state := jnp.tanh(state @ w["first"] + row / (1 + state**2))), state

    return lax.scan(step, h[:, 0], h.swapaxes(0, 1))[1].swapaxes(0, 1)


STEPS = {
    "a quotient": lambda w, h: h / (1 + jnp.exp(h[:, :1])) + jnp.sin(h) * jnp.cos(h[..., :1]),
    "a selection": lambda w, h: jnp.where(h > h[:, :1], h**3, jnp.sign(h) * jnp.ceil(h) ** 2),
    "running sums": lambda w, h: jnp.cumsum(h, 1) / jnp.sqrt(jnp.square(h).sum(1, keepdims=True)),
    "activations": lambda w, h: nn.softplus(h) + nn.selu(2 * h) * nn.mish(h + 1),
    "special functions": lambda w, h: lax.erf(h) + jnp.log1p(h * h) * jnp.sinh(h) + jnp.arcsinh(h),
    "a log-sum-exp": lambda w, h: h - nn.logsumexp(h * h, 1, keepdims=True),
    "weights by place": lambda w, h: jnp.einsum("btk,tkn->btn", h, w["stack"]),
    "an update": lambda w, h: h.at[:, 1].set(h[:, 0] * 2).at[:, 3].add(w["b"]),
    "updates of several rows": lambda w, h: (
        h.at[:, np.array([0, 3])].mul(h[:, 1:3]).at[:, 2:4].max(0)
    ),
    "a branch": lambda w, h: jax.vmap(lambda x: lax.cond(x[0, 0] > 0, jnp.exp, jnp.negative, x))(h),
    "a scan": counted,
    "padding": lambda w, h: (
        jnp.pad(h / (1 + h[:, :1] ** 2), ((0, 0), (1, 0), (0, 0)), constant_values=2) ** 3
    ),
    "spreads": lambda w, h: h / h.std(1, keepdims=True) * lax.rsqrt(h.var(2, keepdims=True) + 1),
    "remainders": lambda w, h: jnp.mod(h, 1 + abs(h[:, :1])) + h // (1 + abs(h[..., :1])),
    "running extremes": lambda w, h: lax.cummax(h, 1) + lax.cummin(h, 2, True) + jnp.cumprod(h, 1),
    "a minimum over windows": lambda w, h: lax.reduce_window(
        h, np.inf, lax.min, (1, 2, 1), (1,) * 3, "SAME"
    ),
    "a sum over windows": lambda w, h: lax.reduce_window(
        h, 0.0, lax.add, (1, 3, 1), (1,) * 3, "SAME"
    ),
    "two results": lambda w, h: {
        "a": (y := h / (h * h + 1)),
        "b": y.argmax(-1) + 1,
        "c": y @ w["first"],
    },
}
