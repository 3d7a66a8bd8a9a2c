"""SmolLM2-135M-Instruct in plain JAX answers a prompt with weights in float, 8 and 4 bits.

With --gguf, it runs the weights of one of llama.cpp's files instead.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from texts import read_tokenizer

import jaxquant as jq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
RECIPES = {"float": None, "8 bits": jq.Recipe(), "4 bits": jq.Recipe(weights=4, block_size=32)}
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
Weights = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]  # keys and values, as (positions, key heads, width)


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int
    rotates_neighbours: bool = False  # llama.cpp pairs neighbours, where Hugging Face pairs halves.


def fetch(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def load_tokenizer(model: str) -> Any:
    return read_tokenizer(fetch(model, "tokenizer.json"))


def load(model: str) -> tuple[Weights, Config, Any]:
    given = json.loads(fetch(model, "config.json").read_bytes())
    arrays = load_file(fetch(model, "model.safetensors"))
    config = Config(*(given[name] for name in Config._fields[:-1]))
    arrays = {name: jnp.asarray(np.asarray(w, np.float32)) for name, w in arrays.items()}
    weights = {
        "embedding": arrays["model.embed_tokens.weight"],
        "norm": arrays["model.norm.weight"],
        "layers": [
            {name.split(".")[-2]: w for name, w in arrays.items() if f".layers.{i}." in name}
            for i in range(config.num_hidden_layers)
        ],
    }
    return weights, config, load_tokenizer(model)


def from_gguf(tensors: dict[str, Any], metadata: dict[str, Any]) -> tuple[Weights, Config]:
    """Arranges what `jq.gguf.load` gives for a plain Llama. The matrices stay as they are."""
    if metadata.get("general.architecture") != "llama":
        raise ValueError(
            f"the file must hold a Llama, got {metadata.get('general.architecture')!r}"
        )
    heads, rest = metadata["llama.attention.head_count"], dict(tensors)
    config = Config(
        metadata["llama.block_count"],
        heads,
        metadata.get("llama.attention.head_count_kv", heads),
        metadata["llama.embedding_length"],
        metadata["llama.attention.layer_norm_rms_epsilon"],
        metadata.get("llama.rope.freq_base", 1e4),
        metadata.get("tokenizer.ggml.eos_token_id", 2),
        rotates_neighbours=True,
    )
    weights = {
        "embedding": rest.pop("token_embd.weight"),
        "norm": rest.pop("output_norm.weight"),
        "layers": [
            {name: rest.pop(f"blk.{i}.{own}.weight") for name, own in GGUF_NAMES.items()}
            for i in range(config.num_hidden_layers)
        ],
    }
    if "output.weight" in rest:
        weights["head"] = rest.pop("output.weight")
    if rest:
        raise ValueError(f"this example has no use for the file's tensor {min(rest)!r}")
    return weights, config


def empty_cache(config: Config, length: int, dtype: Any = jnp.float32) -> Cache:
    shape = length, config.num_key_value_heads, config.hidden_size // config.num_attention_heads
    layers = range(config.num_hidden_layers)
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in layers]


def normalize(x: jax.Array, gain: jax.Array, config: Config) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return wide.astype(x.dtype) * gain


def rotate(x: jax.Array, positions: jax.Array, config: Config) -> jax.Array:
    angles = positions[:, None, None] * config.rope_theta ** -np.arange(0, 1, 2 / x.shape[-1])
    a, b = (x[..., ::2], x[..., 1::2]) if config.rotates_neighbours else jnp.split(x, 2, -1)
    cosines, sines = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1).astype(x.dtype)


def layer(
    w: Weights, x: jax.Array, start: Any, cache: Any, config: Config
) -> tuple[jax.Array, Any]:
    (keys, values), positions = cache, start + jnp.arange(len(x))
    h = normalize(x, w["input_layernorm"], config)
    q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, keys.shape[-1]) for name in "qkv")
    keys = jax.lax.dynamic_update_slice(keys, rotate(k, positions, config), (start, 0, 0))
    values = jax.lax.dynamic_update_slice(values, v, (start, 0, 0))
    mask = jnp.arange(len(keys)) <= positions[:, None]
    mixed = jax.nn.dot_product_attention(rotate(q, positions, config), keys, values, mask=mask)
    x += mixed.reshape(x.shape) @ w["o_proj"].T
    h = normalize(x, w["post_attention_layernorm"], config)
    x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    return x, (keys, values)


def forward(
    weights: Weights, tokens: jax.Array, start: Any, cache: Cache, config: Config, scored: int = 1
) -> tuple[jax.Array, Cache]:
    """Returns the logits after the last `scored` of the tokens, which stand from `start` on."""
    x, updated = weights["embedding"][tokens].astype(weights["norm"].dtype), []
    for w, own in zip(weights["layers"], cache, strict=True):
        x, own = layer(w, x, start, own, config)
        updated.append(own)
    head = weights.get("head", weights["embedding"])
    return normalize(x[-scored:], weights["norm"], config) @ head.T, updated


# It takes float weights and caches as well as quantized ones.
step = jax.jit(jq.dynamic(forward), static_argnames=("config", "scored"), donate_argnames="cache")


def generate(weights: Weights, prompt: list[int], cache: Cache, config: Config) -> Iterator[int]:
    """Yields the likeliest next token, again and again."""
    tokens, start = prompt, 0
    while True:
        logits, cache = step(weights, np.int32(tokens), start, cache, config)
        tokens, start = [int(np.asarray(logits, np.float32).argmax())], start + len(tokens)
        yield tokens[0]


def quantized(weights: Weights, config: Config, recipe: jq.Recipe) -> Weights:
    cache = empty_cache(config, 1, weights["norm"].dtype)
    return jq.quantize_weights(forward, weights, np.int32([0]), 0, cache, config, recipe=recipe)


def divergence(logits: jax.Array, others: jax.Array) -> float:
    """The mean Kullback-Leibler divergence of the other next-token distributions, in nats."""
    p, q = jax.nn.log_softmax(logits), jax.nn.log_softmax(others)
    return float((jnp.exp(p) * (p - q)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most that an answer may have")
    parser.add_argument("--model", default=MODEL, help="a Llama on Hugging Face, or a folder")
    parser.add_argument("--gguf", help="a file to run instead; --model then gives the tokenizer")
    parser.add_argument("--cache-bits", type=int, choices=(4, 8), help="of keys and values")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {arguments.tokens}")
    if arguments.gguf:
        weights, config = from_gguf(*jq.gguf.load(arguments.gguf))
        tokenizer, recipes = load_tokenizer(arguments.model), {Path(arguments.gguf).name: None}
    else:
        (weights, config, tokenizer), recipes = load(arguments.model), RECIPES
    prompt = tokenizer.encode(TEMPLATE.format(arguments.prompt)).ids

    def new_cache(recipe: jq.Recipe | None) -> Cache:
        cache = empty_cache(config, len(prompt) + arguments.tokens)
        return (
            jq.quantize_cache(cache, arguments.cache_bits)
            if (recipe or arguments.gguf) and arguments.cache_bits
            else cache
        )

    text = reference = None
    for label, recipe in recipes.items():
        held = weights if recipe is None else quantized(weights, config, recipe)
        for count in 2, arguments.tokens:  # The first round compiles.
            answer, tokens = [], generate(held, prompt, new_cache(recipe), config)
            times = [time.perf_counter()]
            while len(answer) < 2 or (len(answer) < count and answer[-1] != config.eos_token_id):
                answer.append(next(tokens))
                times.append(time.perf_counter())

        # All are compared on the prompt and on float's answer.
        text = np.int32(prompt + answer) if text is None else text
        logits, _ = step(held, text, 0, new_cache(recipe), config, len(text))
        reference = logits if reference is None else reference
        print(
            f"{label}: {sum(leaf.nbytes for leaf in jax.tree.leaves(held)) / 1e6:.0f} MB, "
            f"{len(prompt) / (times[1] - times[0]):.0f} tokens a second of the prompt and "
            f"{(len(answer) - 1) / (times[-1] - times[1]):.0f} of the answer"
            + ("" if arguments.gguf else f", divergence {divergence(reference, logits):.3f}")
            + f"\n{tokenizer.decode(answer)}\n"
        )


if __name__ == "__main__":
    main()
