"""The safetensors files of a checkpoint, from which tensors are read piece by piece."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
}


class Tensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, *index: slice) -> np.ndarray:
        """Reads the tensor or a slice of it. The file is mapped only during the call."""
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[index])


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a file, which is empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path.name} must hold a JSON object, got {type(found).__name__}")
    return found


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Describes the tensors in the files that the index names, or else in all safetensors files."""
    index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    if not (
        isinstance(index, dict)
        and all(isinstance(x, str) and Path(x).name == x for x in index.values())
    ):
        raise ValueError("its index must map each tensor to the name of a file in the folder")
    whole = [path.name for path in folder.glob("model.safetensors")]
    names = set(index.values()) or whole or {path.name for path in folder.glob("*.safetensors")}
    if not names:
        raise ValueError("it has no .safetensors file")
    tensors: dict[str, Tensor] = {}
    for path in (folder / name for name in sorted(names)):
        for tensor in _describe(path):
            if index.get(tensor.name, path.name) != path.name:
                continue
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(
                    f"the tensor {tensor.name!r} is both in {first.path.name} and in {path.name}"
                )
    if missing := index.keys() - tensors.keys():
        raise ValueError(f"its index names the tensor {min(missing)!r}, which its file lacks")
    return tensors


def _describe(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise ValueError(f"its part {path.name} is missing")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = [(name, tuple(x.get_shape()), x.get_dtype()) for name, x in slices.items()]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is cut short or damaged ({error})") from None
    # The package has checked that the tensors follow each other up to the end of the file.
    tensors, end = [], path.stat().st_size
    for name, shape, dtype in reversed(found):
        if dtype not in _DTYPES:
            raise ValueError(
                f"the tensor {name!r} must be of integers, or of floats of 16 bits or more, got "
                f"{dtype}"
            )
        tensor = Tensor(path, name, shape, jnp.dtype(_DTYPES[dtype]), end)
        tensors.append(tensor._replace(offset=(end := end - tensor.nbytes)))
    return tensors[::-1]
