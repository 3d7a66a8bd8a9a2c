"""SmolLM2-135M, from one sequence of tokens to the logits of each next token."""

from collections.abc import Callable
from typing import Any

import chat
import jax

MODEL = "HuggingFaceTB/SmolLM2-135M"


def load() -> tuple[Callable[[Any, jax.Array], jax.Array], Any, Any]:
    """Returns the function, its weights and the tokenizer."""
    weights, config, tokenizer = chat.load(MODEL)

    def fn(weights: Any, tokens: jax.Array) -> jax.Array:
        return chat.forward(weights, tokens, 0, chat.empty_cache(config, len(tokens)), config)[0]

    return fn, weights, tokenizer
