"""Pretrained networks in plain JAX, with the accuracy that the default calls must keep."""

from collections.abc import Callable
from typing import Any, NamedTuple

import dinov2
import distilbert

from benchmarks.networks import minilm, mobilenet, whisper


class Network(NamedTuple):
    fn: Callable[[Any, Any], Any]
    load: Callable[[], tuple[Any, list[Any], list[Any]]]  # weights, seen and unseen batches
    decibels: float
    labels: float = 0  # the share of float's

    @property
    def is_classifier(self) -> bool:
        return self.labels > 0


NETWORKS = {
    "MobileNetV3, small": Network(mobilenet.fn, mobilenet.load, 15, 0.9),
    "MiniLM, 128 tokens": Network(minilm.fn, minilm.load, 22),
    "DistilBERT, 128 tokens": Network(distilbert.distilbert, distilbert.load, 25, 0.9),
    "Whisper's encoder, tiny": Network(whisper.fn, whisper.load, 20),
    "DINOv2, small": Network(dinov2.dinov2, dinov2.load, 20),
}
