"""`dynamic` updates a cache in place, in floats or quantized, however the update was written."""

import re

import attention_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import normal
from jax import lax
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")

L, B, S, K, H = 3, 2, 200, 2, 32
NEW = normal(1, B, 1, K, H)


def attend(keys, values, new, at):
    grouped = jnp.concatenate([new, -new], 2)
    return jax.nn.dot_product_attention(grouped, keys, values, mask=jnp.arange(S) <= at)[:, :, 1:3]


def by_slice(cache, new, at):
    return lax.dynamic_update_slice(cache, new, (0, at, 0, 0))


def one_hot(cache, at):
    return jax.nn.one_hot(at, S, dtype=cache.dtype)[:, None, None]


WRITES = {
    "a slice": by_slice,
    "an index": lambda cache, new, at: cache.at[:, at].set(new[:, 0]),
    "indices": lambda cache, new, at: cache.at[:, at + jnp.arange(1)].set(new),
    "an index for each example": lambda cache, new, at: cache.at[
        jnp.arange(B), at - jnp.arange(B)
    ].set(new[:, 0]),
    "vmap": lambda cache, new, at: jax.vmap(
        lambda c, x, i: lax.dynamic_update_slice_in_dim(c, x, i, 0)
    )(cache, new, at - jnp.arange(B)),
    "where": lambda cache, new, at: jnp.where((jnp.arange(S) == at)[:, None, None], new, cache),
    "where, for each example": lambda cache, new, at: jnp.where(
        (np.arange(S) == at - jnp.arange(B)[:, None])[..., None, None], new, cache
    ),
    "a blend": lambda cache, new, at: cache * (1 - (hot := one_hot(cache, at))) + new * hot,
    "a sum": lambda cache, new, at: cache + new * one_hot(cache, at),
}


def layer(write, keys, values, x, at):
    keys, values = write(keys, x, at), write(values, -x, at)
    return keys, values, attend(keys, values, x, at)


def in_a_list(write):
    def fn(caches, x, at):
        updated = []
        for keys, values in caches:
            keys, values, x = layer(write, keys, values, x, at)
            updated.append((keys, values))
        return updated, x

    return fn, lambda c: [tuple(c[i]) for i in range(2)]


def indexed(cache, x, at):
    for i in range(L):
        cache = cache.at[i, 0, :, at].set(x[:, 0]).at[i, 1, :, at].set(-x[:, 0])
        x = attend(cache[i, 0], cache[i, 1], x, at)
    return cache, x


def put_back(i, cache, x, at):
    keys, values, x = layer(by_slice, cache[i, 0], cache[i, 1], x, at)
    return cache.at[i, 0].set(keys).at[i, 1].set(values), x


def in_a_python_loop(cache, x, at):
    for i in range(L):
        cache, x = put_back(i, cache, x, at)
    return cache, x


def stacked_again(cache, x, at):
    updated = []
    for pair in cache:
        *pair, x = layer(WRITES["an index"], *pair, x, at)
        updated.append(jnp.stack(pair))
    return jnp.stack(updated), x


def scanned(write):
    def fn(caches, x, at):
        def step(x, pair):
            keys, values, x = layer(write, *pair, x, at)
            return x, (keys, values)

        return lax.scan(step, x, caches)[::-1]

    return fn, lambda c: (c[:, 0], c[:, 1])


def only_read(caches, x, at):
    return caches, lax.scan(lambda x, pair: (attend(*pair, x, at), None), x, caches)[0]


def in_a_while_loop(caches, x, at):
    def step(state):
        *caches, x = layer(by_slice, *state[0], *state[1:])
        return tuple(caches), x, state[2] + 1

    return lax.while_loop(lambda state: state[2] < at + 2, step, (caches, x, at))[:2]


def with_heads_joined(caches, x, at):
    caches = [lax.dynamic_update_slice(c, x.reshape(B, 1, -1), (0, at, 0)) for c in caches]
    return caches, attend(*(c.reshape(B, S, K, H) for c in caches), x, at)


def whole(cache):
    return cache


MODELS = {
    **{name: in_a_list(write) for name, write in WRITES.items()},
    "a stack, indexed": (indexed, whole),
    "a stack, put back": (in_a_python_loop, whole),
    "a stack, put back in a loop": (
        lambda cache, x, at: lax.fori_loop(0, L, lambda i, s: put_back(i, *s, at), (cache, x)),
        whole,
    ),
    "a stack, put back in a scan": (
        lambda cache, x, at: lax.scan(
            lambda state, i: (put_back(i, *state, at), None), (cache, x), jnp.arange(L)
        )[0],
        whole,
    ),
    "a stack, stacked again": (stacked_again, whole),
    "a scan": scanned(by_slice),
    "a scan with where": scanned(WRITES["where"]),
    "a scan that only reads": (only_read, scanned(None)[1]),
    "a while loop": (in_a_while_loop, lambda c: tuple(c[0])),
    "joined heads": (with_heads_joined, lambda c: list(c[0].reshape(2, B, S, -1))),
}


def compiled(fn, *given):
    return jax.jit(jq.dynamic(fn), donate_argnums=0).lower(*given).compile()


def assert_close(found, wanted, tolerance):
    for a, b in zip(
        *(jax.tree.leaves(jq.dequantize_weights(x)) for x in (found, wanted)), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float32(a), np.float32(b), 0, tolerance)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "8 bits"])
@pytest.mark.thorough
def test_nothing_of_the_size_of_a_cache_is_copied(name, kind):
    fn, arrange = MODELS[name]
    dtype = jnp.bfloat16 if kind == "bfloat16" else np.float32
    floats, new = arrange(normal(0, L, 2, B, S, K, H, dtype=dtype)), NEW.astype(dtype)
    caches = jq.quantize_cache(floats) if kind == "8 bits" else jax.device_put(floats)
    expected = jax.jit(fn)(jq.dequantize_weights(caches), new, 70)
    program = compiled(fn, caches, new, 70)
    assert program.memory_analysis().temp_size_in_bytes < B * S * K * H // 2
    assert not re.search(rf",{S},[\d,]*\d\d\]\S* (copy|fusion)\(", program.as_text())
    structure = jax.tree.structure(caches)
    found = program(jax.tree.map(jnp.copy, caches), new, 70)
    assert jax.tree.structure(found[0]) == structure
    # The numbers reach about 5. These are a few roundings of such a number in each type.
    assert_close(found, expected, {"float32": 1e-5, "bfloat16": 0.1, "8 bits": 0.06}[kind])


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_exact_even_outside_the_cache(backend, name):
    cache, write = normal(0, B, S, K, H), WRITES[name]
    ours, theirs = jax.jit(jq.dynamic(write)), jax.jit(write)
    for at in 0, 7, S - 1, S, 2**30, -1, -S - 5:
        assert_same(ours(cache, NEW, at), theirs(cache, NEW, at))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (1, 0, 0)])
def test_writes_under_vmap_and_grad(backend, axes):
    given = [normal(0, B, S, K, H), NEW, np.int32(9)]
    given = [
        x if axis is None else np.stack([x, x + 1, x * 2], axis)
        for x, axis in zip(given, axes, strict=True)
    ]

    def results(write):
        def loss(*given):
            return (updated := jax.vmap(write, axes)(*given))[:, :, 8:11].clip(0).sum(), updated

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*given)

    jax.tree.map(assert_same, results(jq.dynamic(by_slice)), results(by_slice))


def reads_the_old_layer(cache, new, at):
    old = cache[1]
    return cache.at[1].set(by_slice(old, new, at)), old * 2


def writes_a_layer_twice(cache, new, at):
    first, second = by_slice(cache[0], new, at), by_slice(cache[0], new, at + 1)
    return cache.at[0].set(first).at[0].set(second)


def overwrites_a_write(cache, new, at):
    taken = cache[at % L]
    return cache.at[2, :, 0].set(1).at[at % L].set(by_slice(taken, new, at))


NEAR_MISSES = {
    "the old layer is read": reads_the_old_layer,
    "a layer is written twice": writes_a_layer_twice,
    "a write is overwritten": overwrites_a_write,
    "another layer is replaced": lambda c, new, at: c.at[0].set(by_slice(c[1], new, at)),
    "the old stack is returned too": lambda c, new, at: (c.at[1].set(by_slice(c[1], new, at)), c),
    "the layers change places": lambda c, new, at: jnp.stack(
        [by_slice(x, new, at) for x in c][::-1]
    ),
    "a layer is not put back": lambda c, new, at: (
        by_slice(c[0], new, at),
        c.at[1].set(by_slice(c[1], new, at)),
    ),
    "the other rows decay": lambda c, new, at: c * (0.5 - one_hot(c, at)) + new * one_hot(c, at),
    "all other rows are replaced": lambda c, new, at: jnp.where(one_hot(c, at) > 0, c, new),
    "several rows are replaced": lambda c, new, at: jnp.where(
        (jnp.arange(S) // 2 == at)[:, None, None], new, c
    ),
    "a function is applied": lambda c, new, at: c.at[1].apply(jnp.abs),
    "a layer out of range": lambda c, new, at: c.at[at].set(by_slice(c[at], new, at)),
    "a known layer out of range": lambda c, new, at: c.at[7].set(by_slice(c[7], new, at)),
    "indices that only look alike": lambda c, new, at: c.at[jnp.int32(at / 3 * (at / 3))].set(
        by_slice(c[jnp.int32(at / 3) * jnp.int32(at / 3)], new, at)
    ),
    "repeated positions": lambda c, new, at: jnp.where(
        (jnp.arange(S // 2).repeat(2) == at)[:, None, None], new, c
    ),
    "two positions": lambda c, new, at: c + one_hot(c, at) + one_hot(c, at + 1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_exact(name):
    fn, cache = NEAR_MISSES[name], normal(0, L, B, S, K, H)
    found = compiled(fn, cache, NEW, 5)(jnp.asarray(cache.copy()), NEW, 5)
    jax.tree.map(assert_same, found, jax.jit(fn)(cache, NEW, 5))


def reads_its_write(i, cache, total):
    updated = by_slice(cache[i], NEW, 5)
    return cache.at[i].set(updated), total + updated[:, 5]


def clamps_then_drops(i, cache, total):
    cache = lax.dynamic_update_index_in_dim(cache, by_slice(cache[i], NEW, 5), i, 0)
    return cache.at[i].set(by_slice(cache[i], NEW, 6)), total


def scan_over(indices, state):
    return lax.scan(lambda state, i: (reads_its_write(i, *state), None), state, indices)[0]


LAYER_INDICES = {
    "an argument": reads_its_write,
    "only written": lambda i, cache, _: cache.at[i].set(by_slice(cache[i], NEW, 5)),
    "clamped and then dropped": clamps_then_drops,
    "a counter": lambda _, *state: lax.fori_loop(
        0, L + 1, lambda i, state: reads_its_write(i, *state), state
    ),
    "scanned over": lambda _, *state: scan_over(jnp.arange(1, L + 1), state),
}


@pytest.mark.parametrize("name", LAYER_INDICES)
def test_a_layer_index_out_of_range_does_what_it_does_in_jax(name):
    ours, theirs = jax.jit(jq.dynamic(LAYER_INDICES[name])), jax.jit(LAYER_INDICES[name])
    state = normal(0, L, B, S, K, H), np.zeros((B, K, H), np.float32)
    for i in 1, -1, L, -L - 2:
        jax.tree.map(assert_same, ours(i, *state), theirs(i, *state))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "write",
    [
        by_slice,
        lambda c, new, at: jnp.concatenate([c, new], 1),
        lambda c, new, at: jnp.roll(c, -1, 1).at[:, -1:].set(new),
        lambda c, new, at: lax.cond(at > 0, by_slice, lambda c, *_: c * 0, c, new, at),
        lambda c, new, at: by_slice(c, new, at)[jnp.array([1, 0])],
        lambda c, new, at: jnp.where((jnp.arange(S) // 2 == at)[:, None, None], new, c),
        lambda c, new, at: c.at[:, at].add(new[:, 0]),
        lambda c, new, at: c + jnp.einsum("ts,btkh->bskh", jax.nn.one_hot(at[None], S), new),
        lambda c, new, at: (
            jnp.pad(c, [(0, 0), (0, 3), (0, 0), (0, 0)]).repeat(2, 0)[1:].at[:B, at].set(new[:, 0])
        ),
        lambda c, new, at: lax.optimization_barrier(jax.device_put(by_slice(c, new, at))),
        lambda c, new, at: jax.checkpoint(lambda c: jnp.concatenate([c, new], 1))(c).swapaxes(0, 1),
    ],
    ids=[
        "a slice",
        "growing",
        "rolling",
        "cond",
        "beams",
        "where",
        "adding",
        "einsum",
        "padded",
        "barriers",
        "checkpoint",
    ],
)
@pytest.mark.thorough
def test_a_write_leaves_the_other_codes_alone(write, bits):
    cache = jq.quantize_cache(normal(0, B, S, K, H), bits)
    floats, updated = np.asarray(cache), jax.jit(jq.dynamic(write))(cache, NEW, 5)
    expected = jq.quantize_cache(jax.jit(write)(floats, NEW, 5), bits)
    assert (type(updated), updated.bits) == (type(cache), bits)
    assert_same(oracle.decode(updated), oracle.decode(expected))
    rows = [
        set(map(bytes, np.asarray(x.blocks).reshape(-1, x.blocks.shape[-1])))
        for x in (cache, updated)
    ]
    assert len(rows[1] - rows[0]) <= B * K + 1  # Padding adds the row of zeros.
