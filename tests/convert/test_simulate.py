import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from networks import calibrate, conv, kernel, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.any_device

WEIGHTS, X = mlp_weights(), normal(64, 12)


def fake(x, params):
    """The textbook's LSQ+, in plain jnp."""

    def rounded(v):
        return v + jax.lax.stop_gradient(jnp.round(v) - v)

    low, high = (
        code - rounded(params.zero_point) for code in (params.qtype.qmin, params.qtype.qmax)
    )
    steps = rounded(x / params.scale)
    return jnp.where(steps < low, low, jnp.where(steps > high, high, steps)) * params.scale


def simulated_by_hand(scales, weights, x):
    x = fake(x, scales["input"])
    for name in ("hidden", "head"):
        y = x @ fake(weights[name]["w"], scales[f"{name}/weights"]) + weights[name]["b"]
        if name == "hidden":
            y = jnp.where(y > 1e-5, y, 0)  # a sum of zero is not quite zero in float
        x = fake(y, scales[name])
    return x


@pytest.mark.usefixtures("lenient")
def test_gradients_are_straight_through_and_lsq():
    # With no bias to round, the float simulation agrees. Some of everything is clipped.
    weights = {name: layer | {"b": 0 * layer["b"]} for name, layer in WEIGHTS.items()}
    narrow = jq.QType(4, symmetric=True, narrow=True)
    scales = {
        "input": jq.QParams(0.01571, 9),
        "hidden": jq.QParams(0.00793, -128),
        "head": jq.QParams(0.00767, 5),
    }
    for name, layer in weights.items():
        scales[f"{name}/weights"] = jq.QParams(np.full(len(layer["b"]), 0.0613), 0, narrow, axis=-1)

    def gradients(function):
        with jax.default_matmul_precision("highest"):  # a GPU's default would move codes
            gradient = jax.jit(jax.grad(lambda a: (function(*a) * normal(64, 5)).sum()))
            return gradient((scales, weights, X))

    found = gradients(lambda scales, *arguments: jq.simulate(mlp, scales)(*arguments))
    expected = gradients(simulated_by_hand)
    for name in scales:
        assert abs(found[0][name].scale).min() > 0
        np.testing.assert_allclose(found[0][name].scale, expected[0][name].scale, 1e-3, 1e-3)
    np.testing.assert_allclose(found[0]["input"].zero_point, expected[0]["input"].zero_point, 1e-3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), found[1:], expected[1:])


def test_stop_gradient_holds():
    def fn(weights, x):
        return mlp(weights, jax.lax.stop_gradient(x))

    simulated = jq.simulate(fn, calibrate(fn, WEIGHTS, X))
    of_weights, of_x = jax.grad(lambda *a: simulated(*a).sum(), (0, 1))(WEIGHTS, X)
    assert of_weights["hidden"]["w"].any()
    assert not of_x.any()


def normalized(weights, x):
    gain = weights["gain"] * jax.lax.rsqrt(weights["variance"] + 1e-5)
    return jax.nn.silu(conv(x, weights["w"]) * gain + weights["offset"]).mean((1, 2))


@pytest.mark.optimized
@pytest.mark.usefixtures("lenient")
@pytest.mark.thorough
def test_training_helps_and_convert_still_agrees():
    x, weights = normal(32, 4, 4, 64), {"w": kernel(3, 3, 64, 200), "offset": normal(200)}
    weights |= {"gain": normal(200, seed=1), "variance": 1 + abs(normal(200, seed=2))}
    target = normalized(weights, x)
    with pytest.warns(match="train through simulate"):
        trained = calibrate(normalized, weights, x, recipe=jq.Recipe(weights=2)), weights
    optimizer = optax.chain(optax.adam(2e-3), optax.stateless(jq.limit_updates))

    def loss(trained):
        result = jq.simulate(normalized, trained[0])(trained[1], x)
        return jnp.square(result - target).mean(), result

    @jax.jit
    def step(trained, state):
        (error, result), gradients = jax.value_and_grad(loss, has_aux=True)(trained)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), state, error, result

    state, errors = optimizer.init(trained), []
    for _ in range(40):
        last, (trained, state, error, result) = trained, step(trained, state)
        errors.append(error)
    assert errors[-1] < errors[0] / 2
    assert_same(jq.convert(normalized, *last, x)(x).dequantize(), result)
    # With everything a constant, XLA would fold the weights by other means.
    assert_same(jax.jit(lambda: loss(last)[1])(), result)


@pytest.mark.thorough
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
def test_layers_that_share_their_sums_as_on_a_gpu(monkeypatch, target):
    def fn(weights, x):
        h = jax.nn.relu6(conv(x, weights["down"]) * 9)
        return jax.lax.conv_transpose(h, weights["up"], (2, 2), "SAME") @ weights["head"]

    weights = {"down": kernel(3, 3, 3, 8), "up": kernel(3, 3, 8, 6), "head": kernel(6, 5)}
    x = normal(4, 6, 6, 3)
    scales = calibrate(fn, weights, x)

    def gradients_and_result(platform):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: platform)
            jax.clear_caches()
            simulated = jq.simulate(fn, scales, target=target)
            gradient = jax.grad(lambda w: ((y := simulated(w, x)).sum(), y), has_aux=True)
            return gradient(weights), str(jax.make_jaxpr(simulated)(weights, x))

    (apart, _), plain = gradients_and_result("cpu")
    (shared, result), program = gradients_and_result("gpu")
    assert program.count("_define_finish") > plain.count("_define_finish")
    assert_same(result, jq.convert(fn, scales, weights, x, target=target)(x).dequantize())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), shared, apart)


def test_vmap_over_weights():
    simulated = jq.simulate(mlp, calibrate(mlp, WEIGHTS, X))
    halved = jax.tree.map(lambda w: w / 2, WEIGHTS)
    both = jax.vmap(simulated, (0, None))(jax.tree.map(lambda *w: np.stack(w), WEIGHTS, halved), X)
    assert_same(both, np.stack([simulated(w, X) for w in (WEIGHTS, halved)]))


@pytest.mark.thorough
@pytest.mark.usefixtures("lenient", "on_cpu")
@pytest.mark.parametrize("way", ["automatic", "explicit", "shard_map"])
def test_data_parallel_training(way):
    def fn(weights, x):
        return jnp.cumsum(normalized(weights, x), 1)

    x, weights = normal(8, 4, 4, 3), {"w": kernel(3, 3, 3, 5), "offset": normal(5)}
    weights |= {"gain": normal(5, seed=1), "variance": np.ones(5, np.float32)}
    trained, rows = (calibrate(fn, weights, x), weights), PartitionSpec("data")
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))

    def forward(trained, x):
        return jq.simulate(fn, trained[0])(trained[1], x)

    def step(forward):
        return jax.jit(jax.grad(lambda *a: ((y := forward(*a)).sum(), y), has_aux=True))

    gradients, result = step(forward)(trained, x)
    if way == "shard_map":
        forward = jax.shard_map(
            forward, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows
        )
    with jax.set_mesh(mesh):
        arguments = jax.device_put(
            (trained, x), (NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, rows))
        )
        compiled = step(forward).lower(*arguments).compile()
    found = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert_same(found[1], result)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), found[0], gradients)


def test_a_symbolic_batch_and_an_empty_one():
    simulated = jq.simulate(mlp, calibrate(mlp, WEIGHTS, X))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 12"), np.float32)
    with jq.use_backend("jnp"):
        exported = jax.export.export(jax.jit(simulated))(WEIGHTS, any_batch)
    assert_same(exported.call(WEIGHTS, X), simulated(WEIGHTS, X))
    assert simulated(WEIGHTS, X[:0]).shape == (0, 5)


@pytest.mark.thorough
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_calibration_on_a_mesh(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(68, 12), NamedSharding(mesh, PartitionSpec("data")))
        found = calibrate(mlp, WEIGHTS, x)
    expected = calibrate(mlp, WEIGHTS, normal(68, 12))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), found, expected)
