"""Language models on packed weights, by the divergence of their next token from float's.

These rows are part of the suite `accuracy`. Half of the test text is from Python's reference, as
the batches are, but shares no paragraph with them. The other half is everyday prose, which a
language model wrote. A row ends with an error if it misses its divergence or its size.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np

import jaxquant as jq
from benchmarks.networks import gpt2, smollm2
from benchmarks.timing import FLOAT, OURS, Contenders, Row, jitted
from examples import chat, texts

LENGTH = 500
MODELS = {"GPT-2": gpt2, "SmolLM2-135M": smollm2}
FOUR_BITS = jq.Recipe(weights=4, block_size=32)


class Case(NamedTuple):
    model: str
    label: str
    recipe: jq.Recipe
    divergence: float = np.inf
    bits: float = np.inf
    tokens: int = 0  # in the batches


def with_at_most(bits: float) -> jq.Recipe:
    return dataclasses.replace(FOUR_BITS, max_bits=bits)


# The gains of the normalizations stay in float, and add 0.007 to the 4.5 bits of the matrices.
CASES = [
    Case("GPT-2", "the default", jq.Recipe(), 0.05, 8.8),
    Case("GPT-2", "4 bits", FOUR_BITS, 0.13, 6),
    Case("SmolLM2-135M", "the default", jq.Recipe(), 0.01, 8.8),
    Case("SmolLM2-135M", "4 bits", FOUR_BITS),
    Case(
        "SmolLM2-135M",
        "4 bits, table included",
        dataclasses.replace(FOUR_BITS, overrides={"*": {}}),
    ),
    Case("SmolLM2-135M", "4.5 bits, from 2,000 tokens", with_at_most(4.5), 0.155, 4.51, 2000),
    Case("SmolLM2-135M", "4.5 bits, from 8,000 tokens", with_at_most(4.5), 0.155, 4.51, 8000),
    Case("SmolLM2-135M", "5.35 bits, from 8,000 tokens", with_at_most(5.35), 0.11, 5.35, 8000),
]


class Loaded(NamedTuple):
    fn: Callable[[Any, jax.Array], jax.Array]
    weights: Any
    seen: np.ndarray
    unseen: np.ndarray
    logits: list[jax.Array]  # of float, on the unseen rows


@functools.lru_cache(1)
def loaded(model: str) -> Loaded:
    fn, weights, tokenizer = MODELS[model].load()
    reference, seen = np.split(texts.python_reference(tokenizer, LENGTH), [2])
    prose = (Path(__file__).parent / "networks/stories.txt").read_text(encoding="utf-8")
    unseen = np.concatenate([reference, texts.as_sequences(tokenizer, prose, LENGTH)[:2]])
    return Loaded(fn, weights, seen, unseen, [jax.jit(fn)(weights, row) for row in unseen])


@functools.lru_cache(1)
def packed(case: Case) -> tuple[Any, float]:
    """Returns the packed weights, and the seconds that they took."""
    fn, weights, seen, *_ = loaded(case.model)
    batches, start = [(row,) for row in seen[: case.tokens // LENGTH]], time.perf_counter()
    small = jq.quantize_weights(fn, weights, seen[0], recipe=case.recipe, batches=batches or None)
    return jax.block_until_ready(small), time.perf_counter() - start


def divergences(model: str, weights: Any) -> list[float]:
    fn, _, _, unseen, logits = loaded(model)
    run = jax.jit(jq.dynamic(fn))
    return [
        chat.divergence(own, run(weights, row)) for row, own in zip(unseen, logits, strict=True)
    ]


def in_q4_0(weights: Any) -> Any:
    def rounded(path: Any, w: jax.Array) -> Any:
        kind, is_matrix = gguf.GGMLQuantizationType.Q4_0, "norm" not in jax.tree_util.keystr(path)
        return gguf.dequantize(gguf.quantize(np.asarray(w), kind), kind) if is_matrix else w

    return jax.tree.map_with_path(rounded, weights)


def figures(case: Case) -> dict[str, str]:
    weights, (small, seconds) = loaded(case.model).weights, packed(case)
    found, size = divergences(case.model, small), sum(w.size for w in jax.tree.leaves(weights))
    bits = 8 * sum(leaf.nbytes for leaf in jax.tree.leaves(small)) / size
    shown = {
        "divergence": f"{np.mean(found):.4f}",
        "the same on the prose": f"{np.mean(found[2:]):.4f}",
        "bits a weight": f"{bits:.2f}",
        "seconds to quantize": f"{seconds:.0f}",
    }
    most = case.divergence
    if case.recipe.overrides:  # This row has the size of Q4_0, and must be no worse.
        most = np.mean(divergences(case.model, in_q4_0(weights)))
        shown["divergence of Q4_0"] = f"{most:.4f}"
    if not (np.mean(found) <= most and bits <= case.bits):
        raise SystemExit(f"{case.model}, {case.label}, misses its targets: {shown}")
    return shown


def contenders(case: Case) -> Contenders:
    fn, weights, _, (row, *_), _ = loaded(case.model)
    return {OURS: jitted(jq.dynamic(fn), packed(case)[0], row), FLOAT: jitted(fn, weights, row)}


def rows() -> Iterator[Row]:
    for case in CASES:
        timed, shown = (functools.partial(function, case) for function in (contenders, figures))
        yield Row(case.model, case.label, timed, checks_results=False, figures=shown)
