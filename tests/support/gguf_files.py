"""GGUF files of random blocks, which the `gguf` package writes and decodes."""

import gguf
import numpy as np

import jaxquant as jq

EXACT_TYPES = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
# Where a block has its float16 numbers, unless that is at its start.
HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "MXFP4": [],
}


def kind_of(name):
    return gguf.GGMLQuantizationType[name]


def random_blocks(name, *shape, seed=0):
    """Every bit is random, but scales are finite. Some are negative, zero or subnormal."""
    rng, (size, length) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind_of(name)]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // size, length), np.uint8)
    lead = *blocks.shape[:-1], 1
    for at in HALVES.get(name, [0]):
        halves = rng.normal(size=lead) * rng.choice([0.01, 0.01, 0.003, 1e-6, 0], lead)
        blocks[..., at : at + 2] = np.float16(halves).view(np.uint8)
    if name == "MXFP4":
        blocks[..., :1] = rng.integers(115, 125, lead)
    return blocks.reshape(*shape[:-1], -1)


def decoded(name, data):
    return gguf.dequantize(data, kind_of(name))


def write(path, tensors, prepare=lambda writer: None, **options):
    """Each tensor is an array, or the name of a type with its bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and kind_of(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def loaded(folder, name, *shape, seed=0):
    """Returns random weights as jaxquant loads them, and as the package decodes them."""
    data = random_blocks(name, *shape, seed=seed)
    path = write(folder / f"{name}-{seed}.gguf", {"w": (name, data)})
    return jq.gguf.load(path)[0]["w"], decoded(name, data)


def read(path):
    """Returns the name of each tensor's type, and its floats, by the package."""
    tensors = gguf.GGUFReader(path).tensors
    return {x.name: (x.tensor_type.name, gguf.dequantize(x.data, x.tensor_type)) for x in tensors}
