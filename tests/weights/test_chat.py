"""examples/chat.py, whose model is a download."""

import re
import subprocess
import sys
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.long, pytest.mark.optimized, pytest.mark.usefixtures("lenient")]

ROOT = Path(__file__).parents[2]
TEXTS = [
    "The train to the coast leaves at seven and stops twice on the way. Most passengers sleep "
    "until the second stop, where the line turns south and the sea comes into view. In winter the "
    "carriages are nearly empty, and the guard has time to talk about the weather, the price of "
    "fish, and the bridge that the council has promised to repair for the last eleven years.",
    "def median(numbers):\n    ordered = sorted(numbers)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\n\ndef mean(numbers):\n"
    "    return sum(numbers) / len(numbers)\n",
    (ROOT / "LICENSE").read_text()[:3000],
]


def test_it_answers_in_float_and_in_8_and_4_bits():
    command = [sys.executable, ROOT / "examples/chat.py", "What is the capital of France?"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^(.+): (\d+) MB, .* divergence (\S+)\n(.*)", output, re.MULTILINE)
    assert [row[:2] for row in rows] == [("float", "538"), ("8 bits", "135"), ("4 bits", "76")]
    assert all("Paris" in answer for *_, answer in rows)
    in_float, in_8_bits, in_4_bits = (float(row[2]) for row in rows)
    assert in_float == 0 < in_8_bits < in_4_bits / 2


def test_4_bits_are_no_worse_than_q4_0(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import chat

    def in_q4_0(path, w):
        kind = gguf.GGMLQuantizationType.Q4_0
        is_matrix = "norm" not in jax.tree_util.keystr(path)
        return gguf.dequantize(gguf.quantize(np.asarray(w), kind), kind) if is_matrix else w

    weights, config, tokenizer = chat.load(chat.MODEL)
    tokens = np.int32(tokenizer.encode("\n\n".join(TEXTS)).ids)
    reference, ours, theirs = (
        chat.compiled(chat.forward)(own, tokens, 0, chat.empty_cache(config, len(tokens)), config)[
            0
        ]
        for own in (
            weights,
            chat.quantized(weights, config, chat.RECIPES["4 bits"]),
            jax.tree.map_with_path(in_q4_0, weights),
        )
    )
    assert chat.divergence(reference, ours) <= chat.divergence(reference, theirs)
