"""The encoder of Whisper, tiny, from 30 seconds of a log-mel spectrogram to its features."""

import io
import json
import subprocess
import wave
from pathlib import Path
from typing import Any

import jax
import numpy as np
from distilbert import SUBJECTS, VERDICTS
from huggingface_hub import hf_hub_download
from jax import lax
from pretrained import download
from scipy import signal

MODEL, _RATE = "openai/whisper-tiny", 16_000


def fn(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def normalize(name: str, h: jax.Array) -> jax.Array:
        h = jax.nn.standardize(h, epsilon=1e-5)
        return h * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    for name, stride in ("conv1", 1), ("conv2", 2):
        axes = "NWC", "OIW", "NWC"
        x = lax.conv_general_dilated(
            x, weights[f"{name}.weight"], [stride], [(1, 1)], None, None, axes
        )
        x = jax.nn.gelu(x + weights[f"{name}.bias"], approximate=False)
    h = x + weights["embed_positions.weight"].T
    for layer in (f"layers.{i}" for i in range(4)):
        y = normalize(f"{layer}.self_attn_layer_norm", h)
        heads = (dense(f"{layer}.self_attn.{p}_proj", y).reshape(-1, 1500, 6, 64) for p in "qkv")
        h += dense(
            f"{layer}.self_attn.out_proj", jax.nn.dot_product_attention(*heads).reshape(h.shape)
        )
        y = dense(f"{layer}.fc1", normalize(f"{layer}.final_layer_norm", h))
        h += dense(f"{layer}.fc2", jax.nn.gelu(y, approximate=False))
    return normalize("layer_norm", h)


def _spectrogram(text: str, voice: str, filters: np.ndarray) -> np.ndarray:
    """Has the program espeak-ng read the text, and pads that with silence."""
    spoken = subprocess.check_output(
        ["espeak-ng", "-v", voice, "--stdout", "--stdin"], input=text.encode()
    )
    with wave.open(io.BytesIO(spoken)) as stream:
        rate, samples = stream.getframerate(), np.frombuffer(stream.readframes(2**24), np.int16)
    audio = signal.resample_poly(samples / 2**15, _RATE, rate)[: 30 * _RATE]
    audio = np.pad(np.pad(audio, (0, 30 * _RATE - len(audio))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(audio, 400)[::160][:3000]
    power = abs(np.fft.rfft(frames * signal.get_window("hann", 400))) ** 2
    logarithms = np.log10(np.maximum(power @ filters.T, 1e-10))
    return np.float32(np.maximum(logarithms, logarithms.max() - 8) + 4)[None] / 4


def load() -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
    """The voices and texts that calibrate are others than those that judge."""
    settings = json.loads(Path(hf_hub_download(MODEL, "preprocessor_config.json")).read_text())
    voices = "en-us", "en-gb+f3", "en-us+f2", "en-gb-scotland"
    batches = [
        _spectrogram(
            " ".join(f"{subject} {x}" for x in VERDICTS[i % 2 :: 2 - i // 2]),
            voice,
            np.array(settings["mel_filters"]),
        )
        for i, (subject, voice) in enumerate(zip(SUBJECTS, voices, strict=True))
    ]
    weights = download(MODEL, "model.encoder.")
    return {k: w for k, w in weights.items() if "decoder" not in k}, batches[::3], batches[1:3]
