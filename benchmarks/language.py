"""The model of examples/chat.py in 4 bits, beside llama.cpp. Times are for one token.

Needs `pip install --no-binary llama-cpp-python gguf llama-cpp-python`, which builds llama.cpp for
this processor.
"""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import jax
import llama_cpp
import numpy as np

from benchmarks.timing import FLOAT, OURS, THREADS, Contenders, Row
from examples import chat

PROMPT, ANSWER = 128, 64
Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_gguf(path: Path, weights: Any, config: chat.Config) -> None:
    writer, width = gguf.GGUFWriter(path, "llama"), config.hidden_size // config.num_attention_heads
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(weights["embedding"]))
    writer.add_context_length(PROMPT + ANSWER)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(weights["layers"]["up_proj"].shape[1])
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)

    def add(name: str, w: Any, kind: Any = Q4_0) -> None:
        kind = kind if w.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.asarray(w), kind), raw_dtype=kind)

    add("token_embd", weights["embedding"], Q8_0)  # as in its own Q4_0 files, and as we do
    add("output_norm", weights["norm"])
    for name, stack in weights["layers"].items():
        for index, w in enumerate(np.asarray(stack)):
            if name in ("q_proj", "k_proj"):  # It rotates neighbours, and not halves.
                w = w.reshape(-1, 2, width // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
            add(f"blk.{index}.{GGUF_NAMES[name]}", w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class InLlamaCpp:
    """It is called through its C interface, so that no sampler of the binding is timed."""

    def __init__(self, weights: Any, config: chat.Config) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := Path(folder, "model.gguf"), weights, config)
            model = llama_cpp.llama_model_load_from_file(
                bytes(path), llama_cpp.llama_model_default_params()
            )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 256, THREADS, THREADS
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.vocabulary = len(weights["embedding"])

    def next_token(self, tokens: list[int]) -> int:
        batch = llama_cpp.llama_batch_get_one(
            array := (llama_cpp.llama_token * len(tokens))(*tokens), len(array)
        )
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())

    def forget_from(self, position: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)

    def read(self, prompt: list[int]) -> int:
        self.forget_from(0)
        return self.next_token(prompt)

    def write(self, token: int) -> None:
        self.forget_from(PROMPT)
        for _ in range(ANSWER):
            token = self.next_token([token])


class InJax:
    def __init__(self, weights: Any, config: chat.Config) -> None:
        self.weights, self.config = weights, config._replace(eos_token_id=-1)
        self.cache = chat.empty_cache(config, PROMPT + ANSWER)
        self.forward, self.decode = chat.compiled(chat.forward), chat.compiled(chat.decode)

    def read(self, prompt: list[int]) -> int:
        given = np.int32(prompt), 0, self.cache, self.config, PROMPT - 1
        logits, self.cache = self.forward(self.weights, *given)
        return int(np.asarray(logits).argmax())

    def write(self, token: int) -> None:
        results = self.decode(self.weights, token, PROMPT, ANSWER, self.cache, self.config)
        *_, self.cache = jax.block_until_ready(results)


@functools.cache
def runners() -> tuple[dict[str, Any], list[int]]:
    weights, config, tokenizer = chat.load(chat.MODEL)
    found: dict[str, Any] = {
        OURS: InJax(chat.quantized(weights, config, chat.RECIPES["4 bits"]), config),
        "jaxquant, 8 bits": InJax(chat.quantized(weights, config, chat.RECIPES["8 bits"]), config),
        FLOAT: InJax(weights, config),
    }
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # It would name every tensor.
    llama_cpp.llama_backend_init()
    found["llama.cpp"] = InLlamaCpp(weights, config)
    return found, tokenizer.encode("The sky is blue, and the grass is green. " * 20).ids[:PROMPT]


def contenders(writes: bool) -> Contenders:
    found, prompt = runners()
    (token,) = {runner.read(prompt) for runner in found.values()}  # They all must agree on it.

    def work(runner: Any) -> Callable[[], Any]:
        return lambda: runner.write(token) if writes else runner.read(prompt)

    return {name: work(runner) for name, runner in found.items()}


def rows() -> Iterator[Row]:
    for case, writes, count in ("prompt", False, PROMPT), ("answer", True, ANSWER):
        make = functools.partial(contenders, writes)
        yield Row(
            "SmolLM2-135M",
            f"one of the {case}'s {count} tokens",
            make,
            checks_results=False,
            calls=count,
        )
