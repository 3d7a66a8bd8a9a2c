"""Whole .tflite models beside LiteRT with XNNPACK. JAXQUANT_MODELS names their folder."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks import detector
from benchmarks.peers import lite_rt, saved
from benchmarks.timing import EMPTY, OURS, Contenders, Row, empty_call, jitted
from tests.support import litert

FOLDER = Path(os.environ.get("JAXQUANT_MODELS", "../shared/models"))
MODELS = {
    "MobileNetV2": "mobilenet_v2_quantized_1x3x224x224",
    "person detection": "person_detect",
    "ResNet-8": "pretrainedResnet_quant",
    "keyword spotting": "kws_ref_model",
    "micro speech": "micro_speech_quantized",
    "LSTM": "trained_lstm_int8",
}
DETECTOR = "a detector like YOLOv8n"


@functools.cache
def file_of(name: str) -> bytes:
    if name != DETECTOR:
        return (FOLDER / f"{MODELS[name]}.tflite").read_bytes()
    return saved(detector.converted())


def codes_of(result: Any) -> Any:
    return [y.values for y in result] if isinstance(result, tuple) else result.values


def contenders(name: str, batch: int) -> Contenders:
    content, start = file_of(name), time.perf_counter()
    model = jq.tflite.load(content)
    x = np.random.default_rng(0).integers(-128, 128, (batch, *model.inputs[0].shape[1:]), np.int8)
    found = {OURS: jitted(lambda x: codes_of(model(x)), x)}
    print(f"{name} is loaded and compiled after {time.perf_counter() - start:.1f} s")
    on_device = jax.device_put(x)
    found["jaxquant, without jit"] = lambda: jax.block_until_ready(codes_of(model(on_device)))
    for target in "xnnpack", "micro":
        other = jq.tflite.load(content, target=target)
        found[f"jaxquant, as {target}"] = jitted(lambda x, other=other: codes_of(other(x)), x)
    found[EMPTY] = empty_call()

    content = litert.repaired(content)
    single = lite_rt(content, x[:1])
    found["LiteRT"] = lambda: [single().size for _ in range(batch)]
    if batch > 1:
        found["LiteRT, resized"] = lite_rt(litert.resized(content, batch), x)
    return found


def rows() -> Iterator[Row]:
    for batch in (1, 64):
        for name in [DETECTOR, *MODELS][: None if batch == 1 else -1]:
            make = functools.partial(contenders, name, batch)
            yield Row(f"batch {batch}", name, make, checks_results=False)
