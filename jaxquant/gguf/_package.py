"""Imports the `gguf` package, which is an extra."""

from typing import Any


def import_gguf() -> Any:
    try:
        import gguf
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "GGUF files need the package gguf: pip install 'jaxquant[gguf]'", name=error.name
        ) from error
    return gguf
