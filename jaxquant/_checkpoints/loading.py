"""Brings a checkpoint's tensors to the device piece by piece, so that none is ever held twice."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxquant._types.qparams import Shape
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.code_lines import PANEL_COLUMNS, Coding
from jaxquant.ops.formats.coded_panels import CODED_PANELS, CodedWeights, coded_leaves
from jaxquant.ops.formats.packed import COLUMN, DEPTH, STACK
from jaxquant.ops.formats.parameter_lines import Parameters

_PIECE = 2**19  # About so many numbers are converted at a time.
_ALIGNMENT = 64  # XLA's CPU client takes over such memory without a copy.


class Pending(NamedTuple):
    """A tensor whose description has been checked, and which is yet to be read."""

    size: int  # its bytes in the file
    read: Callable[[], Any]


class BlockFormat(NamedTuple):
    """How packed weights hold a matrix: its type of codes, their coding, and its block size."""

    qtype: QType
    coding: Coding
    block_size: int | None


@contextlib.contextmanager
def naming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Makes each ValueError name the checkpoint that it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(source)!r}: {error}") from None


def read_all(pending: Mapping[str, Pending], progress: bool) -> dict[str, Any]:
    tensors, total = {}, sum(tensor.size for tensor in pending.values())
    # With None, tqdm shows its bar only on a terminal, and so fills no log.
    options = {"unit": "B", "unit_scale": True, "disable": None if progress else True}
    with tqdm(desc="loading", total=total, **options) as bar:
        for name, tensor in pending.items():
            try:
                tensors[name] = tensor.read()
            except ValueError as error:
                raise ValueError(f"in the tensor {name!r}, {error}") from None
            bar.update(tensor.size)
    return tensors


def read_array(path: Path, offset: int, shape: Shape, dtype: Any) -> Any:
    """Reads a plain array straight into the memory that it keeps."""
    array = _aligned(shape, dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise ValueError("the file was cut short while it was being read")
    return on_device(array)


def on_device(array: np.ndarray) -> Any:
    """Puts an array on the device, unless JAX would round it because 64-bit mode is off."""
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def read_matrices(
    shape: Shape,
    format: BlockFormat,
    read: Callable[[int, int], tuple[np.ndarray, Parameters]],
    order: np.ndarray | None = None,
) -> CodedWeights:
    """Packs weights of the shape (..., out, in).

    Args:
        read: Takes a range of the rows of all the matrices. It gives their codes as (in, rows),
            with the padding that `coded_depth` asks for, and their parameters.
        order: If `read` gives the input channels of a single matrix in another order, their
            indices.
    """
    *stack, columns, depth = shape
    count, leaves = math.prod(stack), list[Any]()
    step = max(1, _PIECE // depth // PANEL_COLUMNS) * PANEL_COLUMNS
    for matrix in range(count):
        for start in range(0, columns, step):
            stop = min(columns, start + step)
            codes, parameters = read(matrix * columns + start, matrix * columns + stop)
            if not all(np.isfinite(part).all() for part in jax.tree.leaves(parameters)):
                raise ValueError("a scale is NaN or infinite, so the file is damaged")
            piece = coded_leaves(codes, parameters, format.coding)
            lead = count, -(-columns // PANEL_COLUMNS)
            leaves = leaves or jax.tree.map(
                lambda x, lead=lead: _aligned((*lead, *x.shape[1:]), x.dtype), list(piece)
            )
            for leaf, part in zip(jax.tree.leaves(leaves), jax.tree.leaves(piece), strict=True):
                leaf[matrix, start // PANEL_COLUMNS :][: len(part)] = part
    leaves.append(None if order is None else order.astype(np.int32).reshape(1, 1, 1, -1))
    return CodedWeights._of(
        CODED_PANELS,
        jax.tree.map(on_device, leaves),
        format.qtype,
        tuple(shape),
        arrangement=(*((STACK, n) for n in stack if n > 1), (COLUMN, columns), (DEPTH, depth)),
        groups=count,
        block_size=format.block_size,
        coding=format.coding,
    )


def _aligned(shape: Shape, dtype: Any) -> np.ndarray:
    """Returns an uninitialized array whose memory XLA can take over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
