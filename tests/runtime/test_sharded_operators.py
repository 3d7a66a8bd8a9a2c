"""On a mesh, each operator gives what it gives on one device, and gathers nothing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from samples import assert_same, random_qarray

import jaxquant as jq
from jaxquant import ops

pytestmark = pytest.mark.usefixtures("on_cpu")
both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)

TO = jq.QParams(0.3, 2)
RNG = np.random.default_rng(0)
# Each input with the mesh axes of its own axes.
IMAGES = random_qarray(RNG, jq.QASYMM8, (4, 6, 6, 8)), "a..b"
BY_CHANNEL = random_qarray(RNG, jq.QASYMM8, (4, 6, 6, 8), -1), "a..b"
BATCH, ROWS = (IMAGES[0], "a..."), random_qarray(RNG, jq.QASYMM8, (8, 32), 0)
MATRIX = random_qarray(RNG, jq.QASYMM8_SIGNED, (32, 16), 1)
FILTERS = random_qarray(RNG, jq.QSYMM8, (3, 3, 8, 4), -1)
FLOATS = np.float32(RNG.normal(size=(8, 64))), "ab"

# The function, whether a kernel can serve each shard, and the inputs.
CASES = {
    "matmul": (lambda a, b: ops.matmul(a, b, to=TO), True, (ROWS, "a."), (MATRIX, ".b")),
    "packed": (lambda a, b: ops.matmul(a, b, to=TO), True, (ROWS, "a."), (ops.pack(MATRIX), "")),
    "contraction": (lambda a, b: ops.matmul(a, b, to=TO), False, (ROWS, "ab"), (MATRIX, "b.")),
    "conv": (lambda x, w: ops.conv(x, w, to=TO), True, BATCH, (FILTERS, "...b")),
    "conv contraction": (lambda x, w: ops.conv(x, w, to=TO), False, IMAGES, (FILTERS, "..b.")),
    "depthwise": (
        lambda x, w: ops.conv(x, w, to=TO, groups=8),
        False,
        IMAGES,
        (random_qarray(RNG, jq.QSYMM8, (3, 3, 1, 8), -1), "...b"),
    ),
    "im2col": (lambda x: ops.im2col(x, 2), False, BATCH),
    "add": (lambda a, b: ops.add(a, b, to=TO, rounding="double"), True, IMAGES, BY_CHANNEL),
    "less": (ops.less, False, IMAGES, BY_CHANNEL),
    "gelu": (ops.gelu, True, IMAGES),
    "apply per axis": (lambda q: ops.apply(jnp.abs, q, to=TO), False, BY_CHANNEL),
    "yolo": (lambda q: ops.yolo(q, 3), True, BATCH),
    "softmax": (lambda q: ops.softmax(q, axis=1), True, IMAGES),
    "softmax across": (ops.softmax, False, IMAGES),
    "max_pool": (lambda q: ops.max_pool(q, 2), True, BY_CHANNEL),
    "avg_pool": (lambda q: ops.avg_pool(q, 3, padding="SAME", to=TO), True, BY_CHANNEL),
    "mean": (lambda q: ops.mean(q, (1, 2)), True, BY_CHANNEL),
    "sum across": (lambda q: ops.sum(q, (0, 3), to=TO), False, IMAGES),
    "max": (lambda q: ops.max(q, 0), False, BY_CHANNEL),
    "prod": (lambda q: ops.prod(q, 1, to=TO), False, BY_CHANNEL),
    "bilinear": (lambda q: ops.resize(q, 9), True, BY_CHANNEL),
    "nearest": (lambda q: ops.resize(q, 9, "nearest"), False, BY_CHANNEL),
    "movement": (
        lambda a, b: ops.pad(
            ops.concatenate([a, ops.flip(b, 1)], to=TO, axis=1), [(0, 0), (1, 1), (0, 2), (0, 0)]
        )[:, 1:],
        True,
        IMAGES,
        BY_CHANNEL,
    ),
    "mapped": (
        jax.vmap(lambda q: ops.softmax(q, axis=0)),
        True,
        (jax.tree.map(lambda leaf: np.resize(leaf, (4, *leaf.shape[1:])), IMAGES[0]), "a..b"),
    ),
    "dynamic": (jq.quantize_dynamic, False, FLOATS),
    "blocks": (lambda x: jq.quantize_dynamic(x, axis=1, block_size=8).dequantize(), True, FLOATS),
    "observer": (lambda x: jq.MinMaxObserver(64).update(x).choose_params(), False, FLOATS),
    "histogram": (
        lambda x: jq.HistogramObserver().update(x).choose_params(method="percentile"),
        False,
        FLOATS,
    ),
}


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, axes, mesh):
    def sharding(leaf):
        names = (
            None if name == "." or size == 1 else name
            for name, size in zip(axes, leaf.shape, strict=False)
        )
        return NamedSharding(mesh, P(*names))

    return jax.device_put(tree, jax.tree.map(sharding, tree))


@pytest.mark.thorough
@both_kinds
@pytest.mark.parametrize("name", CASES)
def test_operator(name, kind):
    (function, has_kernel, *inputs), mesh = CASES[name], make_mesh(kind)
    expected = jax.jit(function)(*(tree for tree, _ in inputs))
    placed = [place(*item, mesh) for item in inputs]
    with jax.set_mesh(mesh), jq.use_backend("auto"):
        compiled = jax.jit(function).lower(*placed).compile()
    text = compiled.as_text()
    assert "all-gather" not in text
    assert samples.kernel_calls(text) > 0 or not (has_kernel and kind == AxisType.Explicit)
    if "contraction" in name:
        assert re.search(r"s32\[.* (all-reduce|reduce-scatter)", text)
    jax.tree.map(assert_same, compiled(*placed), expected)


@both_kinds
@pytest.mark.parametrize("scale", [0.02, np.linspace(0.01, 0.03, 64)], ids=["shared", "by column"])
def test_gradients_of_scales_sum_over_the_shards(scale, kind):
    mesh, params = make_mesh(kind), jq.QParams(scale, 3, axis=1)
    gradient = jax.jit(
        jax.grad(lambda x, p: (jq.fake_quantize(x, p, lsq_scaling=True) ** 2).sum(), (0, 1))
    )
    expected = gradient(FLOATS[0], params)
    placed = place(*FLOATS, mesh), place(params, "b", mesh)
    with jax.set_mesh(mesh):
        compiled = gradient.lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), compiled(*placed), expected
    )
