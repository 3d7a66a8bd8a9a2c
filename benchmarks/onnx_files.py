"""Pretrained networks as ONNX files in ONNX Runtime, beside what its own quantizer makes of them.

Ours come from the default calls for the target "onnxruntime". The peer quantizes ResNet-18's float
graph statically, by channel, and the published graph of MiniLM dynamically, as its guide advises.
Accuracy is against the float function, on inputs that calibration did not see.
"""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import jaxquant as jq
from benchmarks.networks import minilm
from benchmarks.timing import OURS, THREADS, Contenders, Row
from examples import resnet18

PEER = "ONNX Runtime's quantizer"


def load_resnet() -> tuple[Any, list[Any], list[Any]]:
    batches = resnet18.photographs([])
    return resnet18.download(), batches[::2], batches[1::2]


NETWORKS = {
    "ResNet-18": (resnet18.resnet18, load_resnet),
    "MiniLM, 128 tokens": (minilm.fn, minilm.load),
}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: list[np.ndarray]) -> None:
        self._left = iter(batches)

    def get_next(self) -> Any:
        return next(({"input": x} for x in self._left), None)


def session_of(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, options)


def static_peer(
    fn: Any, weights: Any, seen: list[Any], folder: Path
) -> Callable[[Any], np.ndarray]:
    as_floats = jq.Recipe(overrides={"*": "float"}, outputs="float")
    scales = jq.calibrate(fn, weights, seen[:1], recipe=as_floats)
    jq.onnx.save(jq.convert(fn, scales, weights, seen[0]), path := folder / "float.onnx")
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, folder / "peer.onnx", Batches(seen), **options)
    session = session_of(folder / "peer.onnx")
    return lambda x: session.run(None, {"input": x})[0]


def dynamic_peer(folder: Path) -> Callable[[Any], np.ndarray]:
    quantization.quantize_dynamic(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "peer.onnx"
    )
    session = session_of(folder / "peer.onnx")

    def run(x: dict[str, np.ndarray]) -> np.ndarray:
        ids, mask = np.int64(x["ids"]), np.int64(x["mask"])
        (h,) = session.run(
            None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        )
        total = (h * x["mask"][..., None]).sum(1)
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return run


@functools.lru_cache(1)
def runners(name: str) -> tuple[dict[str, Callable[[Any], np.ndarray]], Any, np.ndarray]:
    """Returns both files as functions, the unseen examples, and the float function's results."""
    logging.disable(logging.WARNING)  # The quantizer has advice for each layer.
    fn, load = NETWORKS[name]
    weights, seen, unseen = load()
    x = jax.tree.map(lambda *parts: np.concatenate(parts), *unseen)
    model = jq.convert(fn, jq.calibrate(fn, weights, seen, target="onnxruntime"), weights, seen[0])
    with tempfile.TemporaryDirectory() as place:
        jq.onnx.save(model, path := Path(place, "ours.onnx"))
        session, folder = session_of(path), Path(place)
        peer = (
            static_peer(fn, weights, seen, folder) if name == "ResNet-18" else dynamic_peer(folder)
        )

    def ours(x: Any) -> np.ndarray:
        return session.run(None, x if isinstance(x, dict) else {"input": x})[0]

    return {OURS: ours, PEER: peer}, x, np.asarray(jax.jit(fn)(weights, x))


def contenders(name: str, batch: int) -> Contenders:
    found, x, _ = runners(name)
    given = jax.tree.map(lambda a: a[:batch], x)
    return {key: functools.partial(run, given) for key, run in found.items()}


def figures(name: str) -> dict[str, str]:
    found, x, expected = runners(name)
    errors = (np.square(run(x) - expected).sum() for run in found.values())
    ratios = (f"{10 * np.log10(np.square(expected).sum() / error):.1f}" for error in errors)
    return dict(zip(("dB", "the peer's dB"), ratios, strict=True))


def rows() -> Iterator[Row]:
    for name in NETWORKS:
        for batch in 1, 8:
            shown = functools.partial(figures, name) if batch == 1 else dict
            yield Row(
                name,
                f"batch {batch}",
                functools.partial(contenders, name, batch),
                False,
                figures=shown,
            )
