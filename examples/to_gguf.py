"""Quantizes a Llama's GGUF file of floats with calibration, and writes a file for llama.cpp."""

import argparse
from pathlib import Path
from typing import Any

import chat
import jax
import numpy as np
import texts

import jaxquant as jq

LENGTH = 500


def quantize_file(source: Path, target: Path, kind: str, sequences: np.ndarray) -> None:
    tensors, metadata = jq.gguf.load(source)

    def logits(tensors: dict[str, Any], tokens: jax.Array) -> jax.Array:
        weights, config = chat.from_gguf(tensors, metadata)
        cache = chat.empty_cache(config, len(tokens))
        return chat.forward(weights, tokens, 0, cache, config, len(tokens))[0]

    batches, recipe = [(tokens,) for tokens in sequences], jq.Recipe(weights=kind)
    small = jq.quantize_weights(logits, tensors, sequences[0], recipe=recipe, batches=batches)
    metadata.pop("general.file_type", None)  # It would still name the type of the floats.
    jq.gguf.save(small, target, metadata=metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file from llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("target", type=Path)
    parser.add_argument("--type", default="Q4_0", type=str.upper, choices=("Q4_0", "Q4_1", "Q8_0"))
    parser.add_argument("--model", default=chat.MODEL, help="on Hugging Face, for its tokenizer")
    parser.add_argument("--sequences", type=int, default=8, help=f"of {LENGTH} tokens each")
    arguments = parser.parse_args()
    sequences = texts.python_reference(chat.load_tokenizer(arguments.model), LENGTH)
    quantize_file(
        arguments.source, arguments.target, arguments.type, sequences[: arguments.sequences]
    )


if __name__ == "__main__":
    main()
