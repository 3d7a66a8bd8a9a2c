"""What `quantize_weights` packs, how small and how well, and what it refuses."""

import pickle

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from packed_functions import FOUR_BITS, as_floats, assert_near, check, is_packed, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("lenient")]

X = normal(3, 64)
WEIGHTS = {
    "layers": [{"w": normal(64, 64, seed=i), "b": normal(64)} for i in range(2)],
    "head": {"w": normal(64, 16)},
    "offsets": normal(3, 16),
}


def network(weights, x):
    for own in weights["layers"]:
        x = jnp.tanh(x @ own["w"] + own["b"])
    return x @ weights["head"]["w"] + weights["offsets"]


def packed(w, recipe=FOUR_BITS):
    return jq.quantize_weights(lambda w, x: x @ w, w, np.ones(len(w), w.dtype), recipe=recipe)


def bits_per_weight(small):
    return sum(8 * leaf.nbytes for leaf in jax.tree.leaves(small)) / np.prod(small.shape)


def test_the_default_is_8_bits_per_channel():
    small = jq.quantize_weights(network, WEIGHTS, jax.ShapeDtypeStruct((3, 64), np.float32))
    w, q = WEIGHTS["head"]["w"], small["head"]["w"].unpack()
    assert_same(q.scale, np.abs(w).max(0, keepdims=True) / np.float32(127))
    assert_same(q.values, np.int8(np.rint(w / np.asarray(q.scale))))
    assert small["offsets"] is WEIGHTS["offsets"]
    assert small["layers"][0]["b"] is WEIGHTS["layers"][0]["b"]


@pytest.mark.parametrize(
    ("options", "depth", "bits", "error"),
    [
        ({"weights": 4, "block_size": 32}, 256, 4.5, 0.09),
        ({"weights": 4, "block_size": 32}, 32, 4.5, 0.09),
        ({"weights": 4, "block_size": 128, "weight_method": "mse"}, 256, 4.125, 0.11),
        ({"weights": "uint4", "block_size": 64}, 256, 4.375, 0.1),
        ({"weights": 8, "block_size": 32}, 256, 8.5, 0.006),
        ({"weights": 4}, 256, 4.125, 0.14),
        ({"per_channel": False}, 256, 8.125, 0.012),
    ],
)
def test_size_and_error(options, depth, bits, error):
    small = packed(w := normal(depth, 48), jq.Recipe(**options))
    assert bits_per_weight(small) == bits
    assert_near(as_floats(small), w, error)


@pytest.mark.parametrize("tails", [3, 100])
def test_it_is_nearer_than_q4_0(tails):
    w = np.float32(np.random.default_rng(0).standard_t(tails, (256, 128)))
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(w.T.copy(), kind), kind).T
    assert np.linalg.norm(as_floats(packed(w)) - w) < 0.97 * np.linalg.norm(theirs - w)


def test_blocks_of_zeros_and_of_any_magnitude():
    w = normal(64, 5) * np.float32([0, 1e-30, 1e-8, 1e8, 1e36])
    w[32:, 2] = 0
    found = np.asarray(as_floats(packed(w)))
    for column in range(5):
        assert_near(found[:, column], w[:, column], 0.15)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_weight_keeps_its_dtype_for_the_function(dtype):
    weights, x = jax.tree.map(lambda leaf: leaf.astype(dtype), (WEIGHTS, X))
    check(network, weights, x, calls=[1, 1, 1])


def test_float64_weights_and_tracing():
    small = jq.quantize_weights(network, WEIGHTS, X)
    wide = jq.quantize_weights(network, jax.tree.map(np.float64, WEIGHTS), np.float64(X))
    traced = jax.jit(lambda weights: jq.quantize_weights(network, weights, X))(WEIGHTS)
    for other in wide, traced:
        jax.tree.map(assert_same, other["head"], small["head"])


def test_overrides_go_by_path():
    overrides = {"layers/*/w": {"block_size": None}, "layers/1": {"weights": 8}, "HEAD": "float"}
    recipe = jq.Recipe(weights=4, block_size=32, overrides=overrides)
    small = check(network, WEIGHTS, X, calls=[1, 1], recipe=recipe)
    kinds = [(own["w"].qtype.bits, own["w"].block_size) for own in small["layers"]]
    assert kinds == [(4, None), (8, None)]
    assert not is_packed(small["head"]["w"])


def test_they_are_stored_whole(tmp_path):
    small = jq.quantize_weights(network, WEIGHTS, X, recipe=FOUR_BITS)
    jq.save(small, tmp_path / "small.safetensors")
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", small)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", small)
    run = jax.jit(jq.dynamic(network))
    for found in (
        restored,
        jq.load(tmp_path / "small.safetensors"),
        pickle.loads(pickle.dumps(small)),
    ):
        assert_same(run(found, X), run(small, X))


def test_bad_arguments():
    small, broken = packed(normal(64, 4)), normal(64, 4)
    broken[5, 1] = np.nan
    cut = jax.tree.map(lambda leaf: leaf[:, :, 1:], small)
    for error, message, call in [
        (TypeError, "fn must be a function", lambda: jq.dynamic(WEIGHTS)),
        (TypeError, "fn must be a function", lambda: jq.quantize_weights(WEIGHTS, network, X)),
        (TypeError, "recipe must be a Recipe", lambda: packed(X, 4)),
        (TypeError, "not be packed yet", lambda: jq.quantize_weights(network, {"w": small}, X)),
        (ValueError, "must be finite", lambda: packed(broken)),
        (ValueError, "could overflow.*block_size", lambda: packed(np.ones((2**17 + 8, 2)), None)),
        (ValueError, "multiple of 32, got 48", lambda: jq.Recipe(block_size=48)),
        (ValueError, "per_channel=False", lambda: jq.Recipe(block_size=32, per_channel=False)),
        (
            ValueError,
            "matches no weight",
            lambda: packed(X, jq.Recipe(overrides={"tail": "float"})),
        ),
        (
            ValueError,
            "for calibrate",
            lambda: jq.calibrate(lambda w, x: x @ w, X.T, [X], recipe=FOUR_BITS),
        ),
        (ValueError, "values of the argument 0/w", lambda: jq.dynamic(network)({"w": cut}, X)),
    ]:
        with pytest.raises(error, match=message):
            call()
