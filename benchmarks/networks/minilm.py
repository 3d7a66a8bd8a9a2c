"""all-MiniLM-L6-v2, from token ids and a mask of the padding to an embedding of unit length."""

from typing import Any

import jax
import jax.numpy as jnp
from distilbert import reviews
from pretrained import download

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def fn(weights: dict[str, Any], x: dict[str, jax.Array]) -> jax.Array:
    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name: str, h: jax.Array) -> jax.Array:
        h = jax.nn.standardize(h, epsilon=1e-12)
        return h * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    h = weights["embeddings.word_embeddings.weight"][x["ids"]]
    h += weights["embeddings.token_type_embeddings.weight"][0]
    h = normalize("embeddings", h + weights["embeddings.position_embeddings.weight"][: h.shape[1]])
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        heads = (
            dense(f"{layer}.attention.self.{name}", h).reshape(*h.shape[:2], 12, 32)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*heads, mask=x["mask"][:, None, None])
        h += dense(f"{layer}.attention.output.dense", mixed.reshape(h.shape))
        h = normalize(f"{layer}.attention.output", h)
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", h), approximate=False)
        h = normalize(f"{layer}.output", h + dense(f"{layer}.output.dense", hidden))
    mask = x["mask"][..., None]
    mean = (h * mask).sum(1) / mask.sum(1)
    return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


def load() -> tuple[Any, list[Any], list[Any]]:
    """It has the vocabulary of DistilBERT, and so takes the same batches."""
    batches = reviews(128)
    return download(MODEL, ""), batches[:4], batches[4:]
