"""`matmul` of float rows and packed weights, against NumPy."""

import functools

import block_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from block_oracle import assert_product, random_weights
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from samples import assert_same

import jaxquant as jq
from jaxquant import ops

INT4, UINT4 = jq.QType(4, symmetric=True), jq.QType(4, signed=False)
matmul = functools.partial(ops.matmul, to=np.float32)


def rows(rng, *shape):
    return np.float32(rng.normal(size=shape) * 2 ** rng.uniform(-3, 3, shape))


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize(
    "qtype", [INT4, UINT4, jq.QType(3), jq.QSYMM8, jq.QASYMM8, jq.QType(6, False, True)], ids=repr
)
@pytest.mark.parametrize(
    ("depth", "block_size", "format"),
    [
        (128, 32, None),
        (192, 96, None),
        (1280, 640, None),
        (77, None, "block panels"),
        (77, None, "quad panels"),
        (3, None, "Block Panels"),
    ],
)
@pytest.mark.parametrize(("count", "columns"), [(1, 1), (2, 16), (5, 100), (13, 64), (37, 130)])
def test_equals_the_definition(backend, qtype, depth, block_size, format, count, columns):
    rng = np.random.default_rng(depth + count)
    w, x = random_weights(rng, depth, columns, qtype, block_size), rows(rng, count, depth)
    bias = rows(rng, columns)
    found = matmul(x, ops.pack(w, format=format), bias=bias)
    assert_product(found, x, w, block_size, bias)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.native
@pytest.mark.parametrize("qtype", [INT4, jq.QASYMM8], ids=repr)
def test_every_height_of_tile(backend, qtype):
    rng = np.random.default_rng(0)
    w, x = random_weights(rng, 128, 90, qtype, 64), rows(rng, 25, 128)
    counts = range(1, len(x) + 1)
    results = jax.jit(lambda x, w: [matmul(x[:n], w) for n in counts])(x, ops.pack(w))
    for count, found in zip(counts, results, strict=True):
        assert_product(found, x[:count], w, 64)


@pytest.mark.products
@pytest.mark.native
@pytest.mark.parametrize("count", [1, 7])
def test_pairs_of_codes_that_would_saturate_16_bits(backend, count):
    rng = np.random.default_rng(0)
    codes = rng.choice(np.int8([-128, 127, 126]), (200, 40))
    w = jq.QArray(codes, jq.QParams(np.ones(40), 0, jq.QType(8), axis=1))
    x = rng.choice(np.float32([-127, -65, -64, 2, 64, 65, 127]), (count, 200))
    assert_same(matmul(x, ops.pack(w)), np.float32(x.astype(np.int64) @ codes))


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize("count", [1, 7])
def test_scales_of_16_bits(backend, count):
    rng = np.random.default_rng(0)
    w, x = random_weights(rng, 96, 70, jq.QType(4), 32), rows(rng, count, 96)
    w = jq.QArray(
        w.values,
        jq.QParams(
            rng.integers(32, 64, (3, 70)) / 512,
            rng.integers(-4, 4, (3, 70)),
            "int4",
            axis=0,
            block_size=32,
        ),
    )
    values, scale, zero_point = map(np.asarray, jax.tree.leaves(packed := ops.pack(w)))
    joint = np.uint16((scale.view(np.int32) >> 18 << 3) + zero_point + 4)
    for parameters in (scale.astype(jnp.bfloat16), zero_point), (joint, None):
        short = jax.tree.structure(packed).unflatten([values, *parameters])
        assert_product(matmul(x, short), x, w, 32)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize("qtype", [INT4, UINT4, jq.QSYMM8, jq.QASYMM8], ids=repr)
@pytest.mark.parametrize(("depth", "block_size"), [(64, 32), (60_000, None)])
def test_extreme_codes_overflow_nothing(backend, qtype, depth, block_size):
    extremes = np.array([qtype.qmin, qtype.qmax])
    zero_point = np.tile(
        extremes[::-1] * (not qtype.symmetric), (depth // (block_size or depth), 1)
    )
    params = jq.QParams(1, zero_point, qtype, axis=0, block_size=block_size or depth)
    w, x = (
        jq.QArray(np.tile(extremes, (depth, 1)), params),
        np.float32([[1], [-1]]).repeat(depth, 1),
    )
    assert_product(matmul(x, ops.pack(w, format="block panels")), x, w, block_size)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.optimized
def test_rows_at_ties_and_at_the_ends_of_float32(backend):
    rng = np.random.default_rng(1)
    scales = np.float32(rng.uniform(0.01, 3, (8, 1)))
    ties = np.float32(rng.integers(-127, 127, (8, 64)) + 0.5) * scales
    ties[:, ::32] = 127 * scales
    ends = rows(rng, 4, 64) * np.float32([[0], [2.0**-100], [2.0**100], [1]])
    ends[3, :32] = 1e-40
    x = np.concatenate([ties, np.nextafter(ties, 0), ends])
    w = random_weights(rng, 64, 20, INT4, 32)
    assert_product(matmul(x, ops.pack(w)), x, w, 32)


@pytest.mark.cuda
@pytest.mark.optimized
@pytest.mark.parametrize("qtype", [INT4, UINT4, jq.QSYMM8, jq.QASYMM8], ids=repr)
@pytest.mark.parametrize("block_size", [32, 128, None])
def test_outliers_cost_a_row_none_of_its_small_values(backend, qtype, block_size):
    rng = np.random.default_rng(8)
    w, x = random_weights(rng, 256, 150, qtype, block_size), np.float32(rng.normal(size=(9, 256)))
    x[5:] *= rng.random((4, 256)) < 0.4  # These rows are sparse, as after a ReLU.
    x[5:, :32] = x[:4, :32]
    places = [0, 13, 102, 255]
    codes = np.array(w.values)
    codes[places] = oracle.spread(np.asarray(w.zero_point), w.shape)[places]
    w = jq.QArray(codes, w.params)
    exact = np.float64(x) @ oracle.reals(w)  # The outliers meet weights of zero.
    x[:, places] = np.float32([[200, -140, 90, 1e6 if block_size else 200]])
    x[:, places] *= rng.uniform(1, 2, (9, 1))
    found = matmul(x, ops.pack(w))
    assert_product(found, x, w, block_size)
    # Steps of 1/127 of the outliers would lose all. Those of the rest cost about 1 in 100.
    assert (np.linalg.norm(found - exact, axis=1) < 0.04 * np.linalg.norm(exact, axis=1)).all()


@pytest.mark.cuda
@pytest.mark.parametrize(("depth", "block_size"), [(64, 32), (1100, None)])
def test_the_most_outliers_that_a_row_can_have(backend, depth, block_size):
    rng = np.random.default_rng(9)
    w, x = random_weights(rng, depth, 20, jq.QSYMM8, block_size), np.full((9, depth), 1e-3, "f")
    x[:, ::10] = rng.choice([-1, 1], x[:, ::10].shape)
    x[0] = np.where(np.arange(depth) < 130, 2.0**-125, 2.0**-126)  # Its scale is the least.
    x[0, 0] = 2.0**-120
    w = jq.QArray(
        w.values, jq.QParams(w.scale * 2**20, 0, w.qtype, axis=0, block_size=block_size or depth)
    )
    assert_product(matmul(x, ops.pack(w)), x, w, block_size)


@pytest.mark.cuda
@pytest.mark.products
def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(backend):
    rng = np.random.default_rng(2)
    w, x = random_weights(rng, 64, 20, INT4, 32), rows(rng, 4, 64)
    x[0, 3], x[1, 63], x[2, 40] = np.nan, np.inf, -np.inf
    found = matmul(x, ops.pack(w))
    # On a GPU, an infinity gives what it does in floats.
    assert (
        np.isnan(found[: 1 if backend == "cuda" else 3]).all() and not np.isfinite(found[:3]).any()
    )
    assert_product(found[3], x[3], w, 32)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.parametrize("given", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("to", [np.float32, np.float16, jnp.bfloat16])
def test_dtypes_and_an_activation(backend, given, to):
    rng = np.random.default_rng(3)
    w, x = random_weights(rng, 96, 35, UINT4, 32), rows(rng, 2, 3, 96).astype(given)
    bias = rows(rng, 35).astype(given)
    found = ops.matmul(x, ops.pack(w), bias=bias, to=to, activation=(-20, None))
    assert_product(found, x, w, 32, bias, to, low=-20)


@pytest.mark.cuda
@pytest.mark.products
@pytest.mark.slow
@pytest.mark.parametrize(("count", "depth", "columns"), [(1, 1024, 2000), (700, 4096, 70)])
def test_work_that_threads_share(backend, count, depth, columns):
    rng = np.random.default_rng(4)
    w, x = random_weights(rng, depth, columns, INT4, 32), rows(rng, count, depth)
    assert_product(matmul(x, ops.pack(w)), x, w, 32)


def test_input_as_users_bring_it(backend):
    w = random_weights(np.random.default_rng(5), 64, 3, INT4, 32)
    packed, x = ops.pack(w), np.linspace(-1, 1, 64)
    expected = oracle.product(x, w, 32, [1, 2, 3])
    assert_same(ops.matmul(x.tolist(), packed, bias=[1, 2, 3], to="Float32"), expected)
    assert_same(matmul(x, jax.tree.map(np.asarray, packed), bias=np.arange(1.0, 4)), expected)
    assert matmul(np.zeros((0, 2, 64)), packed).shape == (0, 2, 3)


@pytest.fixture
def layers():
    rng = np.random.default_rng(6)
    ws = [random_weights(rng, 64, 64, UINT4, 32) for _ in range(4)]
    stack = jax.vmap(ops.pack)(jax.tree.map(lambda *leaves: np.stack(leaves), *ws))
    return ws, stack, rows(rng, 4, 3, 64), rows(rng, 4, 64)


@pytest.mark.cuda
def test_vmap_over_rows_weights_and_biases(backend, layers):
    ws, stack, x, bias = layers

    def layer(x, w, bias):
        return matmul(x, w, bias=bias)

    over_weights = jax.vmap(layer, (None, 0, 0))
    paired = jax.vmap(layer)(x, stack, bias), matmul(x, stack, bias=bias[:, None])
    crossed = jax.vmap(over_weights, (0, None, None))(x, stack, bias)
    for i, w in enumerate(ws):
        assert_product(crossed[:, i], x, w, 32, bias[i])
        for found in paired:
            assert_product(found[i], x[i], w, 32, bias[i])
    over_rows = jax.vmap(layer, (1, None, None), 1)(x, ops.pack(ws[0]), bias[0])
    assert_product(over_rows, x, ws[0], 32, bias[0])
    assert "while" not in str(jax.make_jaxpr(over_weights)(x[0], stack, bias))


def test_scan_over_a_stack(backend, layers):
    ws, stack, x, _ = layers
    found, _ = jax.lax.scan(lambda x, w: (matmul(x, w), None), x, stack)
    assert_same(found, functools.reduce(lambda x, w: oracle.product(x, w, 32), ws, x))


@pytest.mark.usefixtures("on_cpu")
def test_shard_map(backend, layers):
    ws, stack, x, _ = layers
    mesh, split = (
        jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")),
        PartitionSpec("i"),
    )
    for w, spec, own in (stack, split, ws), (ops.pack(ws[0]), PartitionSpec(), ws[:1] * 4):
        found = jax.jit(jax.shard_map(matmul, mesh=mesh, in_specs=(split, spec), out_specs=split))(
            x, w
        )
        assert_same(found, np.array(list(map(oracle.product, x, own, [32] * 4))))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_stay_sharded(layers, kind):
    ws, _, x, _ = layers
    mesh = jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("i")))
        found = jax.jit(matmul)(sharded, jax.tree.map(np.asarray, ops.pack(ws[0])))
    assert found.addressable_shards[0].data.shape == (1, 3, 64)
    assert_product(found, x, ws[0], 32)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.cuda
@jax.default_matmul_precision("highest")
def test_the_gradient_goes_straight_through(backend, layers, dtype):
    ws, _, x, bias = layers
    layer = lambda x, bias: matmul(x, ops.pack(ws[0]), bias=bias)  # noqa: E731
    y, pull_back = jax.vjp(layer, x.astype(dtype), bias[0])
    assert_product(y, x.astype(dtype), ws[0], 32, bias[0])
    of_x, of_bias = pull_back(x)
    expected, tolerance = x @ oracle.reals(ws[0]).T, 1e-5 if dtype == np.float32 else 1e-2
    np.testing.assert_allclose(np.float32(of_x), expected, rtol=tolerance, atol=1e-3)
    np.testing.assert_allclose(of_bias, x.sum((0, 1)), rtol=1e-4, atol=1e-4)
    # The backward pass decodes the weights anew, and so none are kept for it.
    assert all(leaf.dtype == np.int8 or leaf.size < 64 * 64 for leaf in jax.tree.leaves(pull_back))


@pytest.mark.cuda
@pytest.mark.parametrize("count", [3, 300])
def test_the_gradient_of_a_function_in_bfloat16(backend, layers, count):
    ws, stack, *_ = layers
    x, cotangent = np.random.default_rng(0).normal(size=(2, 4, count, 64)).astype(jnp.bfloat16)
    (found,) = jax.vjp(lambda x: ops.matmul(x, stack, to=x.dtype), x)[1](cotangent)
    transposed = np.stack([oracle.reals(w).T for w in ws])
    # That is the rounding of the weights and of the result to bfloat16.
    error = abs(np.float32(found) - np.float32(cotangent) @ transposed)
    assert (error <= 2.0**-6 * abs(np.float32(cotangent)) @ abs(transposed)).all()


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("choice", ["auto", "jnp"])
def test_export_with_a_symbolic_batch(layers, choice):
    ws, _, x, _ = layers
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxquant_block_product_v3")]
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 64"), np.float32)
    with jq.use_backend(choice):
        exported = jax.export.export(jax.jit(matmul), platforms=["cpu"], disabled_checks=allowed)(
            batch, ops.pack(ws[0])
        )
    found = jax.export.deserialize(exported.serialize()).call(x, ops.pack(ws[0]))
    assert_product(found, x, ws[0], 32)


def test_bad_arguments():
    w = random_weights(np.random.default_rng(7), 64, 3, INT4, 32)
    packed, x = ops.pack(w), np.ones((2, 64), np.float32)
    deep = ops.pack(jq.QArray(np.zeros((70_000, 1), np.int8), jq.QParams(1)))
    for error, message, call in [
        (TypeError, "a must be a QArray, got an array", lambda: matmul(x, w)),
        (TypeError, "a must be float32.*got int8", lambda: matmul(np.int8(x), packed)),
        (TypeError, "to must be float32.*got int32", lambda: ops.matmul(x, packed, to=np.int32)),
        (TypeError, "bias must be floats", lambda: matmul(x, packed, bias=np.int32([1, 2, 3]))),
        (ValueError, r"bias must have shape \(3,\)", lambda: matmul(x, packed, bias=[1.0, 2])),
        (ValueError, r"got shapes \(2, 63\) and \(64, 3\)", lambda: matmul(x[:, 1:], packed)),
        (ValueError, "could overflow int32", lambda: matmul(np.ones(70_000), deep)),
        (ValueError, "per tensor or per column", lambda: matmul(jq.quantize_dynamic(x), packed)),
        (ValueError, "values of b", lambda: matmul(x, jax.tree.map(lambda a: a[..., 1:], packed))),
    ]:
        with pytest.raises(error, match=message):
            call()
