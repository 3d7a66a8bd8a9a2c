"""The model of examples/chat.py all in 4 bits, beside llama.cpp. Times are for one token."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks import llama_cpp_peer
from benchmarks.timing import OURS, Contenders, Row
from examples import chat

SMOL, LLAMA, ANSWER = "SmolLM2-135M", "Llama-3.2-1B's shape, in bfloat16", 16
CASES = [(SMOL, 128, 256), (SMOL, 128, 2304), (SMOL, 2048, 2304), (LLAMA, 128, 2304)]
RECIPE = jq.Recipe(weights=4, block_size=32, overrides={"embedding": {}})


def random_llama() -> tuple[chat.Weights, chat.Config]:
    """Returns random weights, of which all layers share one set."""
    config, rng = chat.Config(16, 32, 8, 2048, 1e-5, 5e5, -1), np.random.default_rng(0)

    def matrix(rows: int, columns: int = 2048) -> jax.Array:
        return jnp.asarray(0.02 * rng.standard_normal((rows, columns), np.float32), jnp.bfloat16)

    rows = {"q": 2048, "k": 512, "v": 512, "o": 2048, "gate": 8192, "up": 8192}
    layer = {f"{name}_proj": matrix(n) for name, n in rows.items()}
    gain = jnp.ones(2048, jnp.bfloat16)
    layer |= {
        "down_proj": matrix(2048, 8192),
        "input_layernorm": gain,
        "post_attention_layernorm": gain,
    }
    return {"embedding": matrix(128256), "norm": gain, "layers": [layer] * 16}, config


class Loaded(NamedTuple):
    small: chat.Weights
    config: chat.Config
    peer: Any
    text: list[int]


@functools.lru_cache(1)
def loaded(model: str) -> Loaded:
    weights, config, tokenizer = chat.load(chat.MODEL)
    weights, config = (weights, config) if model == SMOL else random_llama()
    # Layers that shared their memory would stay in the processor's cache.
    small = jax.tree.map(jnp.copy, chat.quantized(weights, config, RECIPE))
    text = tokenizer.encode("The sky is blue, and the grass is green. " * 200).ids
    return Loaded(small, config, llama_cpp_peer.load(weights, config), text)


class InJax:
    def __init__(self, model: Loaded, length: int, cache_bits: int | None = None) -> None:
        self.model, cache = model, chat.empty_cache(model.config, length, model.small["norm"].dtype)
        self.cache = cache if cache_bits is None else jq.quantize_cache(cache, cache_bits)

    def next_token(self, tokens: list[int], start: int) -> int:
        given = np.int32(tokens), start, self.cache, self.model.config
        logits, self.cache = chat.step(self.model.small, *given)
        return int(np.asarray(logits, np.float32).argmax())


@functools.lru_cache(1)
def runners(name: str, size: int, length: int) -> dict[str, Any]:
    model = loaded(name)
    found = {
        OURS: InJax(model, length),
        "jaxquant, 8-bit cache": InJax(model, length, 8),
        "llama.cpp": llama_cpp_peer.Context(model.peer, length, True),
        "llama.cpp, plain attention": llama_cpp_peer.Context(model.peer, length, False),
    }
    tokens = {runner.next_token(model.text[:size], 0) for runner in found.values()}
    if name == SMOL and tokens != {model.text[size]}:
        raise SystemExit(f"not every contender continues the text: {tokens}")
    return found


def write(runner: Any, text: list[int], size: int) -> None:
    """Writes an answer after so many tokens of the text, which the runner has read."""
    token = text[size]
    for place in range(size, size + ANSWER):
        token = runner.next_token([token], place)


def contenders(name: str, size: int, length: int, writes: bool) -> Contenders:
    text = loaded(name).text

    def work(runner: Any) -> None:
        write(runner, text, size) if writes else runner.next_token(text[:size], 0)

    return {label: functools.partial(work, x) for label, x in runners(name, size, length).items()}


def rows() -> Iterator[Row]:
    for name, size, length in CASES:
        for part, writes in ("prompt", False), ("next token", True):
            yield Row(
                name,
                f"{part}, {size:,} of {length:,}",
                functools.partial(contenders, name, size, length, writes),
                checks_results=False,
                calls=ANSWER if writes else size,
            )
