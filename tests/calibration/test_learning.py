import jax
import numpy as np
import optax
import pytest

import jaxquant as jq

X = np.float32(np.random.default_rng(0).normal(1, 1, 2000))


def train(loss, params, optimizer, steps):
    """The parameters after each step."""
    optimizer = optax.chain(optimizer, optax.stateless(jq.limit_updates))

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    with jax.numpy_dtype_promotion("standard"):
        return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1]


def test_adam_finds_a_scale_and_a_zero_point():
    def error(params):
        return ((jq.fake_quantize(X, params) - X) ** 2).mean()

    history = train(error, jq.QParams(0.02, 0, jq.QType(4)), optax.adam(0.02), 600)
    learned = jax.tree.map(lambda leaf: leaf[-1], history)
    assert learned.zero_point < -1
    assert error(learned) < error(jq.choose_params(X, jq.QType(4)))


@pytest.mark.parametrize("slope", [1.0, -1.0, np.inf, -np.inf, np.nan])
def test_no_step_makes_parameters_invalid(slope):
    def loss(tree):
        return slope * sum(jax.tree.leaves(tree))

    history = train(loss, {"q": jq.QParams(0.5, 3), "w": np.float32(0)}, optax.sgd(1e30), 300)
    jq.QParams(history["q"].scale, history["q"].zero_point)  # checks every step's values
    assert not abs(history["w"][0]) < 1e29


def test_the_optimizer_must_be_given_the_parameters():
    with pytest.raises(TypeError, match="params must be the pytree being trained"):
        jq.limit_updates(jq.QParams(1), None)
