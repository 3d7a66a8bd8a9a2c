"""A model of examples/chat.py in llama.cpp, by default with every matrix in Q4_0.

Needs `pip install --no-binary llama-cpp-python gguf llama-cpp-python`, which builds llama.cpp for
this processor. It is called through its C interface, so that no sampler of the binding is timed.
"""

import logging
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from benchmarks.timing import THREADS
from examples import chat

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # It would name every tensor.
llama_cpp.llama_backend_init()


def write_gguf(path: Path, weights: Any, config: chat.Config, of_matrices: str = "Q4_0") -> None:
    writer, width = gguf.GGUFWriter(path, "llama"), config.hidden_size // config.num_attention_heads
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(weights["embedding"]))
    writer.add_context_length(8192)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(len(weights["layers"][0]["up_proj"]))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    packed = {}

    def add(name: str, w: Any) -> None:
        kind = gguf.GGMLQuantizationType[of_matrices if w.ndim == 2 else "F32"]
        if id(w) not in packed:
            floats = np.asarray(w, np.float32)
            if name.endswith(("attn_q", "attn_k")):  # It rotates neighbours, and not halves.
                floats = floats.reshape(-1, 2, width // 2, w.shape[1]).swapaxes(1, 2)
            packed[id(w)] = gguf.quantize(floats.reshape(w.shape), kind)
        writer.add_tensor(f"{name}.weight", packed[id(w)], raw_dtype=kind)

    add("token_embd", weights["embedding"])
    add("output_norm", weights["norm"])
    for index, layer in enumerate(weights["layers"]):
        for name, w in layer.items():
            add(f"blk.{index}.{chat.GGUF_NAMES[name]}", w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, target: Path, mixture: str) -> None:
    """Runs llama.cpp's own quantizer, for a mixture of types such as "Q4_K_M"."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mixture}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), options) != 0:
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def open_file(path: Path) -> Any:
    return llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())


def load(weights: Any, config: chat.Config) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"), weights, config)
        return open_file(path)


class Context:
    """A model with a cache. It has llama.cpp's defaults, but perhaps for its flash attention."""

    def __init__(self, model: Any, length: int, has_flash_attention: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = length, THREADS, THREADS
        options.flash_attn_type = int(has_flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the logits after each token of a new text."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens.tolist()):
            batch.token[i], batch.pos[i], batch.logits[i] = token, i, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_batch_free(batch)
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(tokens), self.vocabulary)).copy()

    def next_token(self, tokens: list[int], start: int) -> int:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, start, -1)
        batch = llama_cpp.llama_batch_get_one(
            array := (llama_cpp.llama_token * len(tokens))(*tokens), len(array)
        )
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())
