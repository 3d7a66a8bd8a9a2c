"""The layout of AutoGPTQ, GPTQModel and the tools that follow them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant.huggingface._groups import (
    FLOATS,
    GroupedMatrix,
    Module,
    by_scheme,
    group_size_of,
    option,
    refuse_entries,
    signed_fields,
)


def gptq_layout(config: dict[str, Any]) -> Callable[[Module], GroupedMatrix | None]:
    """Checks the configuration, and returns the function that finds a layer's matrix."""
    if config.get("is_marlin_format"):
        config = config | {"checkpoint_format": "marlin"}
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = option(config, key, ("gptq", "gptq_v2"), "gptq")
    refuse_entries(config, "rotation", "adapter")
    # GPTQModel may override the options of single layers.
    schemes = [config, *(config | changes for changes in (config.get("dynamic") or {}).values())]
    for scheme in schemes:
        option(scheme, "bits", (4, 8))
    find = functools.partial(_find, version, "gptqmodel" in str(config.get("meta")).lower())
    return lambda module: by_scheme(module, schemes, find) if module.has("qweight") else None


def _zero_points(words: np.ndarray, bits: int, version: str, is_from_gptqmodel: bool) -> np.ndarray:
    """Unpacks the zero points. The first version stores each less 1, which wraps around for 0."""
    if version == "gptq_v2":
        return signed_fields(words, bits)
    if is_from_gptqmodel:  # It subtracts from whole words, so that a 0 borrows from its neighbour.
        return signed_fields(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
    less_one, greatest = signed_fields(words, bits), 2 ** (bits - 1) - 1
    return np.where(less_one == greatest, ~less_one, less_one + 1)


def _find(
    version: str, is_from_gptqmodel: bool, module: Module, scheme: dict[str, Any]
) -> GroupedMatrix:
    qweight, bits = module.take("qweight", ("int32",), (None, None)), scheme["bits"]
    words, columns = qweight.shape
    shapes = [(words * 32 // bits - spare,) for spare in range(32 // bits)]
    g_idx = module.take("g_idx", ("int32", "int64"), *shapes) if module.has("g_idx") else None
    depth = g_idx.shape[0] if g_idx else words * 32 // bits
    count = -(-depth // (size := group_size_of(scheme, depth)))
    scales = module.take("scales", FLOATS, (count, columns))
    qzeros = module.take("qzeros", ("int32",), (count, -(-columns * bits // 32)))

    def codes(start: int, stop: int) -> np.ndarray:
        return signed_fields(qweight.read(slice(None), slice(start, stop)).T, bits).T

    def parameters() -> tuple[np.ndarray, np.ndarray]:
        zero_points = _zero_points(qzeros.read(), bits, version, is_from_gptqmodel)
        return scales.read(), zero_points[:, :columns]

    return GroupedMatrix(
        shape=(columns, depth),
        bits=bits,
        group_size=size,
        codes=codes,
        parameters=parameters,
        is_symmetric=bool(scheme.get("sym", True)),
        groups=g_idx,
        is_reordered=bool(scheme.get("desc_act")),
    )
