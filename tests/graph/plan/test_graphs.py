"""Plans of many layers give LiteRT's bits, and save the work that they claim to."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from graphs import Network, plan_counts
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.native, pytest.mark.thorough]


@pytest.mark.products
@pytest.mark.parametrize("stride", [1, 2])
def test_a_bottleneck_runs_by_strips(backend, stride):
    net = Network()
    x = net.conv(net.image(61, 50, 3), 16)
    y = net.conv(net.conv(net.conv(x, 96, activation="relu6"), None, 3, stride), 16)
    counts = net.check(net.binary("Add", x, y) if stride == 1 else y, batch=2)
    assert (counts["product"], counts["depthwise"]) == (3, 1)
    assert counts["link"] >= (3 if stride == 1 else 2)
    assert "general" not in counts


@pytest.mark.products
def test_functions_of_a_product_cost_no_pass(backend):
    net = Network()
    y = net.silu(net.conv(net.image(9, 7, 5), 70, 3))
    counts = net.check(net.unary("QUANTIZE", net.unary("HARD_SWISH", y)))
    assert counts.keys() - {"copy", "link"} == {"plan", "product"}


@pytest.mark.products
def test_the_kernels_of_the_target_xnnpack_equal_their_definitions(backend):
    """tests/tflite compares those with XNNPACK itself, which does not run wherever kernels do."""
    net = Network()
    x = net.conv(net.image(15, 14, 3), 40, 3, activation="relu6")
    y = net.binary("Mul", net.binary("Add", x, net.conv(x, None, 3, activation=(-1, 1))), x)
    declined = net.binary("Sub", x, y, net.params(1e-4))
    model = jq.tflite.load(
        net.finish(net.dense(y, 30), net.binary("Sub", x, y), declined), target="xnnpack"
    )
    with plan_counts() as counts:
        found = [np.asarray(q.values) for q in model(*net.data)]
    assert (counts["product"], counts["depthwise"], "table" in counts) == (2, 1, False)
    with jq.use_backend("jnp"):
        for ours, defined in zip(found, model(*net.data), strict=True):
            assert_same(ours, defined.values)


def test_functions_of_one_tensor_become_one_table(backend):
    net = Network()
    x = net.image(30, 20, 7)
    y = net.binary("Add", net.unary("TANH", net.silu(x)), net.unary("RELU", x))
    assert net.check(y) == {"plan": 1, "table": 1}


@pytest.mark.products
def test_slices_and_joins_cost_no_copy(backend):
    net = Network()
    x = net.conv(net.image(12, 11, 8), 40)
    parts = [net.slice(x, 0, 20), net.slice(x, 20, 20)]
    for _ in range(2):
        parts.append(net.binary("Add", parts[-1], net.conv(parts[-1], 20, 3), net.held[x]))
    counts = net.check(net.conv(net.join(parts), 9))
    assert counts["copy"] == 1  # of the input, which the kernels may not read past
    assert "general" not in counts


def test_padding_before_a_window_costs_no_copy(backend):
    net = Network()
    x = net.pad(net.conv(net.image(12, 11, 8), 24), (0, 1), (2, 1), (0, 0))
    counts = net.check(net.conv(x, None, 3, 2, "VALID"))
    assert (counts["copy"], counts.get("general")) == (1, None)


@pytest.mark.parametrize("batch", [2, 7, 33])
def test_a_batch_that_does_not_fill_its_groups(backend, batch):
    net = Network()
    x = net.conv(net.conv(net.image(6, 6, 30), 64, 3), None, 3, 2)
    assert net.check(net.dense(x, 10), x, batch=batch)["plan"] == 1


def test_results_that_are_inputs_or_come_twice(backend):
    net = Network()
    x = net.image(4, 5, 6)
    y = net.conv(x, 8)
    net.check(net.reshape(x, 120), y, net.reshape(y, 20, 8), net.slice(y, 1, 3), batch=3)


def random_layer(net, tensors):
    """Any layer on a recent tensor. Shapes and parameters recur, so that layers can meet."""
    rng = net.rng

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    x = pick(*tensors[-3:])
    shape, axis = net.shapes[x], pick(1, 2, 3, 3, 3, 3)
    same = [y for y in tensors if net.shapes[y] == shape]
    beside = [
        y for y in tensors if (np.delete(net.shapes[y], axis) == np.delete(shape, axis)).all()
    ]
    window = pick(1, 3, 3, 5)
    padding = pick("SAME", "SAME", "VALID") if min(shape[1:3]) >= window else "SAME"
    options = window, pick(1, 1, 1, 2), padding, pick(None, None, "relu")
    start, to = rng.integers(shape[axis]), pick(None, net.shared)
    shrinking = [
        lambda: net.conv(x, pick(3, 8, 8, 20), *options, to),
        lambda: net.slice(x, start, rng.integers(shape[axis] - start) + 1, axis),
    ]
    others = [
        lambda: net.conv(x, shape[-1], pick(1, 3), to=to),
        lambda: net.conv(x, None, *options, to),
        lambda: net.conv(x, None, 3, to=to),
        lambda: net.binary(pick("Add", "Add", "Sub", "Mul"), x, pick(*same)),
        lambda: net.unary(pick("RELU", "TANH", "QUANTIZE", "HARD_SWISH"), x),
        lambda: net.silu(x),
        lambda: net.join([x, pick(*beside)], axis),
        lambda: net.join([pick(*beside), x, pick(*beside)], axis),
        lambda: net.pool(pick("MAX", "AVERAGE"), x, 3, pick(1, 2)),
        lambda: net.pad(x, *rng.integers(0, 2, (3, 2)).tolist()),
        lambda: net.reshape(x, *rng.permutation(shape[1:])),
        lambda: pick(net.doubled, lambda x: net.transpose(x, *rng.permutation(3) + 1))(x),
    ]
    return pick(*shrinking, *others * (math.prod(shape) < 60000))()


@pytest.mark.products
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.long)], ids=str
)
def test_random_graphs(backend, seeds):
    for seed in seeds:
        net = Network([seed, *backend.encode()])
        size = net.rng.integers(1, 14, 2) * net.rng.choice([1, 1, 5])
        tensors = [net.image(*size, 8), net.image(*size, 3)]
        tensors.append(net.conv(tensors[0], 16))
        for _ in range(14):
            tensors.append(random_layer(net, tensors))
        outputs = {tensors[2], tensors[-1], *net.rng.choice(tensors[3:], 3).tolist()}
        assert net.check(*outputs, batch=net.rng.choice([1, 3]))["plan"]


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("shape", [(16, 16), (8, 17), (15, 40), (3, 37, 101), (700, 515)], ids=str)
def test_a_transposition_moves_every_code(backend, shape, bits):
    def fn(_, x):
        y = jnp.tanh(x)  # Moves alone are not worth a plan.
        return y, y.swapaxes(-1, -2)

    x = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    scales = jq.calibrate(fn, {}, [x], recipe=jq.Recipe(activations=bits), progress=False)
    model = jq.convert(fn, scales, {}, x)
    with plan_counts() as counts:
        before, after = (np.asarray(y.values) for y in model(x))
    assert counts["plan"] == 1
    assert len(np.unique(before)) > 50
    assert_same(after, before.swapaxes(-1, -2))
