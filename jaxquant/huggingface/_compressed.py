"""The layouts of compressed-tensors for integer weights: packed in int32, or as int8."""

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

_FORMATS = "pack-quantized", "int-quantized", "naive-quantized"


def compressed_layout(config: dict[str, Any]) -> Callable[[Module], GroupedMatrix | None]:
    format = option(config, "format", (*_FORMATS, "mixed-precision"))
    option(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    if config.get("transform_config"):
        raise ValueError(
            "its quantization_config must have no transform_config, which rotates the activations "
            "too"
        )
    schemes = []
    for group in (group for group in config["config_groups"].values() if group.get("weights")):
        option(group, "format", _FORMATS, format)
        option(weights := group["weights"], "type", ("int",), "int")
        option(weights, "num_bits", (4, 8), 8)
        strategy = "group" if (weights.get("group_size") or -1) != -1 else "channel"
        is_grouped = (
            option(weights, "strategy", ("tensor", "channel", "group"), strategy) == "group"
        )
        schemes.append({"num_bits": 8} | weights | ({} if is_grouped else {"group_size": -1}))

    def find(module: Module) -> GroupedMatrix | None:
        """The file does not say which scheme a layer has, but its shapes do."""
        if not (module.has("weight_packed") or module.has("weight_scale")):
            return None
        problem = ValueError(
            f"no scheme in its quantization_config quantizes {module.prefix[:-1]!r}"
        )
        for scheme in sorted(
            schemes, key=lambda scheme: (-scheme["num_bits"], scheme.get("symmetric", True))
        ):
            if (
                len(schemes) == 1
                or scheme.get("symmetric", True)
                or module.has("weight_zero_point")
            ):
                try:
                    return _find(module, scheme)
                except ValueError as error:
                    problem = error
        raise problem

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
    is_symmetric = scheme.get("symmetric", True)
    if module.has("weight_zero_point") or not is_symmetric:
        zeros = module.take(
            "weight_zero_point", ("int8", "int32"), (-(-columns * bits // 32), count), *shapes
        )

    def by_group(parameter: np.ndarray) -> np.ndarray:
        return np.broadcast_to(parameter.reshape(-1, count), (columns, count)).T

    def parameters() -> tuple[np.ndarray, Any]:
        if zeros and is_packed and zeros.dtype == np.int32 and len(zeros.shape) == 2:
            return by_group(scale.read()), signed_fields(zeros.read().T, bits)[:, :columns]
        return by_group(scale.read()), _checked(by_group(zeros.read()), bits) if zeros else 0

    def codes(start: int, stop: int) -> np.ndarray:
        rows = weight.read(slice(start, stop))
        return (signed_fields(rows, bits) if is_packed else _checked(rows, bits)).T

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


def _checked(codes: np.ndarray, bits: int) -> np.ndarray:
    if codes.min() < -(1 << bits - 1) or codes.max() >= 1 << bits - 1:
        raise ValueError(
            f"codes must have {bits} bits, got some from {codes.min()} to {codes.max()}"
        )
    return codes
