"""Tokenizers, and English text for calibration that needs no download: Python's own reference."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from tokenizers import Tokenizer


def read_tokenizer(path: str | Path) -> Any:
    """Reads a tokenizer.json, and leaves out the padding that it may ask for."""
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(Path(path).read_bytes()) | {"padding": None})
    )
    # From version 1 of the package on, a tokenizer must be compiled before it encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def as_sequences(tokenizer: Any, text: str, length: int) -> np.ndarray:
    """Cuts a text into rows of `length` tokens, and drops what is left over."""
    ids = np.int32(tokenizer.encode(text).ids)
    return ids[: len(ids) // length * length].reshape(-1, length)


def python_reference(tokenizer: Any, length: int) -> np.ndarray:
    """Returns rows of tokens in a seeded order. No paragraph is in two of them."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    rows = as_sequences(tokenizer, "\n".join(dict.fromkeys(paragraphs)), length)
    return np.random.default_rng(0).permutation(rows)
