"""Embeddings, masks and normalizations, however they are written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from litert import TARGETS
from networks import calibrate, check_everywhere, converted, decibels, kernel, kinds, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W = {"q": kernel(8, 8), "k": kernel(8, 8, seed=1), "table": jnp.asarray(normal(50, 8))}
W |= {"gain": 1 + normal(8, spread=0.3), "offset": normal(8, seed=1), "places": normal(6, 6)}
X, CAUSAL = normal(16, 6, 8), np.tril(np.ones((6, 6), bool))
KEPT = np.arange(6) <= np.arange(16)[:, None] % 6
IDS = np.random.default_rng(0).integers(1, 50, (16, 6), np.int32) * KEPT


def computing(model):
    return [kind for kind in kinds(model) if kind not in ("plain", "transpose")]


EMBEDDINGS = {
    "indexed": lambda w, ids: w["table"][ids - 9],
    "taken": lambda w, ids: jnp.take(w["table"], ids, 0) * 8**0.5 + w["offset"],
    "16-bit ids": lambda w, ids: jnp.take(w["table"], ids, 0),
    "filled": lambda w, ids: w["table"].at[2 * ids - 60].get(mode="fill", fill_value=1),
    "columns": lambda w, ids: jnp.take(w["table"].T, ids, 1).transpose(1, 2, 0),
    "one at a time": lambda w, ids: jax.vmap(
        jax.vmap(lambda i: lax.dynamic_index_in_dim(w["table"], i))
    )(ids),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding(name, tmp_path):
    ids = np.int16(IDS - 9) if name == "16-bit ids" else IDS
    model = check_everywhere(EMBEDDINGS[name], W, ids, tmp_path, least_decibels=35)
    assert computing(model) == ["embedding"]
    assert model.nbytes < 500


def test_an_embedding_holds_the_rows_that_calibration_never_saw():
    w = {"table": W["table"].at[49].multiply(3)}
    fn = EMBEDDINGS["indexed"]
    model = jq.convert(fn, calibrate(fn, w, IDS % 20 + 9), w, IDS)
    assert decibels(model(0 * IDS + 58).dequantize(), fn(w, 0 * IDS + 58)) > 35


def attention(weighted):
    def fn(w, x):
        scores = jnp.einsum("bik,bjk->bij", x["h"] @ w["q"], x["h"] @ w["k"]) / 8**0.5
        return weighted(w, scores, x["mask"][:, None])

    return fn


MASKS = {
    "where": lambda w, s, m: nn.softmax(jnp.where(m & CAUSAL, s, np.finfo(np.float32).min)),
    "where not": lambda w, s, m: nn.softmax(jnp.where(~m, -np.inf, s) * 2),
    "constant": lambda w, s, m: nn.softmax(jnp.where(CAUSAL, s, -1e4)),
    "added": lambda w, s, m: nn.softmax(s + w["places"] + (1.0 - m) * -1e4),
    "subtracted": lambda w, s, m: nn.softmax(s - 1e9 * ~CAUSAL),
    "on another axis": lambda w, s, m: nn.softmax(jnp.where(m, s, -1e9).swapaxes(1, 2), 1).swapaxes(
        1, 2
    ),
    "as an argument": lambda w, s, m: nn.softmax(s, where=m),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", MASKS)
def test_a_masked_place_gets_zero(name, tmp_path):
    fn, x = attention(MASKS[name]), {"h": X, "mask": KEPT}
    model = check_everywhere(fn, W, x, tmp_path, least_decibels=28, steps=1)
    assert computing(model)[:4] == ["dense", "dense", "matmul", "softmax"]
    is_masked = np.asarray(fn(W, x)) == 0
    assert is_masked.mean() > 0.3
    assert not model(x).dequantize()[is_masked].any()


@pytest.mark.thorough
def test_a_row_that_is_all_masked_is_as_in_the_function():
    x = {"h": X, "mask": KEPT & (np.arange(16) > 0)[:, None]}
    for name in "where", "added", "as an argument":
        fn = attention(MASKS[name])
        np.testing.assert_allclose(converted(fn, W, x)[1][0], fn(W, x)[0], atol=0.03)


@pytest.mark.thorough
def test_an_input_that_is_added_is_a_mask_only_if_it_looks_like_one():
    fn = attention(lambda w, s, prior: nn.softmax(s + prior))
    assert "add" in kinds(converted(fn, W, {"h": X, "mask": X[..., 0]})[0])
    x = {"h": X, "mask": np.float32(np.where(KEPT, 0, -1e9))}
    model = jq.convert(fn, calibrate(fn, W, x | {"mask": 0 * x["mask"]}, strict=True), W, x)
    assert decibels(model(x).dequantize(), fn(W, x)) > 20


@pytest.mark.thorough
@pytest.mark.parametrize(
    "pick",
    [
        lambda h, n: jnp.take_along_axis(h, n[:, None, None] - 1, 1),
        lambda h, n: h[jnp.arange(len(h)), n - 1],
    ],
    ids=range(2),
)
def test_the_last_token(pick, tmp_path):
    def fn(w, x):
        return pick(x["h"] @ w["q"], x["mask"].sum(1))

    model = check_everywhere(fn, W, {"h": X, "mask": KEPT}, tmp_path, least_decibels=30)
    assert min(row.snr for row in jq.report(fn, model, W, {"h": X, "mask": KEPT})) > 30


def centred(x):
    return x - x.mean(-1, keepdims=True)


NORMS = {
    "standardize": (lambda w, x: nn.standardize(x) * w["gain"] + w["offset"], "layer_norm"),
    "by var": (lambda w, x: centred(x) / jnp.sqrt(x.var(-1, keepdims=True) + 0.3), "layer_norm"),
    "by std": (
        lambda w, x: w["gain"] * centred(x) / (x.std(-1, ddof=1, keepdims=True) + 0.5),
        "layer_norm",
    ),
    "over two axes": (lambda w, x: nn.standardize(x, (1, 2)) * w["gain"], "layer_norm"),
    "over the tokens": (lambda w, x: nn.standardize(x, 1), "layer_norm"),
    "rms": (
        lambda w, x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + w["gain"]),
        "rms_norm",
    ),
    "unit length": (lambda w, x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), "rms_norm"),
    "log softmax": (lambda w, x: nn.log_softmax(x / 2), "log_softmax"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", NORMS)
def test_a_normalization(name, bits, target, tmp_path):
    (fn, kind), least = NORMS[name], 35 if bits == 8 else 75
    model = check_everywhere(fn, W, X + 0.5, tmp_path, target, least, steps=1, activations=bits)
    assert computing(model) == [kind]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x / jnp.sqrt(x.var(-1, keepdims=True) + 0.1),
        lambda w, x: x * lax.rsqrt(jnp.maximum((x * x).mean(-1, keepdims=True), 0.5)),
        lambda w, x: centred(x) * lax.rsqrt((x**4).mean(-1, keepdims=True)),
        lambda w, x: x * lax.rsqrt((x * x * w["gain"]).mean(-1, keepdims=True)),
    ],
    ids=range(4),
)
def test_what_only_looks_like_a_normalization(fn):
    model, found = converted(fn, W, X + 0.5)
    assert "float" in kinds(model)
    assert decibels(found, fn(W, X + 0.5)) > 25


def encoder(w, ids):
    mask = ids > 0
    h = nn.standardize(w["table"][ids]) * w["gain"] + w["offset"]
    heads = [(h @ w[name]).reshape(-1, 6, 2, 4) for name in "qk"]
    mixed = nn.dot_product_attention(*heads, heads[0], mask=mask[:, None, None], is_causal=True)
    h = nn.standardize(h + mixed.reshape(h.shape))
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdims=True) @ w["k"]


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_an_encoder(target, tmp_path):
    model = check_everywhere(encoder, W, IDS, tmp_path, target, least_decibels=25, steps=2)
    jq.save(model, tmp_path / "model.safetensors")
    assert_same(jax.vmap(jq.load(tmp_path / "model.safetensors"))(IDS).values, model(IDS).values)
    assert min(row.snr for row in jq.report(encoder, model, W, IDS)) > 20
    with pytest.raises(ValueError, match="length of 6 on axis 1.*jaxquant.dynamic"):
        model(IDS[:, :5])


@pytest.mark.thorough
def test_an_encoder_trains():
    simulated = jq.simulate(encoder, calibrate(encoder, W, IDS))
    found, expected = (
        jax.grad(lambda w, f=f: jnp.sin(f(w, IDS)).sum())(W) for f in (simulated, encoder)
    )
    assert min(decibels(found[name], expected[name]) for name in ("table", "gain", "q")) > 12
