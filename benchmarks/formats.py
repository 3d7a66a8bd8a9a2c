"""Float rows times the types of other tools' checkpoints, beside our own 4 bits in blocks of 32.

A row multiplies several matrices in turn, as a model does, so that they come from memory.
"""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.timing import OURS, Contenders, Row, jitted
from tests.support import gguf_files, gptq_files

SIZE, MATRICES = 4096, 8
GPTQ_OPTIONS = {
    "GPTQ, groups of 128": {"group_size": 128},
    "GPTQ, groups of 32": {"group_size": 32},
    "GPTQ, reordered groups of 128": {"group_size": 128, "desc_act": True},
}


def through_all(weights: list[Any], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, w: jax.nn.standardize(x @ w.T), weights, x)


@functools.lru_cache(2)
def matrices(name: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        if name in GPTQ_OPTIONS:
            gptq_files.write_gptq(Path(folder), SIZE, SIZE, **GPTQ_OPTIONS[name])
            w = jq.huggingface.load(folder)["up.weight"]
        elif name in gguf_files.EXACT_TYPES:
            w, _ = gguf_files.loaded(Path(folder), name, SIZE, SIZE)
        else:
            floats, recipe = (
                jax.random.normal(jax.random.key(0), (SIZE, SIZE)),
                jq.Recipe(weights=4, block_size=32),
            )
            (w,) = jq.quantize_weights(through_all, [floats], floats[0], recipe=recipe)
    return [jax.tree.map(jnp.copy, w) for _ in range(MATRICES)]


def contenders(name: str, rows: int) -> Contenders:
    x, fn = (
        np.random.default_rng(0).standard_normal((rows, SIZE), np.float32),
        jq.dynamic(through_all),
    )
    return {"our own 4 bits": jitted(fn, matrices("own"), x), OURS: jitted(fn, matrices(name), x)}


def rows() -> Iterator[Row]:
    for name in *gguf_files.EXACT_TYPES, *GPTQ_OPTIONS:
        for count in 1, 128:
            timed = functools.partial(contenders, name, count)
            yield Row(name, f"{count}×{SIZE}×{SIZE}", timed, checks_results=False, calls=MATRICES)
