"""The layouts of compressed-tensors for integer weights: packed in int32, or as int8."""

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

_FORMATS = "pack-quantized", "int-quantized", "naive-quantized"


def compressed_layout(config: dict[str, Any]) -> Callable[[Module], GroupedMatrix | None]:
    """Checks the configuration, and returns the function that finds a layer's matrix."""
    option(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    refuse_entries(config, "transform_config")
    schemes = []
    for name, group in (config.get("config_groups") or {}).items():
        if isinstance(group, list):
            raise ValueError(f"its quantization_config must spell out the preset {name!r}")
        if weights := group.get("weights"):
            option(group, "format", _FORMATS, config.get("format"))
            option(weights, "type", ("int",), "int")
            bits = option(weights, "num_bits", (4, 8), 8)
            strategy = "channel" if (weights.get("group_size") or -1) == -1 else "group"
            strategy = option(weights, "strategy", ("tensor", "channel", "group"), strategy)
            size = weights.get("group_size") if strategy == "group" else -1
            schemes.append({"symmetric": True} | weights | {"num_bits": bits, "group_size": size})
    # Codes that come as int8 fit either width, and so get the greater one.
    schemes.sort(key=lambda scheme: -scheme["num_bits"])

    def find(module: Module) -> GroupedMatrix | None:
        if not (module.has("weight_packed") or module.has("weight_scale")):
            return None
        alike = [x for x in schemes if bool(x["symmetric"]) != module.has("weight_zero_point")]
        return by_scheme(module, alike or schemes, _find)

    return find


def _find(module: Module, scheme: dict[str, Any]) -> GroupedMatrix:
    bits, is_packed = scheme["num_bits"], module.has("weight_packed")
    if is_packed:
        columns, depth = module.take("weight_shape", ("int32", "int64"), (2,)).read().tolist()
        weight = module.take("weight_packed", ("int32",), (columns, -(-depth * bits // 32)))
    else:
        columns, depth = (weight := module.take("weight", ("int8",), (None, None))).shape
    count = -(-depth // (size := group_size_of(scheme, depth)))
    shapes = [(columns, count), *([(1,), (), (1, 1), (columns,)] if count == 1 else [])]
    scale, zeros = module.take("weight_scale", FLOATS, *shapes), None
    is_symmetric = scheme["symmetric"]
    if module.has("weight_zero_point") or not is_symmetric:
        zeros = module.take(
            "weight_zero_point", ("int8", "int32"), (-(-columns * bits // 32), count), *shapes
        )

    def by_group(parameter: np.ndarray) -> np.ndarray:
        return np.broadcast_to(parameter.reshape(-1, count), (columns, count)).T

    def parameters() -> tuple[np.ndarray, Any]:
        if zeros and is_packed and zeros.dtype == np.int32 and len(zeros.shape) == 2:
            return by_group(scale.read()), signed_fields(zeros.read().T, bits)[:, :columns]
        return by_group(scale.read()), _check_range(by_group(zeros.read()), bits) if zeros else 0

    def codes(start: int, stop: int) -> np.ndarray:
        rows = weight.read(slice(start, stop))
        return (signed_fields(rows, bits) if is_packed else _check_range(rows, bits)).T

    has_groups = module.has("weight_g_idx")
    return GroupedMatrix(
        shape=(columns, depth),
        bits=bits,
        group_size=size,
        codes=codes,
        parameters=parameters,
        is_symmetric=is_symmetric,
        groups=module.take("weight_g_idx", ("int32", "int64"), (depth,)) if has_groups else None,
        is_reordered=has_groups,
    )


def _check_range(codes: np.ndarray, bits: int) -> np.ndarray:
    if codes.min() < -(1 << bits - 1) or codes.max() >= 1 << bits - 1:
        raise ValueError(
            f"codes must have {bits} bits, got some from {codes.min()} to {codes.max()}"
        )
    return codes
