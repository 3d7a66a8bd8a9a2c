"""DistilBERT's sentiment classifier in plain JAX, as a quantized model and as a .tflite file.

It downloads distilbert-base-uncased-finetuned-sst-2-english from Hugging Face.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from pretrained import compare, download
from texts import read_tokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SUBJECTS = ["The film", "Her second novel", "This little restaurant", "The new album"]
VERDICTS = [
    "is a delight from start to finish.",
    "was dull, overlong and badly made.",
    "has its moments, though few of them last.",
    "never quite earns the praise that it got.",
    "surprised me with its warmth and wit.",
    "is fine, I suppose.",
    "left everyone in the room cold.",
    "may be the best thing that I have come across all year, and I would gladly go back to it.",
]
ENDINGS = ["", " Friends had warned me, and I went in expecting very little."]


def distilbert(weights: dict[str, Any], x: dict[str, jax.Array]) -> jax.Array:
    """From token ids and a mask of the padding, to the logits of negative and positive."""

    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name: str, h: jax.Array) -> jax.Array:
        h = jax.nn.standardize(h, epsilon=1e-12)
        return h * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    h = weights["embeddings.word_embeddings.weight"][x["ids"]]
    h += weights["embeddings.position_embeddings.weight"][: h.shape[1]]
    h = normalize("embeddings.LayerNorm", h)
    for layer in (f"transformer.layer.{i}" for i in range(6)):
        heads = (
            dense(f"{layer}.attention.{p}_lin", h).reshape(*h.shape[:2], 12, 64) for p in "qkv"
        )
        mixed = jax.nn.dot_product_attention(*heads, mask=x["mask"][:, None, None])
        h += dense(f"{layer}.attention.out_lin", mixed.reshape(h.shape))
        h = normalize(f"{layer}.sa_layer_norm", h)
        hidden = jax.nn.gelu(dense(f"{layer}.ffn.lin1", h), approximate=False)
        h = normalize(f"{layer}.output_layer_norm", h + dense(f"{layer}.ffn.lin2", hidden))
    return dense("classifier", jax.nn.relu(dense("pre_classifier", h[:, 0])))


def reviews(length: int) -> list[dict[str, np.ndarray]]:
    """Eight batches of eight short texts, padded to `length` tokens."""
    tokenizer = read_tokenizer(
        hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json")
    )
    texts = [f"{a} {b}{c}" for a, b, c in itertools.product(SUBJECTS, VERDICTS, ENDINGS)]
    rows = [tokenizer.encode(text).ids[:length] for text in texts]
    ids = np.int32([np.pad(row, (0, length - len(row))) for row in rows])
    return [
        {"ids": b, "mask": b != 0} for b in np.split(np.random.default_rng(0).permutation(ids), 8)
    ]


def load(length: int = 128) -> tuple[Any, list[Any], list[Any]]:
    """Returns the weights, the batches that calibrate, and those that judge."""
    batches = reviews(length)
    return download(MODEL, "distilbert."), batches[:4], batches[4:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=128, choices=(16, 32, 64, 128, 256, 512))
    parser.add_argument("--output", type=Path, default=Path("distilbert.tflite"))
    arguments = parser.parse_args()
    compare(distilbert, *load(arguments.length), arguments.output)


if __name__ == "__main__":
    main()
