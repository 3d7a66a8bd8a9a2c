"""A model of Llama-3-8B's shape, and a LoRA step, on a GPU beside the same function in bfloat16.

The model is that of examples/chat.py, with a batch axis and random weights. One jitted call chooses
each token, and the next call reads it. The token and the cache are donated.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.gpu import BFLOAT16, CALLS, queued
from benchmarks.timing import OURS, Contenders, Row
from examples import chat

CONFIG = chat.Config(32, 32, 8, 4096, 1e-5, 5e5, -1)
HIDDEN, VOCABULARY, CACHE, PROMPT = 14336, 128256, 512, 2048
RECIPES = {
    "8 bits, the default": jq.Recipe(),
    **{f"4 bits in blocks of {n}": jq.Recipe(weights=4, block_size=n) for n in (32, 64, 128)},
}
# As in examples/chat.py, the position comes from the host and the logits are returned. They lie at
# other addresses in each call, so XLA must update its command buffer.
WITH_LOGITS = "next token and its logits, batch 1"
# Each has the examples of a batch, the tokens of a call, and the calls of a turn.
WORK = {
    "next token, batch 1": (1, 1, CALLS),
    "next token, batch 16": (16, 1, CALLS),
    "a prompt of 2,048": (1, PROMPT, 2),
    WITH_LOGITS: (1, 1, CALLS),
}


def matrix(seed: int, *shape: int) -> jax.Array:
    return 0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


@functools.lru_cache(2)
def llama(recipe: str | None) -> chat.Weights:
    """The layers have the same numbers, each in memory of its own."""
    width = CONFIG.hidden_size
    rows = {"q": width, "k": 1024, "v": 1024, "o": width, "gate": HIDDEN, "up": HIDDEN}
    layer = {f"{name}_proj": matrix(i, n, width) for i, (name, n) in enumerate(rows.items())}
    gain = jnp.ones(width, jnp.bfloat16)
    layer |= {
        "down_proj": matrix(6, width, HIDDEN),
        "input_layernorm": gain,
        "post_attention_layernorm": gain,
    }
    tables = {
        name: matrix(seed, VOCABULARY, width) for seed, name in ((7, "embedding"), (8, "head"))
    }
    weights = tables | {"norm": gain, "layers": [layer]}
    if recipe:
        weights = chat.quantized(weights, CONFIG._replace(num_hidden_layers=1), RECIPES[recipe])
    return weights | {
        "layers": jax.tree.map(jnp.copy, weights["layers"] * CONFIG.num_hidden_layers)
    }


def forward(
    weights: chat.Weights, tokens: jax.Array, start: jax.Array, cache: Any, with_logits: bool
) -> Any:
    x, updated = weights["embedding"][tokens].astype(jnp.bfloat16), []
    positions = start + jnp.arange(tokens.shape[1])
    for w, (keys, values) in zip(weights["layers"], cache, strict=True):
        h = chat.normalize(x, w["input_layernorm"], CONFIG)
        q, k, v = (
            (h @ w[f"{name}_proj"].T).reshape(*tokens.shape, -1, keys.shape[-1]) for name in "qkv"
        )
        q, k = (chat.rotate(own, positions, CONFIG) for own in (q, k))
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k, start, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v, start, 1)
        mask = jnp.arange(keys.shape[1]) <= positions[:, None]
        mixed = jax.nn.dot_product_attention(q, keys, values, mask=mask)
        x += mixed.reshape(x.shape) @ w["o_proj"].T
        h = chat.normalize(x, w["post_attention_layernorm"], CONFIG)
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        updated.append((keys, values))
    logits = chat.normalize(x[:, -1:], weights["norm"], CONFIG) @ weights["head"].T
    return logits.argmax(-1), updated, logits if with_logits else None


@functools.cache
def steps(recipe: str | None, work: str) -> Callable[[], Any]:
    (batch, count, calls), weights = WORK[work], llama(recipe)
    length = max(CACHE, count)
    cache = jax.tree.map(lambda x: matrix(0, batch, *x.shape), chat.empty_cache(CONFIG, length))
    tokens, start = (
        jnp.asarray(np.random.default_rng(0).integers(0, VOCABULARY, (batch, count))),
        (np.int32 if work == WITH_LOGITS else jnp.int32)(length - count),
    )
    donated = (1, 3) if count == 1 else 3
    step = jax.jit(
        jq.dynamic(forward) if recipe else forward, donate_argnums=donated, static_argnums=4
    )

    def run() -> None:
        nonlocal cache, tokens
        for _ in range(calls):
            chosen, cache, _logits = step(weights, tokens, start, cache, work == WITH_LOGITS)
            tokens = chosen if count == 1 else tokens
        chosen.block_until_ready()

    run()
    return run


def generating(recipe: str, work: str) -> Contenders:
    return {OURS: steps(recipe, work), BFLOAT16: steps(None, work)}


def lora_loss(adapters: Any, frozen: list[Any], x: jax.Array) -> jax.Array:
    for (down, up), w in zip(adapters, frozen, strict=True):
        x = jnp.tanh(x @ w + x @ down @ up)
    return jnp.square(x.astype(np.float32)).mean()


def lora_steps(recipe: str) -> dict[str, tuple[Any, ...]]:
    frozen, x = [matrix(seed, 4096, 4096) for seed in range(16)], matrix(16, 4096, 4096)
    adapters = [(matrix(17, 4096, 16), matrix(18, 16, 4096))] * len(frozen)
    small = jq.quantize_weights(lambda w: lora_loss(adapters, w, x), frozen, recipe=RECIPES[recipe])
    return {
        OURS: (jax.grad(jq.dynamic(lora_loss)), adapters, small, x),
        BFLOAT16: (jax.grad(lora_loss), adapters, frozen, x),
    }


def lora(recipe: str) -> Contenders:
    return {name: queued(*step) for name, step in lora_steps(recipe).items()}


def lora_memory(recipe: str) -> dict[str, str]:
    programs = (
        jax.jit(step).lower(*given).compile() for step, *given in lora_steps(recipe).values()
    )
    ours, theirs = (program.memory_analysis().temp_size_in_bytes / 2**20 for program in programs)
    return {"MiB of temporaries": f"{ours:.0f}", "the same in bfloat16": f"{theirs:.0f}"}


def rows() -> Iterator[Row]:
    for recipe in RECIPES:
        for work, (*_, calls) in WORK.items():
            if work == WITH_LOGITS and RECIPES[recipe].block_size != 32:
                continue
            yield Row(recipe, work, functools.partial(generating, recipe, work), False, calls=calls)
        timed, shown = (functools.partial(function, recipe) for function in (lora, lora_memory))
        yield Row(recipe, "a LoRA step", timed, False, calls=CALLS, figures=shown)
