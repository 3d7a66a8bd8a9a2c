"""Each pattern becomes the layers that it should, which agree with simulate and with LiteRT."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from networks import check_conversion, conv, kernel, kinds, normal

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]

W = {
    "conv": kernel(3, 3, 4, 6),
    "depthwise": kernel(3, 3, 1, 8),
    "grouped": kernel(1, 2, 2, 6),
    "dense": kernel(4, 7),
    "square": kernel(4, 4),
    "flat": kernel(120, 3),
    "heads": kernel(4, 2, 3),
    "places": normal(6, 5, 4),
    "six": normal(6),
    "four": normal(4),
    "variance": 0.5 + abs(normal(6, seed=1)),
    "slope": np.float32(0.3),
}


def batch_norm(w, x):
    y = (conv(x, w["conv"]) + w["six"] - w["six"][::-1]) * lax.rsqrt(w["variance"] + 1e-5)
    return nn.relu6(4 * y / w["variance"] + w["six"])


def channels_first(w, x):
    x, weights = x.transpose(0, 3, 1, 2), w["conv"].transpose(3, 2, 0, 1)
    y = nn.relu(lax.conv(x, weights, (2, 1), [(1, 1), (0, 2)]) + w["six"][:, None, None])
    return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1,) * 4, "SAME").mean((2, 3))


def windowed(x, start, combine, padding):
    return lax.reduce_window(x, start, combine, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def squeeze_and_excite(w, x):
    return x * nn.sigmoid(x.mean((1, 2)) @ w["square"])[:, None, None]


def attention(w, x):
    rows = x.reshape(len(x), 30, 4)
    scores = jnp.einsum("bik,bjk->bij", rows @ w["square"], rows)
    return nn.softmax(scores / 2) @ rows


@jax.custom_jvp
def softsign(x):
    return x / (1 + abs(x))


softsign.defjvps(lambda t, y, x: t)
ONE = ((0, 0), (1, 1), (1, 1), (0, 0))

PATTERNS = {
    "batch norm": (batch_norm, "conv"),
    "channels first": (channels_first, "conv max_pool mean"),
    "depthwise, grouped and dilated": (
        lambda w, x: jnp.concatenate(
            [
                conv(x, w["depthwise"], feature_group_count=4),
                conv(x, w["grouped"], feature_group_count=2, rhs_dilation=(1, 2)),
            ],
            -1,
        ),
        "conv conv concatenate",
    ),
    "one dimension": (
        lambda w, x: lax.conv_general_dilated(
            x[:, -1], w["conv"][0], (2,), "VALID", dimension_numbers=("NWC", "WIO", "NWC")
        ),
        "slice conv",
    ),
    "frames": (
        lambda w, x: conv(x.reshape(-1, 3, 5, 4), w["conv"]).reshape(len(x), 2, -1).max(1),
        "conv max",
    ),
    "weights on the left": (
        lambda w, x: jax.vmap(lambda row: 1 - (w["flat"].T @ row.ravel()))(x),
        "dense",
    ),
    "heads": (
        lambda w, x: jnp.einsum("bhwc,cij->bhwij", x, w["heads"]) + w["six"].reshape(2, 3),
        "dense",
    ),
    "residual, through calls": (
        jax.jit(lambda w, x: nn.relu(x + jax.checkpoint(lambda x: softsign(x @ w["square"]))(x))),
        "dense table add",
    ),
    "a result used twice": (
        lambda w, x: (lambda y: y - jnp.where(y > 0, y, 0)[..., :1])(x @ w["dense"]),
        "dense clip slice subtract",
    ),
    "squeeze and excite": (squeeze_and_excite, "mean dense sigmoid multiply"),
    "attention": (attention, "dense transpose matmul softmax matmul"),
    "normalized input": (lambda w, x: nn.relu((x / 2 - w["four"]) * w["four"]), "conv"),
    "constant": (lambda w, x: (x + w["places"]).sum(2), "add sum"),
    "padded max": (lambda w, x: windowed(x, -np.inf, lax.max, ONE), "max_pool"),
    "average with padding": (lambda w, x: windowed(x, 0.0, lax.add, ONE) / 9, "pad avg_pool"),
    "average without": (
        lambda w, x: (
            windowed(x, 0.0, lax.add, "SAME")
            / windowed(jnp.ones((1, 6, 5, 1)), 0.0, lax.add, "SAME")
        ),
        "avg_pool",
    ),
    "softmax by hand": (
        lambda w, x: jnp.exp(x) / jnp.exp(x).sum(1, keepdims=True),
        "transpose softmax transpose",
    ),
    "named activations": (
        lambda w, x: nn.gelu(jnp.tanh(nn.hard_swish(nn.leaky_relu(x, 0.2)[:, 1:])[:, ::2])[:, 1:]),
        "leaky_relu slice hard_swish slice tanh slice gelu",
    ),
    "learned slope": (lambda w, x: nn.silu(jnp.where(x < 0, w["slope"] * x, x)), "table"),
    "split and pad": (
        lambda w, x: jnp.pad(jnp.multiply(*jnp.split(x, 2, -1)), ONE),
        "split split multiply pad",
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name, tmp_path):
    fn, expected = PATTERNS[name]
    model = check_conversion(fn, W, normal(16, 6, 5, 4), tmp_path, strict=True)
    assert kinds(model) == expected.split()


FALLBACKS = {
    "sort_0": lambda w, x: nn.relu(jnp.sort(x @ w["square"], 1)) @ w["dense"],
    "normalization_0": lambda w, x: (
        (lambda h: h / jnp.sqrt(1 + h.var(3, keepdims=True)))(x @ w["square"]) @ w["dense"]
    ),
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_anything_else_runs_in_float(name):
    model = check_conversion(FALLBACKS[name], W, normal(16, 6, 5, 4))
    assert [kind for kind in kinds(model) if kind != "transpose"] == ["dense", "float", "dense"]
    assert [layer.name for layer in model.layers if layer.kind == "float"] == [name]
