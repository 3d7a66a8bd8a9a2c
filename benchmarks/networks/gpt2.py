"""GPT-2, from one sequence of tokens to the logits of each next token."""

from typing import Any

import jax
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from texts import read_tokenizer

MODEL, LAYERS, HEADS = "openai-community/gpt2", 12, 12


def fn(weights: dict[str, Any], tokens: jax.Array) -> jax.Array:
    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name: str, h: jax.Array) -> jax.Array:
        return jax.nn.standardize(h) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    h = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{i}" for i in range(LAYERS)):
        fused = dense(f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", h))
        heads = fused.reshape(len(h), 3, HEADS, -1).swapaxes(0, 1)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
        h += dense(f"{layer}.attn.c_proj", mixed.reshape(h.shape))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", h)))
        h += dense(f"{layer}.mlp.c_proj", hidden)
    return normalize("ln_f", h) @ weights["wte.weight"].T


def load() -> tuple[Any, dict[str, Any], Any]:
    """Returns the function, its weights without the file's attention masks, and the tokenizer."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: w for name, w in stored.items() if not name.endswith(".attn.bias")}
    return fn, weights, read_tokenizer(hf_hub_download(MODEL, "tokenizer.json"))
