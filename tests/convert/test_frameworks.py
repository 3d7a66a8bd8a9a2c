"""Unchanged Flax and Equinox models: simulate, convert and LiteRT agree on all the digits."""

import equinox as eqx
import flax.linen
import jax
import numpy as np
import pytest
from flax import nnx
from networks import check_conversion, kinds, mlp, normal
from sklearn.datasets import load_digits

pytestmark = pytest.mark.usefixtures("lenient")

IMAGES = np.float32(load_digits().images / 16)


def test_a_plain_function(backend, tmp_path):
    sizes = {"hidden": (64, 32), "head": (32, 10)}
    weights = {name: {"w": normal(*size), "b": normal(size[1])} for name, size in sizes.items()}
    model = check_conversion(mlp, weights, IMAGES.reshape(-1, 64), tmp_path)
    assert [layer.name for layer in model.layers] == ["input", "hidden", "head"]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.2, rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x)))
        x = nnx.avg_pool(x + self.depthwise(x), (2, 2), (2, 2))
        return nnx.softmax(self.head(self.dropout(x.reshape(len(x), -1))))


@pytest.mark.thorough
@pytest.mark.optimized
def test_flax_nnx(tmp_path):
    network = Block(nnx.Rngs(0))
    network(IMAGES[..., None])  # so that it has statistics
    network.eval()
    model = check_conversion(lambda m, x: m(x), network, IMAGES[..., None], tmp_path, strict=True)
    assert kinds(model) == ["conv", "conv", "add", "avg_pool", "dense", "softmax"]
    assert {"stem", "depthwise", "head"} < {layer.name for layer in model.layers}


def test_flax_linen_in_bfloat16(tmp_path):
    nn, half = flax.linen, {"dtype": jax.numpy.bfloat16}
    network = nn.Sequential(
        [
            nn.Conv(8, (3,), **half),
            nn.BatchNorm(use_running_average=True, **half),
            nn.relu,
            lambda x: nn.max_pool(x, (2,), (2,)).mean(1),
            nn.Dense(10, **half),
        ]
    )
    variables = network.init(jax.random.key(0), IMAGES[:1])
    model = check_conversion(network.apply, variables, IMAGES, tmp_path, strict=True)
    assert kinds(model) == ["conv", "max_pool", "mean", "dense"]


@pytest.mark.thorough
def test_equinox(tmp_path):
    keys = jax.random.split(jax.random.key(0), 3)
    network, state = eqx.nn.make_with_state(
        lambda: eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(1, 6, 3, padding=1, key=keys[0]),
                eqx.nn.BatchNorm(6, "batch", mode="ema"),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.MaxPool2d(2, 2),
                eqx.nn.Conv2d(6, 8, 2, key=keys[1]),
                eqx.nn.AvgPool2d(2),
                eqx.nn.Lambda(jax.numpy.ravel),
                eqx.nn.MLP(32, 10, 16, 1, jax.nn.gelu, key=keys[2]),
            ]
        )
    )()

    def batched(network):
        return jax.vmap(network, (0, None), (0, None), axis_name="batch")

    _, state = batched(network)(IMAGES[:, None], state)
    model = check_conversion(
        lambda weights, x: batched(weights[0])(x, weights[1])[0],
        (eqx.nn.inference_mode(network), state),
        IMAGES[:, None],
        tmp_path,
        strict=True,
    )
    expected = "conv max_pool conv avg_pool transpose dense gelu dense"
    assert kinds(model) == expected.split()


def test_flax_attention(tmp_path):
    network = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    model = check_conversion(lambda m, x: m(x), network, IMAGES[:64], tmp_path, strict=True)
    assert kinds(model).count("softmax") == 1
