"""examples/chat.py and to_gguf.py, on files that the `gguf` package writes and reads."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_files import kind_of, read, write

import jaxquant as jq

pytestmark = [pytest.mark.long, pytest.mark.optimized, pytest.mark.usefixtures("lenient")]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import chat

    return chat


def write_llama(chat, path, weights, config, kind, of_table):
    """Lays the weights out as llama.cpp's converter does, which interleaves each head's halves."""
    half = config.hidden_size // config.num_attention_heads // 2
    arrays = {"token_embd": weights["embedding"], "output_norm": weights["norm"]}
    for index, layer in enumerate(weights["layers"]):
        for name, w in layer.items():
            if name in ("q_proj", "k_proj"):
                w = np.reshape(w, (-1, 2, half, w.shape[1])).swapaxes(1, 2).reshape(w.shape)
            arrays[f"blk.{index}.{chat.GGUF_NAMES[name]}"] = w

    def stored(name, w):
        own = of_table if name == "token_embd" else kind
        return (own, gguf.quantize(w, kind_of(own))) if w.ndim == 2 else w

    def prepare(writer):
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_theta)

    tensors = {f"{name}.weight": stored(name, np.asarray(w)) for name, w in arrays.items()}
    return write(path, tensors, prepare)


def test_chat_answers_from_a_file(chat, tmp_path):
    path = write_llama(chat, tmp_path / "smol.gguf", *chat.load(chat.MODEL)[:2], "Q8_0", "Q8_0")
    command = [sys.executable, EXAMPLES / "chat.py", "What is the capital of France?"]
    command += ["--gguf", path, "--tokens", "12"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.startswith("smol.gguf: 143 MB") and "Paris" in output


def test_to_gguf_keeps_a_llama_closer_than_plain_rounding(chat, tmp_path):
    import to_gguf

    rng, config = np.random.default_rng(0), chat.Config(1, 4, 2, 64, 1e-5, 1e4, 2)
    # The gains differ between channels, as in a trained model, which gives calibration its use.
    gain = np.float32(np.exp(rng.normal(size=64)) / 2)

    def matrix(*shape):
        return np.float32(rng.normal(size=shape) / 10)

    rows = {"q": 64, "k": 32, "v": 32, "o": 64, "gate": 64, "up": 64, "down": 64}
    layer = {f"{name}_proj": matrix(count, 64) for name, count in rows.items()}
    layer |= {"input_layernorm": gain, "post_attention_layernorm": gain}
    weights = {"embedding": matrix(96, 64), "norm": gain, "layers": [layer]}
    held_out, *sequences = rng.integers(0, 96, (9, 128), np.int32)

    def logits(weights, config):
        return chat.step(weights, held_out, 0, chat.empty_cache(config, 128), config, 128)[0]

    def divergence(path):
        tensors = {name: floats for name, (_, floats) in read(path).items()}
        found = logits(*chat.from_gguf(tensors, jq.gguf.load(path)[1]))
        return chat.divergence(logits(weights, config), found)

    source = write_llama(chat, tmp_path / "floats.gguf", weights, config, "F32", "F32")
    rounded = write_llama(chat, tmp_path / "rounded.gguf", weights, config, "Q4_0", "Q8_0")
    to_gguf.quantize_file(source, tmp_path / "ours.gguf", "Q4_0", np.stack(sequences))
    for name, (kind, _) in read(tmp_path / "ours.gguf").items():
        assert kind == read(rounded)[name][0]
    assert divergence(source) < 1e-6  # Only the order of sums differs.
    assert divergence(tmp_path / "ours.gguf") < divergence(rounded)
