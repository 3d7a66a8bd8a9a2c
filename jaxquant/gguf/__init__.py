"""Reads and writes GGUF files, the format of llama.cpp. It needs the extra `jaxquant[gguf]`."""

from jaxquant.gguf._load import load as load
from jaxquant.gguf._save import save as save
