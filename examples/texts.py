"""English text for calibration and training that needs no download: Python's own reference."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np


def as_sequences(tokenizer: Any, text: str, length: int) -> np.ndarray:
    """Cuts a text into rows of `length` tokens, and drops what is left over."""
    ids = np.int32(tokenizer.encode(text).ids)
    return ids[: len(ids) // length * length].reshape(-1, length)


def python_reference(tokenizer: Any, length: int) -> np.ndarray:
    """Returns rows of tokens in a seeded order. No paragraph is in two of them."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    rows = as_sequences(tokenizer, "\n".join(dict.fromkeys(paragraphs)), length)
    return np.random.default_rng(0).permutation(rows)
