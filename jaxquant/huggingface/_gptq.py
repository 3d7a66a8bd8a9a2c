"""The layout of AutoGPTQ, GPTQModel and the tools that follow them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant.huggingface._groups import (
    FLOATS,
    GroupedMatrix,
    Module,
    group_size_of,
    option,
    signed_fields,
)


def gptq_layout(config: dict[str, Any]) -> Callable[[Module], GroupedMatrix | None]:
    if config.get("is_marlin_format"):
        config = config | {"checkpoint_format": "marlin"}
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    is_first_version = option(config, key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    option(config, "bits", (4, 8))
    # The first version stores each zero point less 1. GPTQModel takes that off whole words, so that
    # a zero point of 0 borrows from its neighbour.
    borrows = "gptqmodel" in str(config.get("meta")).lower()

    def find(module: Module) -> GroupedMatrix | None:
        if not module.has("qweight"):
            return None
        qweight = module.take("qweight", ("int32",), (None, None))
        (words, columns), own = qweight.shape, _of_layer(config, module)
        bits = option(own, "bits", (4, 8))
        shapes = [(words * 32 // bits - spare,) for spare in range(32 // bits)]
        g_idx = module.take("g_idx", ("int32", "int64"), *shapes) if module.has("g_idx") else None
        depth = g_idx.shape[0] if g_idx else words * 32 // bits
        count = -(-depth // (size := group_size_of(own, depth)))
        scales = module.take("scales", FLOATS, (count, columns))
        qzeros = module.take("qzeros", ("int32",), (count, -(-columns * bits // 32)))

        def parameters() -> tuple[np.ndarray, np.ndarray]:
            zeros = qzeros.read().view(np.uint32)
            ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1) * is_first_version)
            tops = (
                np.uint32(0) if borrows else ones << np.uint32(bits - 1)
            )  # No carry passes these.
            return scales.read(), signed_fields(((zeros & ~tops) + ones) ^ (zeros & tops), bits)[
                :, :columns
            ]

        return GroupedMatrix(
            shape=(columns, depth),
            bits=bits,
            group_size=size,
            codes=lambda start, stop: (
                signed_fields(qweight.read(slice(None), slice(start, stop)).T, bits).T
            ),
            parameters=parameters,
            is_symmetric=bool(own.get("sym", True)),
            groups=g_idx,
            is_reordered=bool(own.get("desc_act")),
        )

    return find


def _of_layer(config: dict[str, Any], module: Module) -> dict[str, Any]:
    """Reads a layer's own width and group size from its shapes, if GPTQModel overrode some."""
    if not config.get("dynamic"):
        return config
    (words, _), (count, columns), (_, zero_words) = (
        module.take(part, ("int32", *FLOATS), (None, None)).shape
        for part in ("qweight", "scales", "qzeros")
    )
    bits = max(1, 32 * zero_words // columns)
    depth = words * 32 // bits
    if count == -(-depth // group_size_of(config, depth)):
        return config | {"bits": bits}
    size = 1 << ((depth - 1) // count).bit_length() if depth % count else depth // count
    return config | {"bits": bits, "group_size": size}
