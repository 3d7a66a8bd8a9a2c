"""SmolLM2-135M-Instruct in plain JAX answers a prompt with weights in float, 8 and 4 bits."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jaxquant as jq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
RECIPES = {"float": None, "8 bits": jq.Recipe(), "4 bits": jq.Recipe(weights=4, block_size=32)}
Weights = dict[str, Any]
# Values lie as (layers, key heads, positions, width). Keys have the last two axes swapped, or else
# XLA would transpose them all for each token.
Cache = tuple[jax.Array, jax.Array]


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


def load(model: str) -> tuple[Weights, Config, Any]:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    given, arrays = json.loads((folder / files[0]).read_bytes()), load_file(folder / files[1])
    config = Config(*(given[name] for name in Config._fields))
    # Stacked, the layers compile once, and a call passes a dozen arrays instead of hundreds.
    first, layers = "model.layers.0.", range(config.num_hidden_layers)
    names = [name.removeprefix(first) for name in arrays if name.startswith(first)]
    weights = {
        "embedding": arrays["model.embed_tokens.weight"],
        "norm": arrays["model.norm.weight"],
        "layers": {
            name.split(".")[-2]: np.stack([arrays[f"model.layers.{i}.{name}"] for i in layers])
            for name in names
        },
    }
    weights = jax.tree.map(lambda w: jnp.asarray(np.asarray(w, np.float32)), weights)
    return weights, config, Tokenizer.from_file(str(folder / files[2])).compile()


def empty_cache(config: Config, length: int) -> Cache:
    width = config.hidden_size // config.num_attention_heads
    shape = config.num_hidden_layers, config.num_key_value_heads, length, width
    return jnp.zeros(shape).swapaxes(2, 3), jnp.zeros(shape)


def put(cache: jax.Array, update: jax.Array, at: tuple[Any, ...]) -> jax.Array:
    """With a test for negative indices in the way, XLA would copy the whole cache."""
    return jax.lax.dynamic_update_slice(cache, update, at, allow_negative_indices=False)


def forward(
    weights: Weights, tokens: jax.Array, start: Any, cache: Cache, config: Config, last: Any = None
) -> tuple[jax.Array, Cache]:
    """The logits after each of `tokens`, which stand from `start` on, or only after `last`."""
    _, groups, length, width = cache[1].shape
    positions = start + jnp.arange(len(tokens))
    angles = positions[:, None] * config.rope_theta ** -np.tile(np.arange(0, 1, 2 / width), 2)
    cosines, sines = jnp.cos(angles), jnp.sin(angles) * np.repeat([-1.0, 1.0], width // 2)
    mask = jnp.where(jnp.arange(length) <= positions[:, None], 0.0, -jnp.inf)
    mask = jnp.tile(mask, (config.num_attention_heads // groups, 1))

    def normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * gain[None]

    def heads(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), groups, -1, width).transpose(1, 2, 0, 3)

    def rotate(x: jax.Array) -> jax.Array:
        return x * cosines + jnp.roll(x, width // 2, -1) * sines

    def layer(state: tuple[jax.Array, Cache], own: tuple[jax.Array, Weights]) -> Any:
        (x, (keys, values)), (index, w) = state, own
        h = normalize(x, w["input_layernorm"])
        q, k, v = (heads(h @ w[f"{name}_proj"].T) for name in "qkv")
        k, v = rotate(k).transpose(1, 0, 3, 2), v.swapaxes(0, 1)
        keys, values = put(keys, k, (index, 0, 0, start)), put(values, v, (index, 0, start, 0))
        queries = (rotate(q) * width**-0.5).reshape(groups, -1, width)
        scores = queries @ keys[index] + mask[None]
        # Dividing after the product takes a smaller pass than a whole softmax would.
        shares = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares @ values[index] / shares.sum(-1, keepdims=True)).reshape(q.shape)
        x += mixed.transpose(2, 0, 1, 3).reshape(x.shape) @ w["o_proj"].T
        h = normalize(x, w["post_attention_layernorm"])
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        return (x, (keys, values)), None

    stack = jnp.arange(config.num_hidden_layers), weights["layers"]
    (x, cache), _ = jax.lax.scan(layer, (weights["embedding"][tokens], cache), stack)
    x = x if last is None else x[last][None]
    return normalize(x, weights["norm"]) @ weights["embedding"].T, cache


def decode(
    weights: Weights, token: jax.Array, start: Any, count: Any, cache: Cache, config: Config
) -> tuple[jax.Array, Any, Cache]:
    """The likeliest tokens after `token`, until the end of the answer or `count` of them.

    They stand at their positions in the first result. The second is the last of those.
    """

    def goes_on(state: Any) -> jax.Array:
        tokens, at, _ = state
        return (at < start + count) & (tokens[at] != config.eos_token_id)

    def step(state: Any) -> Any:
        tokens, at, cache = state
        logits, cache = forward(weights, tokens[at][None], at, cache, config)
        return tokens.at[at + 1].set(logits[0].argmax()), at + 1, cache

    tokens = jnp.zeros(cache[1].shape[2] + 1, np.int32).at[start].set(token)
    return jax.lax.while_loop(goes_on, step, (tokens, start, cache))


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """It takes float weights and packed ones alike, and updates its cache in place."""
    return jax.jit(jq.dynamic(fn), static_argnames="config", donate_argnames="cache")


def quantized(weights: Weights, config: Config, recipe: jq.Recipe) -> Weights:
    example = jnp.zeros(1, np.int32), 0, empty_cache(config, 1), config
    return jq.quantize_weights(forward, weights, *example, recipe=recipe)


def divergence(logits: jax.Array, others: jax.Array) -> float:
    """The mean Kullback-Leibler divergence of the other next-token distributions, in nats."""
    p, q = jax.nn.log_softmax(logits), jax.nn.log_softmax(others)
    return float((jnp.exp(p) * (p - q)).sum(-1).mean())


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most that an answer may have")
    parser.add_argument("--model", default=MODEL, help="a Llama on Hugging Face, or a folder")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {arguments.tokens}")
    weights, config, tokenizer = load(arguments.model)
    prompt = jnp.array(tokenizer.encode(TEMPLATE.format(arguments.prompt)).ids)
    size, length = len(prompt), len(prompt) + arguments.tokens
    read, write = compiled(forward), compiled(decode)

    text = reference = None
    for label, recipe in RECIPES.items():
        held = weights if recipe is None else quantized(weights, config, recipe)
        for count in 1, arguments.tokens - 1:  # The first round compiles.
            cache = empty_cache(config, length)
            (logits, cache), reading = timed(read, held, prompt, 0, cache, config, size - 1)
            first = logits[0].argmax()
            (tokens, last, cache), writing = timed(write, held, first, size, count, cache, config)
        answer = tokens[size : last + 1]

        # All are compared on the prompt and on float's answer.
        text = jnp.concatenate([prompt, answer]) if text is None else text
        logits, _ = read(held, text, 0, cache, config)
        reference = logits if reference is None else reference
        print(
            f"{label}: {sum(leaf.nbytes for leaf in jax.tree.leaves(held)) / 1e6:.0f} MB, "
            f"{size / reading:.0f} tokens a second of the prompt and "
            f"{(len(answer) - 1) / writing:.0f} of the answer, "
            f"divergence {divergence(reference, logits):.3f}\n"
            f"{tokenizer.decode(answer.tolist())}\n"
        )


if __name__ == "__main__":
    main()
