"""`load`, which reads a folder of safetensors files into packed weights."""

import errno
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxquant._checkpoints.loading import Pending, naming, read_all, read_array
from jaxquant._graph.files import as_path
from jaxquant._types.arguments import as_flag
from jaxquant.huggingface._awq import awq_layout
from jaxquant.huggingface._compressed import compressed_layout
from jaxquant.huggingface._files import list_tensors, read_json
from jaxquant.huggingface._gptq import gptq_layout
from jaxquant.huggingface._groups import GroupedMatrix, Module, option

_LAYOUTS = {"gptq": gptq_layout, "awq": awq_layout, "compressed-tensors": compressed_layout}
_QUANTIZED_PARTS = "qweight", "qzeros", "weight_packed", "weight_scale"


def load(folder: str | os.PathLike[str], *, progress: bool = True) -> dict[str, Any]:
    """Returns the tensors of a checkpoint by name, whether it is one file or several.

    A quantized layer becomes PackedWeights of the shape (out, in), for `jaxquant.dynamic`, with
    exactly its values. It is named as in the float model, so "up.qweight" becomes "up.weight".
    Other tensors become arrays of their own dtype.

    Args:
        folder: It holds the safetensors files and config.json, as `snapshot_download` gives them.
            The `quantization_config` there may name GPTQ, AWQ or compressed-tensors, with integer
            weights of 4 or 8 bits.
        progress: Whether to show a progress bar on a terminal.

    Raises:
        ValueError: If it names another scheme, or if a file is missing, cut short or damaged.
    """
    source, progress = as_path(folder), as_flag("progress", progress)
    if not source.is_dir():
        code = errno.ENOTDIR if source.exists() else errno.ENOENT
        raise OSError(
            code, "folder must be on this machine, as snapshot_download gives one", str(source)
        )
    with naming(folder):
        find, tensors = _layout_of(source), list_tensors(source)
        pending, taken = {}, set[str]()
        for prefix in dict.fromkeys("".join(name.rpartition(".")[:2]) for name in tensors):
            if matrix := find(module := Module(prefix, tensors)):
                pending[f"{prefix}weight"] = Pending(
                    sum(x.nbytes for x in set(module.taken)), matrix.read
                )
                taken.update(tensor.name for tensor in module.taken)
        for name, tensor in tensors.items():
            if name in taken:
                continue
            if name in pending or name.rpartition(".")[2] in _QUANTIZED_PARTS:
                raise ValueError(f"it has the tensor {name!r}, but no config.json that explains it")
            pending[name] = Pending(
                tensor.nbytes,
                functools.partial(
                    read_array, tensor.path, tensor.offset, tensor.shape, tensor.dtype
                ),
            )
        return read_all(pending, progress)


def _layout_of(folder: Path) -> Callable[[Module], GroupedMatrix | None]:
    """Returns the function that finds each layer's matrix, by the folder's configuration.

    Multimodal models and early tools keep that in other places than `quantization_config`.
    """
    model = read_json(folder / "config.json")
    try:
        config = (
            model.get("quantization_config")
            or (model.get("text_config") or {}).get("quantization_config")
            or model.get("compression_config")
            or {}
        )
        if of_gptq := read_json(folder / "quantize_config.json"):
            config = {"quant_method": "gptq"} | of_gptq | config
        if not config:
            return lambda module: None
        return _LAYOUTS[option(config, "quant_method", _LAYOUTS)](config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its quantization_config is damaged ({error!r})") from None
