"""SmolLM2 in GGUF files, run by us and by llama.cpp. Times are for one token after 128.

A row ends with an error if a decoded value differs from the `gguf` package's, if our distributions
are further from llama.cpp's than rounding explains, or if our file is no better than llama.cpp's.
"""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import jax
import numpy as np

import jaxquant as jq
from benchmarks import divergence, language, llama_cpp_peer
from benchmarks.networks import smollm2
from benchmarks.timing import OURS, Contenders, Row
from examples import chat, to_gguf

MODEL, CALIBRATED, PROMPT = "SmolLM2-135M", "Q4_0 from 8,000 tokens, by examples/to_gguf.py", 128
MIXTURES = "Q4_K_M", "Q5_K_M", "IQ4_XS", "Q8_0", "Q4_0"
# Both round the activations to 8 bits, and llama.cpp its cache to float16. That alone takes its
# Q8_0 file a few thousandths from float.
MOST_APART = 0.01
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def file_of(name: str) -> Path:
    path = Path(_FOLDER.name, f"{name.replace('/', ' ')}.gguf")
    if name == "F32":
        llama_cpp_peer.write_gguf(path, *chat.load(smollm2.MODEL)[:2], name)
    elif name == CALIBRATED:
        to_gguf.quantize_file(file_of("F32"), path, "Q4_0", divergence.loaded(MODEL).seen[:16])
    else:
        llama_cpp_peer.quantize(file_of("F32"), path, name)
    return path


@functools.lru_cache(1)
def loaded(name: str) -> language.Loaded:
    weights, config = chat.from_gguf(*jq.gguf.load(file_of(name)))
    text = divergence.loaded(MODEL).unseen[-1].tolist()
    return language.Loaded(weights, config, llama_cpp_peer.open_file(file_of(name)), text)


@functools.cache
def divergences(name: str) -> np.ndarray:
    """Returns ours and llama.cpp's from float, and ours from llama.cpp's."""
    (weights, config, peer, _), (*_, unseen, expected) = loaded(name), divergence.loaded(MODEL)
    context, found = llama_cpp_peer.Context(peer, 512, True), []
    for row, floats in zip(unseen, expected, strict=True):
        ours, _ = chat.step(weights, row, 0, chat.empty_cache(config, len(row)), config, len(row))
        theirs = context.logits(row)
        found.append(
            [chat.divergence(*pair) for pair in ((floats, ours), (floats, theirs), (theirs, ours))]
        )
    return np.mean(found, 0)


def figures(name: str) -> dict[str, str]:
    path, start = file_of(name), time.perf_counter()
    tensors, _ = jq.gguf.load(path)
    seconds = time.perf_counter() - start
    for tensor in gguf.GGUFReader(path).tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(jq.dequantize_weights(tensors[tensor.name]), expected)
    ours, theirs, apart = divergences(name)
    shown = {
        "MB in the file": f"{path.stat().st_size / 1e6:.0f}",
        "MB loaded": f"{sum(leaf.nbytes for leaf in jax.tree.leaves(tensors)) / 1e6:.0f}",
        "seconds to load": f"{seconds:.1f}",
        "divergence": f"{ours:.4f}",
        "the same in llama.cpp": f"{theirs:.4f}",
        "between the two": f"{apart:.4f}",
    }
    if apart > MOST_APART or (name == CALIBRATED and theirs >= divergences("Q4_0")[1]):
        raise SystemExit(f"{name} misses its targets: {shown}")
    return shown


def contenders(name: str) -> Contenders:
    model = loaded(name)
    runners = {
        OURS: language.InJax(model, 256),
        "llama.cpp": llama_cpp_peer.Context(model.peer, 256, True),
        "llama.cpp, plain attention": llama_cpp_peer.Context(model.peer, 256, False),
    }
    for runner in runners.values():
        runner.next_token(model.text[:PROMPT], 0)
    return {
        label: functools.partial(language.write, x, model.text, PROMPT)
        for label, x in runners.items()
    }


def rows() -> Iterator[Row]:
    for name in *MIXTURES, CALIBRATED:
        timed, shown = (functools.partial(function, name) for function in (contenders, figures))
        yield Row(MODEL, name, timed, checks_results=False, calls=language.ANSWER, figures=shown)
