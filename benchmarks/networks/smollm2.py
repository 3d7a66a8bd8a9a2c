"""SmolLM2-135M, from one sequence of tokens to the logits of each next token."""

from collections.abc import Callable
from typing import Any

import chat
import jax
import jax.numpy as jnp

MODEL = "HuggingFaceTB/SmolLM2-135M"


def load() -> tuple[Callable[[Any, jax.Array], jax.Array], Any, Any]:
    """Returns the function, its weights and the tokenizer. The layers are stacked for a scan."""
    weights, config, tokenizer = chat.load(MODEL)
    weights["layers"] = jax.tree.map(lambda *each: jnp.stack(each), *weights["layers"])

    def fn(weights: Any, tokens: jax.Array) -> jax.Array:
        def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            return chat.layer(own, x, 0, chat.empty_cache(config, len(tokens))[0], config)[0], None

        x, _ = jax.lax.scan(layer, weights["embedding"][tokens], weights["layers"])
        return chat.normalize(x, weights["norm"], config) @ weights["embedding"].T

    return fn, weights, tokenizer
