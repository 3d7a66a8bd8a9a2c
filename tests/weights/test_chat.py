"""examples/chat.py and finetune.py, whose models are downloads."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxquant as jq

pytestmark = [pytest.mark.long, pytest.mark.optimized, pytest.mark.usefixtures("lenient")]

ROOT = Path(__file__).parents[2]


def test_it_answers_in_float_and_in_8_and_4_bits():
    command = [sys.executable, ROOT / "examples/chat.py", "What is the capital of France?"]
    command += ["--cache-bits", "8"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^(.+): (\d+) MB, .* divergence (\S+)\n(.*)", output, re.MULTILINE)
    assert [row[:2] for row in rows] == [("float", "538"), ("8 bits", "137"), ("4 bits", "90")]
    assert all("Paris" in answer for *_, answer in rows)
    in_float, in_8_bits, in_4_bits = (float(row[2]) for row in rows)
    assert in_float == 0 < in_8_bits < in_4_bits / 2


def test_both_ways_of_fine_tuning_lower_the_held_out_loss():
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps", "3"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^(.+): held-out loss (\S+) before, (\S+) after", output, re.MULTILINE)
    assert [row[0] for row in rows] == ["LoRA", "quantization-aware"]
    assert all(float(after) < float(before) for _, before, after in rows)


def test_what_a_quantized_cache_costs_on_prose(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import chat

    weights, config, tokenizer = chat.load(chat.MODEL)
    prose = (ROOT / "benchmarks/networks/stories.txt").read_text(encoding="utf-8")
    tokens = np.int32(tokenizer.encode(prose).ids[:500])
    floats = chat.empty_cache(config, len(tokens))
    expected, _ = jax.jit(chat.forward, static_argnums=(4, 5))(
        weights, tokens, 0, floats, config, 500
    )
    # In float only the order of sums differs. The others are the figures of docs/attention.md.
    for bits, most in (8, 0.0004), (4, 0.03), (None, 1e-6):
        cache = floats if bits is None else jq.quantize_cache(floats, bits)
        found = chat.divergence(expected, chat.step(weights, tokens, 0, cache, config, 500)[0])
        print(bits, found)
        assert found < most
