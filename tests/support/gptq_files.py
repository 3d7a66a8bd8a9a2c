"""Checkpoints in GPTQ's layout with random codes, packed bit by bit as AutoGPTQ does it."""

import json

import numpy as np
from safetensors.numpy import save_file


def packed(numbers, bits):
    """Packs the first axis into int32, with the first number in the lowest bits."""
    parts = np.uint32(numbers % 2**bits).reshape(-1, 32 // bits, numbers.shape[1])
    return sum(parts[:, i] << bits * i for i in range(32 // bits)).view(np.int32)


def write_checkpoint(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: np.array(x, order="C") for name, x in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def write_gptq(folder, depth, columns, changes=None, **options):
    """Writes the layer "up", and returns its floats as (out, in). `changes` replace tensors."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | options
    rng, bits, size = np.random.default_rng(0), config["bits"], config["group_size"]
    groups = np.arange(depth, dtype=np.int32) // (depth if size == -1 else size)
    groups = rng.permutation(groups) if config.get("desc_act") else groups
    codes, shape = rng.integers(0, 2**bits, (depth, columns), np.int32), (groups.max() + 1, columns)
    zeros = np.full(shape, 2 ** (bits - 1)) if config["sym"] else rng.integers(0, 2**bits, shape)
    scales, less = (
        np.float16(rng.uniform(0.001, 0.01, shape)),
        config.get("checkpoint_format") != "gptq_v2",
    )
    tensors = {
        "qweight": packed(codes, bits),
        "qzeros": packed(zeros.T - less, bits).T,
        "scales": scales,
        "g_idx": groups,
    }
    tensors = {f"up.{name}": x for name, x in (tensors | (changes or {})).items() if x is not None}
    write_checkpoint(folder, tensors, config)
    return (np.float32(codes - zeros[groups]) * np.float32(scales)[groups]).T
