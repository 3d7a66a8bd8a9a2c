"""Reads safetensors checkpoints in the layouts of GPTQ, AWQ and compressed-tensors."""

from jaxquant.huggingface._load import load as load
