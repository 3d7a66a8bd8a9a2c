import functools
import os
import subprocess
import sys

import attention_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import assert_within, normal
from samples import FLOAT_DTYPES, assert_same

import jaxquant as jq


def operands(rows, length, heads=4, groups=2, width=24, dtype=np.float32, batch=2, of_values=None):
    return (
        normal(0, batch, rows, heads, width, dtype=dtype),
        normal(1, batch, length, groups, width, dtype=dtype),
        normal(2, batch, length, groups, of_values or width, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("rows", "length", "heads", "groups", "width"),
    [
        (1, 1, 1, 1, 1),
        (1, 1100, 9, 3, 64),
        (2, 75, 8, 2, 20),
        (9, 64, 2, 2, 16),
        (37, 131, 6, 1, 33),
        (100, 70, 2, 2, 128),
    ],
)
def test_it_is_within_its_bound(backend, rows, length, heads, groups, width, dtype):
    given = operands(rows, length, heads, groups, width, dtype, of_values=width + rows % 2)
    result = jq.ops.attention(*given)
    assert result.dtype == dtype
    assert_within(result, *oracle.attention(*given)[:2])


def test_the_error_is_that_of_float32(backend):
    """The bound holds for the worst signs, and so would let a poor exponential pass."""
    for rows in 1, 40:
        given = operands(rows, 200, width=64)
        error = jq.ops.attention(*given) - oracle.attention(*given)[0]
        # A float32 softmax of such scores is off by about 2^-22 of its result, which is about 0.1.
        assert np.sqrt(np.mean(np.square(error))) < 1e-7


def masks(rows, length):
    keys, queries = np.arange(length), np.arange(rows)[:, None]
    return {
        "a cache's first tokens": keys <= queries + 70,
        "padding on the left": keys >= np.reshape([67, 130], (2, 1, 1, 1)),
        "holes for each head": normal(3, 2, 4, rows, length) > 0.5,
        "a sink and a window": (keys < 2) | (abs(keys - 170 - queries) < 9),
        "rows that see nothing": (keys < 100) & (queries % 3 == 1),
        "whole rows": queries % 2 == 0,
    }


@pytest.mark.parametrize("rows", [2, 53])
def test_masks_and_biases(backend, rows):
    given, every = operands(rows, 200), masks(rows, 200)
    slopes = normal(4, 1, 4, rows, 200)

    def check(bias, mask):
        # Whole arrays share one compiled program.
        whole = (np.broadcast_to(x, (2, 4, rows, 200)) for x in (np.float32(bias), mask))
        assert_within(jq.ops.attention(*given, *whole), *oracle.attention(*given, bias, mask)[:2])

    for name, mask in every.items():
        check(0.0, mask)
        check(slopes, mask)
        for low in (-np.inf, -1e9, -30) if "rows" not in name else ():
            check(np.where(mask, 0, low), True)
            check(np.where(mask, slopes, low), True)
    for mask in every["padding on the left"], every["whole rows"]:
        assert_within(jq.ops.attention(*given, mask=mask), *oracle.attention(*given, 0, mask)[:2])


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.9},
        {"local_window_size": 5, "key_value_seq_lengths": np.int32([2, 80])},
        {"local_window_size": (3, 9), "is_causal": True, "query_seq_lengths": np.int32([1, 66])},
        # Hidden keys outweigh visible ones whose bias is lower than their score.
        {
            "is_causal": True,
            "bias": np.where(np.arange(90) < 2, np.finfo(np.float32).min, np.float32(0)),
        },
    ],
    ids=lambda options: " and ".join(options),
)
@pytest.mark.slow
def test_the_arguments_mean_what_they_do_in_jax(backend, lenient, rows, options):
    given = operands(rows, 90)
    theirs = jax.jit(
        functools.partial(jax.nn.dot_product_attention, return_residual=True, **options)
    )
    ours = jq.ops.attention(*given, return_residual=True, **options)
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise use TensorFloat-32.
        expected = theirs(*given)
    for found, wanted in zip(ours, expected, strict=True):
        # Both round scores of up to about 20 to float32.
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("bits", "width"), [(8, 64), (4, 64), (8, 20), (4, 48)])
def test_it_reads_a_quantized_cache(backend, rows, bits, width):
    query, *floats = operands(rows, 77, width=width)
    key, value = jq.quantize_cache(floats, bits)
    expected, bound, _ = oracle.attention(query, oracle.decode(key), oracle.decode(value))
    assert_within(jq.ops.attention(query, key, value), expected, bound)


@pytest.mark.native
@pytest.mark.parametrize("rows", [1, 30])
def test_hidden_keys_are_not_read(backend, rows):
    query, key, value = operands(rows, 300)
    mask = np.arange(300) <= np.arange(rows)[:, None] + 100
    expected = jq.ops.attention(query, key, value, mask=mask)
    key[:, rows + 100 :] = value[:, rows + 100 :] = np.nan
    assert_same(jq.ops.attention(query, key, value, mask=mask), expected)
    assert_same(jq.ops.attention(query, key, value, np.where(mask, 0, -1e9)), expected)


@pytest.mark.parametrize("rows", [1, 30])
def test_what_is_not_finite_spoils_only_its_own_results(backend, rows):
    query, key, value = operands(rows, 100, heads=2)
    query[0, 0, 0, 3], key[1, 50, 1, 0] = np.nan, np.nan
    is_spoiled = np.zeros(query.shape, bool)
    is_spoiled[0, 0, 0] = is_spoiled[1, :, 1] = True
    assert_same(np.isnan(jq.ops.attention(query, key, value)), is_spoiled)
    assert np.isnan(jq.ops.attention(query, key, value, np.full(100, -np.inf))).all()


def test_huge_scores_choose_one_value(backend):
    for rows in 1, 30:
        query, key, value = operands(rows, 150, heads=2)
        best = np.einsum("btnh,bsnh->btns", query, key).argmax(-1)[..., None]
        assert_same(
            jq.ops.attention(query, key, value, scale=2.0**60), np.take_along_axis(value, best, 1)
        )


@pytest.mark.parametrize(
    "axes", [(0, None, None, None), (None, 1, 1, None), (2, 0, None, 1), (None, None, None, 0)]
)
def test_vmap(backend, axes):
    examples = [
        [np.roll(x, i, 1) for x in (*operands(3, 40), normal(5, 1, 40) > 0)] for i in range(3)
    ]
    examples = [
        [x if axis is not None else y for x, y, axis in zip(own, examples[0], axes, strict=True)]
        for own in examples
    ]
    each = zip(zip(*examples, strict=True), axes, strict=True)
    stacked = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in each]
    results = jax.vmap(lambda q, k, v, mask: jq.ops.attention(q, k, v, mask=mask), axes)(*stacked)
    for result, (*given, mask) in zip(results, examples, strict=True):
        assert_within(result, *oracle.attention(*given, 0, mask)[:2])


@pytest.mark.slow
def test_gradients_are_those_of_jax(backend, lenient):
    given = *operands(5, 9), normal(3, 4, 5, 9), np.float32(0.4)

    def gradients(attention):
        def loss(q, k, v, bias, scale):
            return jnp.sin(attention(q, k, v, bias, scale=scale, is_causal=True)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, range(5)))(*given))

    with jax.default_matmul_precision("highest"):  # A GPU would otherwise use TensorFloat-32.
        expected = gradients(jax.nn.dot_product_attention)
    for found, wanted in zip(gradients(jq.ops.attention), expected, strict=True):
        # Each is a float32 sum of up to a thousand terms of about 1.
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the threads")
@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_thread_count():
    program = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
os.environ["JAX_PLATFORMS"] = "cpu"
import numpy as np, jaxquant as jq
query, key, value = np.float32(np.random.default_rng(0).normal(size=(3, 3000, 2, 64)))
for rows in 1, 500:
    mask = np.arange(3000) < np.arange(rows)[:, None] + 2000
    print(hashlib.sha256(jq.ops.attention(query[:rows], key, value, mask=mask).tobytes()).digest())
"""
    one, many = (subprocess.check_output([sys.executable, "-c", program, n]) for n in ("1", "16"))
    assert one == many != b""


def test_inputs_as_users_bring_them():
    query, key, value = (x[0] for x in operands(2, 3, width=2))
    mask = [True, False, True]
    expected = jq.ops.attention(query[None], key[None], value[None], mask=np.array(mask))[0]
    given = query.tolist(), np.float64(key), value
    assert_same(jq.ops.attention(*given, mask=mask, implementation="XLA"), expected)
    assert jq.ops.attention(query[:0], key, value).shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": np.ones((3, 24))}, r"query must have the shape .* got \(3, 24\)"),
        ({"query": np.ones((2, 3, 4, 24), np.int32)}, "query must be float32"),
        ({"key": np.ones((2, 0, 2, 24))}, "key must have the shape .* some heads, keys"),
        ({"key": np.ones((2, 5, 3, 24))}, "heads that divides its 4"),
        ({"key": np.ones((2, 5, 2, 8))}, "the width of query"),
        ({"value": np.ones((2, 6, 2, 24))}, "value must have the shape of key"),
        ({"mask": np.ones((3, 5))}, "mask must be boolean, got float64"),
        ({"mask": "causal"}, "mask must be boolean"),
        ({"mask": np.ones((2, 3, 5), bool)}, r"mask must broadcast to .* got \(2, 3, 5\)"),
        ({"bias": np.ones(5, bool)}, "bias must be an array of real numbers"),
        ({"scale": [1, 2]}, "scale must be one number"),
        ({"is_causal": "yes"}, "is_causal must be True or False"),
        ({"query_seq_lengths": [1]}, r"query_seq_lengths must have the shape \(2,\)"),
        ({"local_window_size": (1, 2, 3)}, "one integer or two"),
        ({"implementation": "flash"}, "implementation must be one of"),
    ],
)
def test_bad_arguments(change, message):
    given = dict(zip(("query", "key", "value"), operands(3, 5), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        jq.ops.attention(**given | change)


def of_gpu_kernels(test):
    """Marks a test whose large shapes are chosen to reach each path of the CUDA kernels."""
    return pytest.mark.cuda(pytest.mark.slow(pytest.mark.thorough(test)))


@of_gpu_kernels
@pytest.mark.parametrize("form", [*FLOAT_DTYPES, 8, 4])
@pytest.mark.parametrize(
    ("batch", "rows", "length", "heads", "groups", "width"),
    [
        (1, 1, 77, 4, 2, 24),
        (2, 1, 2100, 6, 2, 128),
        (2, 3, 5000, 8, 2, 64),
        (9, 2, 300, 15, 5, 200),
    ],
)
def test_generating(backend, form, batch, rows, length, heads, groups, width):
    """On a GPU, these take one row or several at a time, and a cache whole or in parts."""
    is_cache = isinstance(form, int)
    query, *floats = operands(
        rows, length, heads, groups, width, np.float32 if is_cache else form, batch
    )
    given = jq.quantize_cache(floats, form) if is_cache else floats
    floats = list(map(oracle.decode, given)) if is_cache else floats
    shape, keys = (batch, heads, rows, length), np.arange(length)
    hides_all = np.arange(heads)[:, None, None] != 1
    for bias, mask in (None, keys < 70), (normal(3, *shape), (normal(4, *shape) > 0) & hides_all):
        mask = np.broadcast_to(mask, shape)
        expected, bound, _ = oracle.attention(query, *floats, 0 if bias is None else bias, mask)
        assert_within(jq.ops.attention(query, *given, bias, mask), expected, bound)
    if backend != "jnp" and not is_cache:
        expected = np.asarray(jq.ops.attention(query, *given, mask=keys < 70))
        given[0][:, 70:] = given[1][:, 70:] = np.nan
        assert_same(jq.ops.attention(query, *given, mask=keys < 70), expected)


@of_gpu_kernels
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize(
    ("rows", "length", "heads", "groups", "width", "of_values"),
    [
        (1, 208, 128, 32, 128, 128),
        (3, 201, 160, 32, 24, 64),
        (53, 208, 4, 2, 128, 72),
        (150, 333, 4, 1, 64, 64),
    ],
)
def test_floats_of_16_bits(backend, dtype, rows, length, heads, groups, width, of_values):
    """On a GPU, these run on the tensor cores, with warps that share their rows or their keys."""
    given = operands(rows, length, heads, groups, width, dtype, of_values=of_values)
    shape = 2, heads, rows, length
    every = masks(rows, length) | {"holes for each head": normal(3, *shape) > 0.5}
    for bias in None, normal(4, *shape):
        for mask in every.values():
            mask = np.broadcast_to(mask, shape)
            expected, bound, logs = oracle.attention(*given, 0 if bias is None else bias, mask)
            result, found = jq.ops.attention(*given, bias, mask, return_residual=True)
            assert_within(result, expected, bound)
            # The bound holds for the worst signs. Usually the two roundings to 16 bits are all.
            error = np.linalg.norm(np.float64(result) - expected) / np.linalg.norm(expected)
            assert error < float(jnp.finfo(dtype).eps)
            sees = mask.any(-1).transpose(0, 2, 1)
            # The logarithm has the dtype of the result.
            np.testing.assert_allclose(np.float64(found)[sees], logs[sees], 2.0**-7, 2.0**-7)
    keys = np.arange(length)
    window = (keys <= np.arange(rows)[:, None]) & (keys > np.arange(rows)[:, None] - 71)
    result = jq.ops.attention(*given, local_window_size=(70, 0))
    assert_within(result, *oracle.attention(*given, 0, window)[:2])
    if backend != "jnp":
        given[1][:, rows:] = given[2][:, rows:] = np.nan
        assert_same(jq.ops.attention(*given, local_window_size=(70, 0)), np.asarray(result))
