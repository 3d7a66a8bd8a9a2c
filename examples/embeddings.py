"""Sentence embeddings from all-MiniLM-L6-v2 in plain JAX, in float and with 8-bit weights."""

import argparse
import json
import statistics
import timeit
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from texts import read_tokenizer

import jaxquant as jq

SENTENCES = [
    "The train to the coast leaves at seven and stops twice on the way.",
    "A small network can recognize spoken words on a microcontroller.",
    "She planted tomatoes, beans and basil along the southern wall.",
    "Integers take a quarter of the memory that floats do.",
    "Heavy rain is expected over the hills by tomorrow evening.",
    "The committee put off its vote until the figures were checked.",
    "Whisk the eggs with sugar until the mixture turns pale.",
    "Our goalkeeper saved two penalties in the second half.",
]
Weights = dict[str, Any]


def load(model: str) -> tuple[Weights, dict[str, Any], Any]:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    arrays, unused = load_file(folder / files[1]), ("pooler", "embeddings.position_ids")
    weights = {name: array for name, array in arrays.items() if not name.startswith(unused)}
    return weights, json.loads((folder / files[0]).read_bytes()), read_tokenizer(folder / files[2])


def embed(
    weights: Weights, tokens: jax.Array, mask: jax.Array, config: dict[str, Any]
) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalize(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = (
        weights["embeddings.word_embeddings.weight"][tokens]
        + weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
        + weights["embeddings.token_type_embeddings.weight"][0]
    )
    x = normalize("embeddings", x).reshape(tokens.size, -1)
    for layer in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        heads = (
            dense(f"{layer}.attention.self.{part}", x).reshape(
                *tokens.shape, config["num_attention_heads"], -1
            )
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None]).reshape(x.shape)
        name = f"{layer}.attention.output"
        x = normalize(name, x + dense(f"{name}.dense", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = normalize(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    total = x.reshape(*tokens.shape, -1).sum(1, where=mask[..., None])
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a BERT model on Hugging Face, or a folder",
    )
    arguments = parser.parse_args()
    weights, config, tokenizer = load(arguments.model)
    rows = [tokenizer.encode(sentence).ids for sentence in arguments.sentences]
    tokens = jnp.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    mask = jnp.array([np.arange(tokens.shape[1]) < len(row) for row in rows])
    small = jq.quantize_weights(embed, weights, tokens, mask, config)
    run = jax.jit(jq.dynamic(lambda weights, tokens, mask: embed(weights, tokens, mask, config)))

    print(f"{len(tokens)} sentences of up to {tokens.shape[1]} tokens, back end {jq.backends()[0]}")
    results = []
    for label, held in jax.device_put({"float32": weights, "int8": small}).items():
        results.append(np.asarray(run(held, tokens, mask)))
        times = timeit.repeat(lambda w=held: np.asarray(run(w, tokens, mask)), number=1, repeat=21)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(held)) / 1e6
        print(f"{label:8} {statistics.median(times) * 1e3:6.1f} ms {size:5.1f} MB")
    cosines = (results[0] * results[1]).sum(-1)
    print(f"cosine similarity to float32: mean {cosines.mean():.4f}, lowest {cosines.min():.4f}")


if __name__ == "__main__":
    main()
