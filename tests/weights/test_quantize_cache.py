import pickle

import attention_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import normal
from samples import assert_same

import jaxquant as jq


@pytest.mark.parametrize(
    ("bits", "width", "size", "snr"),
    # Rounding normal numbers to steps of about 2.3 / 127 and 2.3 / 8 gives 45 and 21 dB.
    [(8, 64, 68, 44), (4, 64, 36, 20), (8, 40, 54, 44), (4, 16, 10, 20)],
)
@pytest.mark.any_device
def test_size_and_error(bits, width, size, snr):
    floats = normal(0, 50, 3, width) * np.float32(10.0 ** np.arange(-25, 25))[:, None, None]
    cache = jq.quantize_cache(floats, bits=bits)
    assert (cache.shape, cache.dtype, cache.nbytes) == (floats.shape, np.float32, 150 * size)
    powers = np.square(np.float64(floats)).mean(-1)
    errors = np.square(oracle.decode(cache) - floats).mean(-1)
    assert -10 * np.log10((errors / powers).mean()) > snr
    # A rotation in float32 rounds each of its terms.
    assert (
        abs(np.asarray(cache) - oracle.decode(cache)) <= 1e-6 * np.sqrt(powers)[..., None]
    ).all()


@pytest.mark.any_device
def test_entries_that_a_concatenation_made():
    def rotated(x):
        return jnp.concatenate([x[:, 32:], -x[:, :32]], -1)

    x = normal(0, 5, 64)
    found = jax.jit(lambda x: jq.quantize_cache(rotated(x)))(x)
    assert_same(found.blocks, jq.quantize_cache(rotated(x)).blocks)


def test_the_stored_format():
    cache = jq.quantize_cache(np.float32([[254, -2, 1.2, *[0] * 13]]))
    assert cache.blocks.tolist() == [[0x00, 0x40, 127, 255, 1, *[0] * 13]]
    cache = jq.quantize_cache(np.float32([[-8, 3, *[0] * 13, 1]] @ oracle.hadamard(16)), 4)
    assert cache.blocks.tolist() == [[0x80, 0x3F, 0x80, 0x8B, *[0x88] * 5, 0x98]]


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_and_what_is_not_finite_spoils_its_block(bits):
    floats = np.zeros((2, 96), np.float32)
    floats[1, 40], floats[1, 70] = np.nan, np.inf
    expected = np.zeros_like(floats)
    expected[1, 32:] = np.nan
    assert_same(jq.quantize_cache(floats, bits), expected)


def test_other_leaves_stay_and_dtypes_come_back():
    tree = {
        "k": jnp.ones((2, 32), jnp.bfloat16),
        "v": np.ones((2, 32)),
        "at": 3,
        "ids": np.ones((2, 2), int),
    }
    small = jq.quantize_cache(tree)
    assert (small["at"], small["ids"] is tree["ids"]) == (3, True)
    floats = jq.dequantize_weights(small)
    assert (floats["k"].dtype, floats["v"].dtype) == (jnp.bfloat16, np.float32)


def test_any_read_sees_floats():
    def fn(cache):
        parts = cache[1], cache.T * 2, cache[:, 3:7], cache.reshape(-1, 8).max()
        return *parts, cache + 0, cache + jnp.ones((4, 64)), jnp.where(cache > 0, cache * 2, 0)

    cache = jq.quantize_cache(normal(0, 4, 64))
    for found, wanted in zip(jq.dynamic(fn)(cache), fn(np.asarray(cache)), strict=True):
        assert isinstance(found, jax.Array)
        assert_same(found, wanted)


def test_an_element_is_read_after_a_layer_was_put_back():
    def fn(cache):
        updated = cache.at[0].set(cache[0].at[1].set(127.0))
        return updated[0, 1, 2], updated

    assert jq.dynamic(fn)(jq.quantize_cache(np.zeros((2, 4, 32))))[0] == 127


def test_outside_dynamic_the_error_names_it():
    cache, small = (
        jq.quantize_cache(np.ones((2, 32))),
        jq.quantize_weights(jnp.dot, np.eye(32), np.ones(32)),
    )
    for use in lambda: cache.at, lambda: cache[0], lambda: small.T, lambda: jnp.ones(32) @ small:
        with pytest.raises((TypeError, AttributeError), match=r"no array.*jaxquant.dynamic\(fn\)"):
            use()


def test_it_is_stored_and_exported(tmp_path):
    cache = jq.quantize_cache(normal(0, 5, 2, 32), 4)
    jq.save(cache, tmp_path / "cache.safetensors")
    write = jax.jit(jq.dynamic(lambda cache, new: cache.at[1].set(new)))
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, jq.custom_calls()))
    exported = jax.export.export(write, disabled_checks=allowed)(cache, new := normal(1, 2, 32))
    call = jax.export.deserialize(exported.serialize()).call
    for copy in jq.load(tmp_path / "cache.safetensors"), pickle.loads(pickle.dumps(cache)):
        assert_same(call(copy, new).blocks, write(cache, new).blocks)


def step(weights, x, cache):
    cache = cache.at[3].set((x @ weights).reshape(2, 32))
    return jq.ops.attention(x.reshape(1, 2, 32), cache, cache), cache


def test_with_packed_weights_and_the_operator(backend):
    weights, x, cache = normal(0, 64, 64) / 8, normal(1, 64), jq.quantize_cache(normal(2, 4, 2, 32))
    small = jq.quantize_weights(step, weights, x, cache)
    result, updated = jax.jit(jq.dynamic(step))(small, x, cache)
    floats = oracle.decode(updated)[None]
    oracle.assert_within(
        result[None], *oracle.attention(x.reshape(1, 1, 2, 32), floats, floats)[:2]
    )
    assert (
        jax.jit(jq.dynamic(step)).lower(small, x, cache).as_text().count("x4x2x32xf32") == 0
        or backend == "jnp"
    )


def test_a_gradient_through_a_write_is_refused():
    cache = jq.quantize_cache(np.ones((4, 2, 32)))
    with pytest.raises(TypeError, match="a quantized cache holds integers"):
        jax.grad(lambda w: jq.dynamic(step)(w, normal(1, 64), cache)[0].sum())(normal(0, 64, 64))


def test_bad_arguments():
    cache = jq.quantize_cache(np.ones((2, 32)))
    with pytest.raises(ValueError, match="bits must be 4 or 8, got 5"):
        jq.quantize_cache(np.ones((2, 32)), 5)
    with pytest.raises(TypeError, match="must not be quantized yet, got .* at 'k'"):
        jq.quantize_cache({"k": cache})
    with pytest.raises(TypeError, match="must hold an array of floats with several axes, got list"):
        jq.quantize_cache([np.ones(3), np.ones((3, 3), int)])
    with pytest.raises(ValueError, match=r"must be uint8 with 34 to a row, got uint8\(2, 32\)"):
        jq.dynamic(lambda cache: cache)(jax.tree.map(lambda x: x[:, :32], cache))
