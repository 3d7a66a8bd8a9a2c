"""`load`, which reads a GGUF file into packed weights."""

import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant._checkpoints.loading import (
    Pending,
    naming,
    on_device,
    read_all,
    read_array,
    read_matrices,
)
from jaxquant._graph.files import as_path
from jaxquant._types.arguments import as_flag
from jaxquant.gguf._block_types import BLOCK_TYPES
from jaxquant.gguf._header import Tensor, read_header
from jaxquant.gguf._package import import_gguf

PLAIN_TYPES = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
}


def load(
    path: str | os.PathLike[str], *, progress: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the tensors of a GGUF file by name, and its metadata.

    A quantized matrix becomes PackedWeights of the shape (out, in), for `jaxquant.dynamic`. It
    keeps its exact values in the types Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL,
    IQ4_XS and MXFP4. Other tensors become arrays.

    Args:
        path: The file, or any part of a file in several parts.
        progress: Whether to show a progress bar on a terminal.

    Warns:
        UserWarning: If matrices of other types were decoded and quantized again, to 8 bits.

    Raises:
        ValueError: If the file is cut short or damaged, or if one of its parts is missing.
    """
    source, progress = as_path(path), as_flag("progress", progress)
    with naming(path):
        tensors, metadata = _read_parts(source)
        pending = {x.name: Pending(x.size, _reader_of(x)) for x in tensors}
        loaded = read_all(pending, progress)
    known = {*PLAIN_TYPES, *BLOCK_TYPES}
    if others := [x.type.name for x in tensors if x.type.name not in known and _is_matrix(x)]:
        warnings.warn(
            f"no kernel takes {', '.join(sorted(set(others)))}, so {len(others)} of the tensors in "
            f"{source.name!r} were decoded, and are held in 8-bit blocks",
            stacklevel=2,
        )
    return loaded, metadata


def _read_parts(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    """Reads the headers of all parts. The first has the metadata."""
    tensors, metadata = read_header(path)
    if isinstance(count := metadata.get("split.count"), int | np.integer) and count > 1:
        if not (match := re.fullmatch(rf"(.*)-\d{{5}}(-of-{count:05}\.gguf)", path.name, re.I)):
            raise ValueError(
                f"it is one of {count} parts, so its name must end as '-00001-of-{count:05}.gguf' "
                "does"
            )
        tensors = []
        for number in range(int(count)):
            if not (part := path.with_name(f"{match[1]}-{number + 1:05}{match[2]}")).exists():
                raise ValueError(f"its part {part.name!r} is missing")
            with naming(part.name):
                own_tensors, own = read_header(part)
            tensors, metadata = tensors + own_tensors, own if number == 0 else metadata
        found = len({tensor.name for tensor in tensors})
        stated = metadata.get("split.tensors.count", found)
        if not found == len(tensors) == stated:
            raise ValueError(
                f"its parts do not belong together: they claim {stated} tensors, and have {found}"
            )
    return tensors, {key: value for key, value in metadata.items() if not key.startswith("split.")}


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and 0 not in tensor.shape


def _reader_of(tensor: Tensor) -> Any:
    """Returns the function that reads a tensor. It refuses a type that nothing decodes."""
    if tensor.type.name in PLAIN_TYPES:
        return functools.partial(
            read_array, tensor.path, tensor.offset, tensor.shape, PLAIN_TYPES[tensor.type.name]
        )
    gguf = import_gguf()
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[tensor.type][1]), np.uint8), tensor.type)
    except NotImplementedError:
        raise ValueError(
            f"the tensor {tensor.name!r} has the type {tensor.type.name}, which the gguf package "
            "cannot decode"
        ) from None
    return functools.partial(_read_packed if _is_matrix(tensor) else _read_decoded, tensor)


def _read_decoded(tensor: Tensor) -> Any:
    """Reads a quantized vector, or an empty tensor, as float32."""
    if 0 in tensor.shape:
        return on_device(np.zeros(tensor.shape, np.float32))
    return on_device(import_gguf().dequantize(tensor.rows(0, 1), tensor.type).ravel())


def _read_packed(tensor: Tensor) -> Any:
    gguf, kept = import_gguf(), BLOCK_TYPES.get(tensor.type.name, BLOCK_TYPES["Q8_0"])

    def read(start: int, stop: int) -> Any:
        data = tensor.rows(start, stop)
        if tensor.type.name not in BLOCK_TYPES:
            with np.errstate(all="ignore"):  # A scale that is not finite is refused later.
                data = gguf.quantize(
                    gguf.dequantize(data, tensor.type), gguf.GGMLQuantizationType.Q8_0
                )
        return kept.read(data)

    format = kept.format
    is_one_block = tensor.shape[-1] == format.block_size
    return read_matrices(
        tensor.shape, format._replace(block_size=None) if is_one_block else format, read
    )
