"""DistilBERT's sentiment classifier in plain JAX, as an integer model and as a .tflite file.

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
from tokenizers import Tokenizer

import jaxquant as jq

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The stream and the hidden units have outliers, and so get 16 bits. Attention does with 8.
BYTES = {name: {"activations": 8} for name in ("*.?_lin", "matmul*", "softmax*")}
# What reads a normalization gets it smoothed, in 8 bits, but for the small classifier at the end.
SMOOTHED = {"layer_norm*": {"smoothing": 0.5}, "layer_norm_12": {"smoothing": None}}
RECIPE = jq.Recipe(activations=16, overrides=BYTES | SMOOTHED)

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
    tokenizer = Tokenizer.from_file(
        hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json")
    ).compile()
    texts = [f"{a} {b}{c}" for a, b, c in itertools.product(SUBJECTS, VERDICTS, ENDINGS)]
    rows = [tokenizer.encode(text).ids[:length] for text in texts]
    ids = np.int32([np.pad(row, (0, length - len(row))) for row in rows])
    return [
        {"ids": b, "mask": b != 0} for b in np.split(np.random.default_rng(0).permutation(ids), 8)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=128, choices=(16, 32, 64, 128, 256, 512))
    parser.add_argument("--output", type=Path, default=Path("distilbert.tflite"))
    arguments = parser.parse_args()
    batches = reviews(arguments.length)
    compare(distilbert, download(MODEL, "distilbert."), batches, RECIPE, arguments.output)


if __name__ == "__main__":
    main()
