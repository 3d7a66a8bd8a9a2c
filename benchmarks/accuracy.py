"""Pretrained networks after the default calls, judged on inputs that calibration did not see.

Each runs at batch 1: as a file in LiteRT, whose default is one thread, beside the float
function's file, and as a Model beside the jitted function. It ends with an error if a file
misses its accuracy or its size. Speed is only shown. The rows of divergence.py follow.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxquant as jq
from benchmarks import divergence
from benchmarks.networks import NETWORKS
from benchmarks.peers import lite_rt, saved
from benchmarks.timing import FLOAT, FLOAT_FILE, OURS, THREADS, Contenders, Row, jitted
from tests.support import litert

MAX_SHARE_OF_SIZE = 1 / 3


class Converted(NamedTuple):
    weights: Any
    examples: list[Any]  # each is a batch of one
    model: jq.Model
    seconds: float  # of `calibrate`
    file: bytes
    float_file: bytes


@functools.lru_cache(1)
def converted(name: str) -> Converted:
    fn, (weights, seen, unseen) = NETWORKS[name].fn, NETWORKS[name].load()
    examples = [
        jax.tree.map(lambda a, i=i: a[i, None], batch)
        for batch in unseen
        for i in range(len(jax.tree.leaves(batch)[0]))
    ]
    start = time.perf_counter()
    scales = jq.calibrate(fn, weights, seen)
    seconds = time.perf_counter() - start
    model = jq.convert(fn, scales, weights, examples[0])
    as_floats = jq.Recipe(overrides={"*": "float"}, outputs="float")
    float_scales = jq.calibrate(fn, weights, examples[:1], recipe=as_floats)
    float_model = jq.convert(fn, float_scales, weights, examples[0])
    return Converted(weights, examples, model, seconds, saved(model), saved(float_model))


def inputs_of_file(model: jq.Model, x: Any) -> list[np.ndarray]:
    pairs = zip(jax.tree.leaves(x), model.inputs, strict=True)
    return [
        np.asarray(jq.quantize(a, y.params).values if a.dtype != y.dtype else a) for a, y in pairs
    ]


def figures(name: str) -> dict[str, str]:
    network, (weights, examples, model, seconds, file, float_file) = NETWORKS[name], converted(name)
    runtime, in_float = litert.Runtime(file, "xnnpack"), jax.jit(network.fn)
    expected = np.concatenate([in_float(weights, x) for x in examples])
    found = np.concatenate([runtime(*inputs_of_file(model, x))[0] for x in examples])
    if found.dtype != np.float32:
        found = np.asarray(jq.QArray(found, model.layers[-1].params).dequantize())
    decibels = 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum())
    labels, share = (found.argmax(-1) == expected.argmax(-1)).mean(), len(file) / len(float_file)
    shown = {
        "dB": f"{decibels:.1f}",
        "float's labels": f"{labels:.1%}" if network.is_classifier else "",
        "share of float's size": f"{share:.3f}",
        "seconds to calibrate": f"{seconds:.0f}",
    }
    if not (
        decibels >= network.decibels and labels >= network.labels and share <= MAX_SHARE_OF_SIZE
    ):
        raise SystemExit(f"{name} misses its targets: {shown}")
    return shown


def in_lite_rt(name: str, threads: int) -> Contenders:
    _, (x, *_), model, _, file, float_file = converted(name)
    return {
        OURS: lite_rt(file, *inputs_of_file(model, x), threads=threads),
        FLOAT_FILE: lite_rt(float_file, *jax.tree.leaves(x), threads=threads),
    }


def in_jax(name: str) -> Contenders:
    weights, (x, *_), model, *_ = converted(name)
    return {OURS: jitted(model, x), FLOAT: jitted(NETWORKS[name].fn, weights, x)}


def rows() -> Iterator[Row]:
    for name in NETWORKS:
        alone, shared = (functools.partial(in_lite_rt, name, count) for count in (1, THREADS))
        shown = functools.partial(figures, name)
        yield Row(name, "the file in LiteRT", alone, checks_results=False, figures=shown)
        yield Row(name, f"the same on {THREADS} threads", shared, checks_results=False)
        yield Row(name, "the Model in JAX", functools.partial(in_jax, name), checks_results=False)
    yield from divergence.rows()
