"""Training through `simulate` as people do it: with dropout, whole Flax variables, and mistakes."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from networks import calibrate, decibels, kernel, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]
W = {"first": kernel(8, 8), "last": kernel(8, 5), "gain": 1 + normal(8) / 4, "b": normal(8)}
X, KEY = normal(16, 3, 8), jax.random.key(1)

# Dropout spreads the values of later layers, which ranges from X alone would clip.
WIDER = np.concatenate([X, 2 * normal(64, 3, 8)])

SPELLINGS = {
    "where": lambda h, kept: jnp.where(kept, h / 0.6, 0),
    "product, then gain": lambda h, kept: kept * h / 0.6,
    "scaled mask": lambda h, kept: h * (kept / 0.6),
    "gain first": lambda h, kept: h * (1 / 0.6) * kept,
}
PLACES = {
    "after a relu": lambda w, x, drop: drop(nn.relu(x @ w["first"])) @ w["last"],
    "before a relu": lambda w, x, drop: nn.relu(drop(x @ w["first"] + w["b"])) @ w["last"],
    "before relu6": lambda w, x, drop: nn.relu6(drop(4 * (x @ w["first"]))) @ w["last"],
    "before a batch norm": lambda w, x, drop: (
        nn.relu(drop(x @ w["first"] + w["b"]) * w["gain"] - w["b"]) @ w["last"]
    ),
    "on the input, and twice": lambda w, x, drop: drop(nn.gelu(drop(x) @ w["first"])) @ w["last"],
    "on a branch": lambda w, x, drop: nn.relu(x + drop(x @ w["first"]) / 4) @ w["last"],
    "on attention": lambda w, x, drop: drop(nn.softmax(x @ x.swapaxes(1, 2) / 8)) @ x,
    "after a float layer": lambda w, x, drop: drop(nn.standardize(x)).reshape(-1, 8) @ w["last"],
    "batch second": lambda w, x, drop: drop(jnp.tanh(x).swapaxes(0, 1)).swapaxes(0, 1) @ w["last"],
}


def with_dropout(place, spelling="where"):
    def fn(w, x, key=None):
        def drop(h):
            kept = key is not None and jax.random.bernoulli(key, 0.6, h.shape)
            return h if key is None else SPELLINGS[spelling](h, kept)

        return PLACES[place](w, x, drop)

    return fn


@pytest.mark.thorough
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("place", PLACES)
def test_dropout_with_scales_that_were_calibrated_without_it(place, spelling):
    fn = with_dropout(place, spelling)
    simulated = jq.simulate(fn, calibrate(fn, W, WIDER))

    def with_gradient(function):
        return jax.grad(lambda x: (jnp.sin(y := function(W, x, KEY)).sum(), y), has_aux=True)(X)

    (gradient, found), (true_gradient, expected) = map(with_gradient, (simulated, fn))
    assert decibels(found, expected) > 18 > 15 > decibels(fn(W, X), expected)
    assert decibels(gradient, true_gradient) > 12


def test_what_dropout_keeps_has_the_codes_of_the_model():
    def fn(w, x, key, *, train):
        h = nn.relu(x @ w["first"])
        return jnp.where(jax.random.bernoulli(key, 0.5, h.shape), 2 * h, 0) if train else h

    scales = calibrate(lambda w, x: fn(w, x, None, train=False), W, X)
    simulated, raw_key = jq.simulate(fn, scales), jax.random.PRNGKey(3)
    for x in X, X[:2], X[:1]:
        plain = simulated(W, x, raw_key, train=np.False_)
        expected = np.where(fn(W, x, raw_key, train=True) != 0, 2 * plain, 0)
        found = simulated(W, x, raw_key, train=True)
        assert_same(np.where(fn(W, x, None, train=False) > 0, found, 0), np.float32(expected))
    by_key = jax.vmap(lambda key: simulated(W, X, key, train=True))(jax.random.split(KEY))
    assert (by_key[0] != by_key[1]).mean() > 0.1


def test_added_noise_and_masks_that_are_handed_in():
    def fn(w, x, key=None, mask=None, temperature=1.0):
        h = x @ w["first"] / temperature
        h = nn.relu(h if key is None else h + jax.random.normal(key, h.shape) / 4)
        return (h if mask is None else h * mask) @ w["last"]

    simulated, mask = jq.simulate(fn, calibrate(fn, W, X)), np.float32(X > 0)
    arguments = {"key": KEY, "mask": mask, "temperature": jnp.asarray(1.25)}
    assert decibels(simulated(W, X, **arguments), fn(W, X, **arguments)) > 25


@pytest.mark.thorough
def test_dropout_in_each_framework():
    class Linen(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x, train):
            x = flax.linen.MultiHeadDotProductAttention(
                2, dropout_rate=0.3, deterministic=not train
            )(x)
            x = flax.linen.Dropout(0.2, deterministic=not train)(flax.linen.LayerNorm()(x))
            return flax.linen.Dense(4)(x)

    def of_linen(w, x, key=None):
        return Linen().apply(w, x, key is not None, rngs={} if key is None else {"dropout": key})

    def of_nnx(layers, x, key=None):
        rngs = None if key is None else nnx.Rngs(key)
        return layers[2](layers[1](layers[0](x), deterministic=key is None, rngs=rngs))

    def of_equinox(network, x, keys=None):
        network = eqx.nn.inference_mode(network, keys is None)
        return jax.vmap(lambda row, key: network(row[0], key=key))(x, keys)

    linears = [eqx.nn.Linear(8, 8, key=key) for key in jax.random.split(KEY)]
    for fn, weights, key in [
        (of_linen, Linen().init(KEY, X, False), KEY),
        (of_nnx, [nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5), nn.gelu], KEY),
        (of_equinox, eqx.nn.Sequential([linears[0], eqx.nn.Dropout(), linears[1]]), None),
    ]:
        key = jax.random.split(KEY, len(X)) if key is None else key
        found = jq.simulate(fn, calibrate(fn, weights, WIDER))(weights, X, key)
        assert decibels(found, fn(weights, X, key)) > 18 > 9 > decibels(found, fn(weights, X))


@pytest.mark.thorough
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_dropout_on_a_mesh(kind):
    fn = with_dropout("before a batch norm")
    simulated = jq.simulate(fn, calibrate(fn, W, X))
    expected = simulated(W, X, KEY)
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
        assert_same(simulated(W, x, KEY), expected)


def test_a_flag_that_mixes_examples_is_refused():
    def fn(w, x, train=False):
        return (x - (x.mean(0) if train else w["b"])) @ w["last"]

    with pytest.raises(ValueError, match="the step reduce_sum"):
        jq.simulate(fn, calibrate(fn, W, X))(W, X, train=True)


def test_flax_variables_whole_keep_their_variances():
    layers = flax.linen
    network = layers.Sequential([layers.Dense(8), layers.BatchNorm(True), nn.relu, layers.Dense(2)])
    variables = jax.tree.map(np.array, network.init(KEY, X))
    variables["batch_stats"]["layers_1"]["var"] *= 0.01
    optimizer = optax.chain(optax.adam(1e-2), optax.stateless(jq.limit_updates))
    trained = calibrate(network.apply, variables, X), variables

    def loss(trained):
        return jnp.square(
            jq.simulate(network.apply, trained[0])(trained[1], X) - 9 * X[..., :2]
        ).mean()

    @jax.jit
    def step(trained, state):
        error, gradients = jax.value_and_grad(loss)(trained)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), state, error

    state, errors = optimizer.init(trained), []
    for _ in range(100):
        trained, state, error = step(trained, state)
        errors.append(error)
    assert errors[-1] < errors[0] / 4
    assert_same(trained[1]["batch_stats"]["layers_1"]["var"], np.full(8, 0.01, np.float32))


@pytest.mark.parametrize(
    ("gain", "is_trained"),
    [
        (lambda v: 1 / jnp.sqrt(v + 1e-3), False),
        (lambda v: (v[None] + 1e-3) ** -0.5, False),
        (lambda v: v / jnp.sqrt((v * v).sum()), True),
        (jnp.sqrt, True),
    ],
    ids=["over its root", "to a power", "weight normalization", "a root"],
)
def test_only_a_variance_gets_no_gradient(gain, is_trained):
    def fn(w, x):
        return x @ w["first"] * gain(w["gain"])

    simulated = jq.simulate(fn, calibrate(fn, W, X))
    assert jax.grad(lambda w: simulated(w, X).sum())(W)["gain"].all() == is_trained


def test_nan_comes_through(backend):
    weights, x = mlp_weights(), normal(4, 12)
    simulated = jq.simulate(mlp, calibrate(mlp, weights, x))
    for name in "w", "b":
        broken = jax.tree.map(np.copy, weights)
        broken["hidden"][name][..., 3] = np.nan
        assert np.isnan(simulated(broken, x)).all()
    x[2, 5] = np.nan
    np.testing.assert_array_equal(np.isnan(simulated(weights, x)), np.isnan(mlp(weights, x)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "hidden",
    [
        lambda w, x: x + w["places"],
        lambda w, x: nn.leaky_relu(x, w["places"][0, 0]),
        lambda w, x: jnp.sort(x * w["places"]),
        lambda w, x: x / jnp.sqrt(w["places"][0] + 1e-5),
    ],
    ids=["constant", "table", "float layer", "variance"],
)
def test_nan_in_any_weight_comes_through(hidden):
    def fn(w, x):
        return hidden(w, x) @ w["last"]

    weights = W | {"places": 1 + abs(normal(3, 8))}
    simulated = jq.simulate(fn, calibrate(fn, weights, X))
    weights["places"][0, 0] = np.nan
    assert np.isnan(simulated(weights, X)).all()


@pytest.mark.usefixtures("on_cpu")
def test_the_program_grows_by_little_with_each_layer():
    """What XLA must compile decides how long the first step takes."""

    def fn(weights, x):
        for w in weights:
            x = nn.relu(x @ w["first"] + w["b"])
        return x

    def size(depth, is_simulated):
        weights = [{"first": np.eye(8, dtype=np.float32), "b": W["gain"]}] * depth
        scales = calibrate(fn, weights, X)

        def loss(scales, weights):
            return (jq.simulate(fn, scales) if is_simulated else fn)(weights, X).sum()

        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(scales, weights).compile()
        return len(compiled.as_text().splitlines())

    assert size(8, True) - size(4, True) < 4 * (size(8, False) - size(4, False))
