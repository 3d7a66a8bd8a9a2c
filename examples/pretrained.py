"""What the examples of pretrained transformers share: the download, and the comparison."""

import functools
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxquant as jq


def download(model: str, prefix: str) -> dict[str, jax.Array]:
    """PyTorch's weights, with the output channels of its layers moved last."""

    def arranged(name: str, w: np.ndarray) -> np.ndarray:
        is_matrix = w.ndim == 2 and "embeddings" not in name
        return w.T if is_matrix else w.transpose(2, 3, 1, 0) if w.ndim == 4 else w

    stored = load_file(hf_hub_download(model, "model.safetensors"))
    return jax.device_put({k.removeprefix(prefix): arranged(k, w) for k, w in stored.items()})


def milliseconds(function: Callable[[Any], Any], x: Any) -> float:
    def call() -> None:
        jax.block_until_ready(function(x))

    call()
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=9))


def decibels(found: Any, expected: Any) -> float:
    return 10 * np.log10(np.mean(np.square(expected)) / np.mean(np.square(found - expected)))


def reals(result: Any) -> Any:
    return result.dequantize() if isinstance(result, jq.QArray) else result


def compare(fn: Any, weights: Any, seen: list[Any], unseen: list[Any], path: Path) -> None:
    """Calibrates on some batches, and judges the model and its file on the others."""
    examples = [
        jax.tree.map(lambda a, i=i: a[i, None], batch)
        for batch in unseen
        for i in range(len(jax.tree.leaves(batch)[0]))
    ]
    model = jq.convert(fn, jq.calibrate(fn, weights, seen), weights, examples[0])
    in_float = functools.partial(jax.jit(fn), weights)
    expected = np.concatenate(list(map(in_float, examples)))
    found = np.concatenate([reals(model(x)) for x in examples])
    print(f"results: {decibels(found, expected):.1f} dB")

    size = sum(w.nbytes for w in weights.values())
    print(f"size: {model.nbytes / 1e6:.1f} MB, {model.nbytes / size:.3f} of float32's")
    ours, theirs = (milliseconds(function, examples[0]) for function in (model, in_float))
    print(f"one example: {ours:.1f} ms, {theirs / ours:.1f} times as fast as float32")

    jq.tflite.save(model, path)
    run = Interpreter(str(path)).get_signature_runner()
    given = examples[0] if isinstance(examples[0], dict) else {"input": np.asarray(examples[0])}
    # The search decides whether the file takes and gives floats or codes.
    if "input" in given and model.inputs[0].dtype != "float32":
        given = {"input": np.asarray(jq.quantize(examples[0], model.inputs[0].params).values)}
    first = run(**given)["output_0"]
    if first.dtype != "float32":
        first = jq.QArray(first, model.layers[-1].params).dequantize()
    print(f"LiteRT's first result, from {path}: {decibels(first, expected[:1]):.1f} dB")
