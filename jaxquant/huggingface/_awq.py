"""The GEMM layout of AutoAWQ, and of the tools that follow it."""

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


def awq_layout(config: dict[str, Any]) -> Callable[[Module], GroupedMatrix | None]:
    """Checks the configuration, and returns the function that finds a layer's matrix."""
    option(config, "version" if config.get("version") else "format", ("gemm",), "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise ValueError(
            "in its quantization_config, backend must not be 'llm-awq', which has another layout"
        )
    bits = option(config, "bits", (4, 8))
    count = 32 // bits

    def unpacked(words: np.ndarray) -> np.ndarray:
        """Returns the codes in order. An int32 holds its even output channels, then its odd."""
        halves = signed_fields(words, bits).reshape(len(words), -1, 2, count // 2)
        return halves.swapaxes(2, 3).reshape(len(words), -1)

    def find(module: Module) -> GroupedMatrix | None:
        if not module.has("qweight"):
            return None
        qweight = module.take("qweight", ("int32",), (None, None))
        depth, words = qweight.shape
        groups = -(-depth // (size := group_size_of(config, depth)))
        scales = module.take("scales", FLOATS, (groups, words * count))
        is_symmetric = not config.get("zero_point", True)
        has_zeros = module.has("qzeros") or not is_symmetric
        qzeros = module.take("qzeros", ("int32",), (groups, words)) if has_zeros else None
        return GroupedMatrix(
            shape=(words * count, depth),
            bits=bits,
            group_size=size,
            codes=lambda start, stop: unpacked(
                qweight.read(slice(None), slice(start // count, stop // count))
            ),
            parameters=lambda: (scales.read(), unpacked(qzeros.read()) if qzeros else 0),
            is_symmetric=is_symmetric,
            groups=None,
        )

    return find
