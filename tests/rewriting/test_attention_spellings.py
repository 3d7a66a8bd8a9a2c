"""`dynamic` gives attention to its kernel in any spelling, and leaves near misses as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import normal

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")

B, T, S, N, K, H = 2, 5, 12, 4, 2, 8
MASK = normal(3, B, 1, T, S) > -0.3
MASK[1, 0, 2] = False  # One query sees no key.
GIVEN = normal(0, B, T, N, H), normal(1, B, S, K, H), normal(2, B, S, K, H), MASK
BIAS, LOWEST = normal(4, N, T, S), np.finfo(np.float32).min


def scores(q, k):
    return jnp.einsum("btnh,bsnh->bnts", q, k.repeat(N // K, 2))


def mixed(weights, v):
    return jnp.einsum("bnts,bsnh->btnh", weights, v.repeat(N // K, 2))


def with_scores(change):
    return lambda q, k, v, m: mixed(jax.nn.softmax(change(scores(q, k), m)), v)


def with_softmax(softmax):
    return lambda q, k, v, m: mixed(softmax(scores(q, k), m), v)


def heads_first(q, k, v, m):
    def repeated(x):
        return jnp.broadcast_to(x[:, :, None], (B, K, N // K, S, H)).reshape(B, N, S, H)

    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    s = q @ repeated(k).swapaxes(-1, -2) / jnp.sqrt(H) + jnp.where(m, 0, LOWEST)
    return (jax.nn.softmax(s) @ repeated(v)).transpose(0, 2, 1, 3).reshape(B, T, -1)


def grouped(q, k, v, m):
    s = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, T, K, -1, H), k).reshape(B, T, N, S)
    weights = jax.nn.softmax(jnp.where(m.swapaxes(1, 2), jnp.tanh(s / 3) * 3, -2.3819763e38))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(B, T, K, -1, S), v)


def divided_late(q, k, v, m):
    s = scores(q, k)
    shares = jnp.exp(s - s.max(-1, keepdims=True))
    return mixed(shares, v) / shares.sum(-1).swapaxes(1, 2)[..., None]


def keys_first(q, k, v, m):
    def head(q, k, v):
        return v.T @ jax.nn.softmax(k @ q.T, 0)

    return jax.vmap(jax.vmap(head, 1))(q[:, :, :K], k, v)


def over_an_image(q, k, v, m):
    k, v = (x.reshape(B, 3, 4, K, H) for x in (k, v))
    s = jnp.einsum("btnh,byxnh->bntyx", q[:, :, :K], k) + BIAS[0, 0, :4]
    return jnp.einsum("bntyx,byxnh->btnh", jax.nn.softmax(s, (-2, -1)), v)


def by_hand(s, m):
    shares = jnp.exp(s)
    return shares * (1 / shares.sum(-1, keepdims=True))


def in_a_scan(q, k, v, m):
    step = jax.checkpoint(lambda q, kv: (jax.nn.dot_product_attention(q, *kv, mask=m), None))
    return jax.lax.scan(step, q, (jnp.stack([k, v]), jnp.stack([v, k])))[0]


SPELLINGS = {
    "JAX": lambda q, k, v, m: jax.nn.dot_product_attention(q, k, v, BIAS, m),
    "JAX's options": lambda q, k, v, m: jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=2, key_value_seq_lengths=np.int32([3, 9])
    ),
    "JAX, for one query": lambda q, k, v, m: jax.nn.dot_product_attention(
        q[0, :1], k[0, :, :1], v[0, :, :1], mask=m[0, 0, 0]
    ),
    "heads first": heads_first,
    "grouped, with a cap": grouped,
    "divided late": divided_late,
    "keys first": keys_first,
    "over an image": over_an_image,
    "in a scan": in_a_scan,
    "tiled heads": lambda q, k, v, m: mixed(
        jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, jnp.tile(k, (1, 1, 2, 1)))), v
    ),
    "minus infinity": with_scores(lambda s, m: jnp.where(m, s, -jnp.inf)),
    "an inverted mask": with_scores(lambda s, m: jnp.where(~m, -1e4, s)),
    "a mask of numbers": with_scores(lambda s, m: s - (1.0 - m) * 1e30),
    "scaled last": with_scores(lambda s, m: jnp.where(m, s + BIAS, -1e9) * 0.3),
    "a scale for each head": with_scores(lambda s, m: s * jnp.exp(BIAS[:, :1, :1])),
    "a bias after the mask": with_scores(lambda s, m: jnp.where(m, s, -1e30) + BIAS),
    "two masks": with_scores(lambda s, m: jnp.where(BIAS < 1, jnp.where(m, s, -1e30), LOWEST)),
    "softmax with where": with_softmax(lambda s, m: jax.nn.softmax(s, where=m)),
    "masked twice": with_softmax(lambda s, m: jax.nn.softmax(jnp.where(m, s, -1e30), where=m)),
    "by log_softmax": with_softmax(lambda s, m: jnp.exp(jax.nn.log_softmax(s))),
    "by logsumexp": with_softmax(lambda s, m: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))),
    "without a shift": with_softmax(by_hand),
}


def with_total(total):
    return with_softmax(lambda s, m: jnp.exp(s) / total(s).sum(-1, keepdims=True))


def returns_weights(q, k, v, m):
    weights = jax.nn.softmax(scores(q, k))
    return mixed(weights, v), weights


def transposed_total(q, k, v, m):
    shares = jnp.exp(q[0, :, 0] @ k[0, :T, 0].T)
    return shares / shares.sum(-1) @ v[0, :T, 0]


NEAR_MISSES = {
    "over the queries": with_softmax(lambda s, m: jax.nn.softmax(s, -2)),
    "over heads too": with_softmax(lambda s, m: jax.nn.softmax(s, (1, 3))),
    "over groups of keys": with_softmax(
        lambda s, m: jax.nn.softmax(s.reshape(B, N, T, 3, 4)).reshape(s.shape)
    ),
    "a sigmoid": with_softmax(lambda s, m: jax.nn.sigmoid(s)),
    "logarithms": with_softmax(lambda s, m: jax.nn.log_softmax(s)),
    "no total": with_softmax(lambda s, m: jnp.exp(s - s.max(-1, keepdims=True))),
    "one more in the total": with_total(lambda s: jnp.exp(s) + 1),
    "the total of other scores": with_total(lambda s: jnp.exp(2 * s)),
    "the total of shifted scores": with_total(lambda s: jnp.exp(s - s.max(-1, keepdims=True))),
    "a transposed total": transposed_total,
    "a mask after the softmax": with_softmax(lambda s, m: jnp.where(m, jax.nn.softmax(s), 0)),
    "another mask afterwards": with_softmax(
        lambda s, m: jnp.where(BIAS > 0, jax.nn.softmax(s, where=m), 0)
    ),
    "dropout": with_softmax(lambda s, m: jax.nn.softmax(s) * m * 2),
    "talking heads": with_scores(lambda s, m: jnp.einsum("bnts,nm->bmts", s, BIAS[:, :N, 0])),
    "a mask that gives zeros": with_scores(lambda s, m: jnp.where(m, s, 0)),
    "a mask that is negated": with_scores(lambda s, m: jnp.where(m, s, -1e4) * -1.0),
    "a cap after the mask": with_scores(lambda s, m: jnp.tanh(jnp.where(m, s, -1e9))),
    "a cap after the bias": with_scores(lambda s, m: jnp.tanh(s + BIAS)),
    "a scale for each key": with_scores(lambda s, m: s * BIAS[0, 0]),
    "a mask from the scores": with_scores(lambda s, m: jnp.where(s > -1, s, -1e9)),
    "clipped scores": with_scores(lambda s, m: s.clip(-1, 1)),
    "scores without a gradient": with_scores(lambda s, m: jax.lax.stop_gradient(s)),
    "scores in 8 bits": with_scores(lambda s, m: s.astype(jnp.float8_e4m3fn).astype(s.dtype)),
    "the weights are returned": returns_weights,
}


def calls(fn, *given):
    """Counts the kernel's calls, and the products that are left."""
    text = jax.jit(jq.dynamic(fn)).lower(*given).as_text()
    return text.count("@jaxquant_attention"), text.count("stablehlo.dot_general")


def assert_close(found, wanted, tolerance=2e-5):
    """By default both sides round scores of up to about 20, and then sum values of about 1."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float32(a), np.float32(b), tolerance, tolerance)


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_recognised(name):
    fn = SPELLINGS[name]
    assert calls(fn, *GIVEN) == (1, 0)
    assert_close(jax.jit(jq.dynamic(fn))(*GIVEN), jax.jit(fn)(*GIVEN))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_runs_as_written(name):
    fn = NEAR_MISSES[name]
    assert calls(fn, *GIVEN)[0] == 0
    assert_close(jax.jit(jq.dynamic(fn))(*GIVEN), jax.jit(fn)(*GIVEN), 0)


@pytest.mark.parametrize(
    "name", ["JAX", "heads first", "grouped, with a cap", "softmax with where"]
)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.thorough
def test_on_each_back_end_with_vmap_and_gradients(backend, name, rows):
    def loss(fn):
        def of(q, k, v):
            return jnp.sin(jax.vmap(fn, (0, None, None, None))(q, k, v, MASK)).sum()

        return jax.jit(jax.value_and_grad(of, (0, 1, 2)))(normal(5, rows, B, T, N, H), *GIVEN[1:3])

    # A gradient sums the errors of all queries.
    assert_close(loss(jq.dynamic(SPELLINGS[name])), loss(SPELLINGS[name]), 2e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits(dtype):
    given, fn = (*(x.astype(dtype) for x in GIVEN[:3]), MASK), SPELLINGS["JAX"]
    assert calls(fn, *given) == (1, 0)
    exact = fn(*map(np.float32, given[:3]), MASK).astype(dtype)
    # The kernel computes in float32, and so differs by at most one last place.
    assert_close(jq.dynamic(fn)(*given), exact, float(jnp.finfo(dtype).eps))


def test_a_users_own_derivative_of_the_softmax_is_kept():
    @jax.custom_jvp
    def softmax(x):
        return jax.nn.softmax(x)

    softmax.defjvp(lambda primals, tangents: (softmax(*primals), tangents[0]))
    assert calls(with_softmax(lambda s, m: softmax(s)), *GIVEN)[0] == 0


def test_a_softmax_between_two_weights_is_no_attention():
    def fn(w, x):
        return jax.nn.softmax(x @ w["keys"].T) @ w["values"]

    x, weights = normal(0, 3, 64), {"keys": normal(1, 64, 64), "values": normal(2, 64, 64)}
    small = jq.quantize_weights(fn, weights, x)
    assert calls(fn, small, x) == (0, 0)


def test_an_input_that_the_function_closes_over():
    def fn(w):
        x = jnp.asarray(GIVEN[1]).reshape(B, S, -1)
        return jax.nn.dot_product_attention(*((x @ own).reshape(B, S, K, H) for own in w))

    small = jq.quantize_weights(fn, [normal(i, K * H, K * H) for i in range(3)])
    assert calls(fn, small) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "devices", "count"),
    [("Explicit", 1, 1), ("Auto", 1, 1), ("Auto", 2, 0), ("Explicit", 2, 0), ("Manual", 2, 1)],
)
@pytest.mark.thorough
def test_on_a_mesh(kind, devices, count):
    def fn(q, k, v, m):
        def step(q, k):
            k = jax.lax.dynamic_update_slice(k, q[:, :1, :K], (0, 1, 0, 0))
            return jax.nn.dot_product_attention(q, k, v, mask=m), k

        return jax.lax.scan(step, q, k[None].repeat(2, 0))[0]

    expected, split = jax.jit(fn)(*GIVEN), jax.P("x")
    types = (jax.sharding.AxisType["Auto" if kind == "Manual" else kind],)
    with jax.set_mesh(
        jax.make_mesh((devices,), ("x",), types, devices=jax.devices("cpu")[:devices])
    ):
        fn = jax.shard_map(fn, in_specs=split, out_specs=split) if kind == "Manual" else fn
        given = jax.device_put(GIVEN, split)
        assert calls(fn, *given)[0] == count
        assert_close(jax.jit(jq.dynamic(fn))(*given), expected)


def test_symbolic_shapes_run_as_written():
    def fn(q, k, v):
        return jax.lax.scan(lambda q, k: (jax.nn.dot_product_attention(q, k, v[0]), q), q[0], k)[0]

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in GIVEN[:3])
    exported = jax.export.export(jax.jit(jq.dynamic(fn)))(*shapes)
    assert_close(exported.call(*GIVEN[:3]), fn(*GIVEN[:3]))


def test_rotary_angles_are_computed_once():
    def fn(q, k, v, start):
        for _ in range(3):
            q = jax.nn.dot_product_attention(q * jnp.cos(start + jnp.arange(H * 1.0)), k, v)
        return q

    program = jax.jit(jq.dynamic(fn)).lower(*GIVEN[:3], 1.0).compile()
    assert program.as_text().count(" cosine(") == 1
    assert_close(program(*GIVEN[:3], 1.0), fn(*GIVEN[:3], 1.0))


def test_the_exact_gelu_of_a_transformer_takes_erf():
    def fn(w, q, k, v):
        hidden = jax.nn.gelu(jax.nn.dot_product_attention(q, k, v), approximate=False)
        return hidden @ w, jax.scipy.special.erfc(q + 6)

    small = jq.quantize_weights(fn, 127 * np.eye(H, dtype=np.float32), *GIVEN[:3])
    words = str(jax.make_jaxpr(jq.dynamic(fn))(small, *GIVEN[:3])).split()
    assert (words.count("erf"), words.count("erfc")) == (1, 1)
    found, expected = jax.jit(jq.dynamic(fn))(small, *GIVEN[:3]), jax.jit(fn)(np.eye(H), *GIVEN[:3])
    assert_close(found[0] / 127, expected[0], 0.02)  # Rows of up to 3 are rounded to 8 bits.
    assert_close(found[1], expected[1], 0)


def flax_linen(x, mask):
    from flax import linen

    layer = linen.MultiHeadDotProductAttention(N)
    weights = layer.init(jax.random.key(0), x)
    return lambda x, mask: layer.apply(weights, x, mask=mask[:, None])


def flax_nnx(x, mask):
    from flax import nnx

    layer = nnx.MultiHeadAttention(N, x.shape[-1], decode=False, rngs=nnx.Rngs(0))
    return lambda x, mask: layer(x, mask=mask[:, None])


def equinox(x, mask):
    import equinox

    layer = equinox.nn.MultiheadAttention(N, x.shape[-1], key=jax.random.key(0))
    return jax.vmap(lambda x, mask: layer(x, x, x, mask))


def keras_layer(name, *sizes, **options):
    def build(x, mask):
        import keras

        layer = getattr(keras.layers, name)(*sizes, **options)
        layer.build(x.shape, x.shape)
        return lambda x, mask: layer(x, x, attention_mask=mask, use_causal_mask=True)

    return build


FRAMEWORKS = {
    "linen": flax_linen,
    "NNX": flax_nnx,
    "Equinox": equinox,
    "Keras": keras_layer("MultiHeadAttention", N, H),
    "Keras with dropout": keras_layer("MultiHeadAttention", N, H, dropout=0.1),
    "Keras in groups": keras_layer("GroupQueryAttention", H, N, K, dropout=0.1),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_layers_of_other_libraries(name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    given = normal(0, B, T, N * H), MASK[:, 0, :, :T]
    fn = FRAMEWORKS[name](*given)
    assert calls(fn, *given)[0] == 1
    assert_close(jax.jit(jq.dynamic(fn))(*given), jax.jit(fn)(*given))
