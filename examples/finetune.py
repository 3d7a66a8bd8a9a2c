"""Fine-tunes SmolLM2-135M in 4 bits: with LoRA over frozen weights, and quantization-aware."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import chat
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from texts import python_reference
from tqdm import tqdm

import jaxquant as jq

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPE = jq.Recipe(weights=4, block_size=32)
LENGTH, HELD_OUT, RANK = 256, 4, 8
Loss = Callable[[Any, jax.Array], jax.Array]


class Linear(nnx.Module):
    """One matrix for each layer, with adapters if `rngs` is given."""

    def __init__(self, w: jax.Array, rngs: nnx.Rngs | None) -> None:
        (layers, outputs, inputs), self.w, self.has_adapters = w.shape, nnx.Param(w), bool(rngs)
        if rngs:
            self.a = nnx.LoRAParam(rngs.normal((layers, inputs, RANK)) * inputs**-0.5)
            self.b = nnx.LoRAParam(jnp.zeros((layers, RANK, outputs)))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.w[...].T
        return y + x @ self.a[...] @ self.b[...] if self.has_adapters else y


class Llama(nnx.Module):
    def __init__(self, weights: chat.Weights, config: chat.Config, rngs: nnx.Rngs | None) -> None:
        self.config = config
        self.embedding, self.norm = nnx.Param(weights["embedding"]), nnx.Param(weights["norm"])
        stacks = jax.tree.map(lambda *each: jnp.stack(each), *weights["layers"])
        self.layers = nnx.Dict(
            {name: Linear(w, rngs) if w.ndim == 3 else nnx.Param(w) for name, w in stacks.items()}
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        width = config.hidden_size // config.num_attention_heads
        frequencies = config.rope_theta ** -np.tile(np.arange(0, 1, 2 / width), 2)
        angles = np.arange(len(tokens))[:, None, None] * frequencies
        cosines, sines = np.cos(angles), np.sin(angles) * np.repeat([-1, 1], width // 2)

        def normalize(x: jax.Array, gain: nnx.Param) -> jax.Array:
            return (
                x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * gain[...]
            )

        def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            h = normalize(x, own["input_layernorm"])
            q, k, v = (own[f"{name}_proj"](h).reshape(len(x), -1, width) for name in "qkv")
            q, k = (y * cosines + jnp.roll(y, width // 2, -1) * sines for y in (q, k))
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += own["o_proj"](mixed.reshape(x.shape))
            h = normalize(x, own["post_attention_layernorm"])
            return x + own["down_proj"](jax.nn.silu(own["gate_proj"](h)) * own["up_proj"](h)), None

        x, _ = jax.lax.scan(layer, self.embedding[...][tokens], self.layers)
        return normalize(x, self.norm) @ self.embedding[...].T


def loss(model: Llama, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:-1]), tokens[1:]).mean()


def train(model: Llama, loss: Loss, trained: Any, rate: float, rows: np.ndarray) -> None:
    """Takes a step of Adam for each row of tokens, on the variables of the type `trained`."""
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.linear_schedule(rate, 0, len(rows))), wrt=trained
    )

    @nnx.jit(donate_argnames="optimizer")
    def step(model: Llama, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trained))(
            model, tokens
        )
        optimizer.update(model, gradients)
        return value

    for tokens in (bar := tqdm(rows, "training", disable=None, leave=False)):
        bar.set_postfix(loss=float(step(model, optimizer, tokens)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24, help=f"of {LENGTH} tokens, for each way")
    parser.add_argument("--model", default=MODEL, help="a Llama on Hugging Face, or a folder")
    arguments = parser.parse_args()
    weights, config, tokenizer = chat.load(arguments.model)
    unseen, seen = np.split(python_reference(tokenizer, LENGTH + 1), [HELD_OUT])
    if not 1 <= arguments.steps <= len(seen):
        parser.error(f"--steps must be from 1 to {len(seen)}, got {arguments.steps}")
    seen, deployed = seen[: arguments.steps], nnx.jit(jq.dynamic(loss))

    def packed(model: Llama) -> Llama:
        return jq.quantize_weights(loss, model, seen[0], recipe=RECIPE)

    def held_out(model: Llama) -> float:
        return float(np.mean([deployed(model, tokens) for tokens in unseen]))

    def show(label: str, model: Llama, start: float) -> None:
        seconds, after = time.perf_counter() - start, held_out(model)
        print(f"{label}: held-out loss {before:.3f} before, {after:.3f} after {seconds:.0f} s")

    print(f"float: held-out loss {held_out(Llama(weights, config, None)):.3f}")

    # The adapters are thin, so they stay in float. They start as zero, and change nothing.
    model = packed(Llama(weights, config, nnx.Rngs(0)))
    before, start = held_out(model), time.perf_counter()
    train(model, jq.dynamic(loss), nnx.LoRAParam, 2e-3, seen)
    show("LoRA", model, start)

    # Here the float weights train, and each step computes what their packed form will.
    model, start = Llama(weights, config, None), time.perf_counter()
    train(model, jq.dynamic(loss, recipe=RECIPE), nnx.Param, 1e-4, seen)
    show("quantization-aware", packed(model), start)


if __name__ == "__main__":
    main()
