"""all-MiniLM-L6-v2 under `dynamic` with the default recipe, beside ONNX Runtime's int8 model."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import jaxquant as jq
from benchmarks.timing import FLOAT, OURS, THREADS, Contenders, Row, jitted
from examples import embeddings


@functools.cache
def loaded() -> tuple[Any, Any, Any, Any]:
    weights, config, _ = embeddings.load("sentence-transformers/all-MiniLM-L6-v2")
    fn = functools.partial(embeddings.embed, config=config)
    small = jq.quantize_weights(fn, weights, np.zeros((1, 8), np.int32), np.ones((1, 8), bool))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return fn, jax.device_put(weights), small, onnxruntime.InferenceSession(path, options)


def contenders(shape: tuple[int, int]) -> Contenders:
    """No token is padding, which we would skip and ONNX Runtime would not."""
    fn, weights, small, session = loaded()
    tokens, mask = np.random.default_rng(0).integers(1000, 30000, shape), np.ones(shape, bool)
    feed = {"input_ids": tokens, "attention_mask": np.int64(mask), "token_type_ids": 0 * tokens}
    return {
        OURS: jitted(jq.dynamic(fn), small, np.int32(tokens), mask),
        FLOAT: jitted(fn, weights, np.int32(tokens), mask),
        "ONNX Runtime": lambda: session.run(None, feed),
    }


def rows() -> Iterator[Row]:
    for shape in (1, 128), (16, 128), (2, 512):
        case = "{}×{} tokens".format(*shape)
        yield Row(
            "all-MiniLM-L6-v2", case, functools.partial(contenders, shape), checks_results=False
        )
