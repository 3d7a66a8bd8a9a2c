"""Group normalization is one integer layer, however a framework writes it."""

import equinox as eqx
import flax.linen
import haiku as hk
import jax
import numpy as np
import pytest
from jax import nn
from litert import TARGETS
from networks import check_everywhere, converted, decibels, kinds, normal

pytestmark = pytest.mark.usefixtures("lenient")
X = (normal(8, 4, 4, 12) + 0.5) * np.float32(np.linspace(0.5, 2, 12))


def varied(weights):
    return jax.tree.map(lambda w: w + normal(*w.shape, spread=0.2), weights)


def of_module(module):
    return module.apply, varied(module.init(jax.random.key(0), X))


def of_haiku():
    return of_module(hk.without_apply_rng(hk.transform(lambda x: hk.GroupNorm(3)(x))))


def of_equinox():
    def fn(norm, x):
        return jax.vmap(norm)(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    return fn, varied(eqx.nn.GroupNorm(3, 12))


NORMS = {
    "flax": lambda: of_module(flax.linen.GroupNorm(3)),
    "one group": lambda: of_module(flax.linen.GroupNorm(1)),
    "instances": lambda: of_module(flax.linen.InstanceNorm()),
    "haiku": of_haiku,
    "equinox": of_equinox,
}


@pytest.mark.parametrize(
    ("name", "target"),
    [*(("flax", target) for target in TARGETS)]
    + [pytest.param(name, "xnnpack", marks=pytest.mark.thorough) for name in list(NORMS)[1:]],
)
def test_it_is_one_layer(name, target, tmp_path):
    # The file computes it with float operators, whose last bits can move a code by a step.
    model = check_everywhere(*NORMS[name](), X, tmp_path, target, least_decibels=30, steps=1)
    assert [kind for kind in kinds(model) if kind != "transpose"] == [
        "layer_norm" if name == "one group" else "group_norm"
    ]


def test_groups_of_channels_that_lie_apart_are_not_mistaken_for_it():
    def fn(_, x):
        return nn.standardize(x.reshape(-1, 16, 4, 3), (1, 2)).reshape(x.shape)

    assert decibels(converted(fn, (), X)[1], fn((), X)) > 30
