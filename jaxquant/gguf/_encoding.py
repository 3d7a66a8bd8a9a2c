"""Finds the type of GGUF that holds packed weights exactly, and gives their bytes in it."""

from typing import Any

import jax
import numpy as np

from jaxquant.gguf._block_types import BLOCK_TYPES
from jaxquant.ops.formats.block_panels import order_of
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE, from_lines
from jaxquant.ops.formats.packed import (
    DEPTH,
    FORMATS,
    SHARD,
    Arrangement,
    PackedWeights,
    arrangement_of,
    stack_of,
)
from jaxquant.ops.formats.parameter_lines import (
    SUPERBLOCK,
    Parameters,
    block_shape,
    read_parameters,
)


def encode(name: str, w: PackedWeights) -> tuple[str, np.ndarray] | None:
    """Returns a type's name and the rows of bytes, or None if no quantized type holds `w`."""
    arrangement, as_matrices = _with_depth_last(name, w), FORMATS[w.format].as_matrices
    depth = arrangement[-1][1]
    if as_matrices is None or depth % BLOCK_MULTIPLE:
        return None
    matrices = jax.tree.map(np.asarray, as_matrices(jax.device_get(w)))
    if matrices.order is not None:
        return None
    coding = matrices.coding
    _, size = block_shape(matrices.values, matrices.scale, coding)

    def as_one_matrix(array: np.ndarray, count: int) -> np.ndarray:
        """Joins the first `count` lines of the stored matrices, to (lines, all rows)."""
        sizes, order = [*(n for _, n in arrangement[:-1]), count], order_of(arrangement)
        stored = array[:, :count, : matrices.columns].reshape(-1, *(sizes[i] for i in order))
        whole = np.moveaxis(stored, range(1, stored.ndim), [1 + i for i in order])
        return whole.reshape(-1, count * (w.shape[-1] // depth)).T

    def by_block(parameter: Any) -> Any:
        spread = parameter.repeat(max(1, size // BLOCK_MULTIPLE), 1)
        return as_one_matrix(spread, depth // min(size, BLOCK_MULTIPLE))

    codes = as_one_matrix(from_lines(matrices.values, coding, np), depth)
    stored = read_parameters(matrices.values, matrices.scale, matrices.zero_point, coding)
    parameters = jax.tree.map(by_block, stored._replace(factors=None))
    if stored.factors is not None:
        each = (as_one_matrix(x, depth // SUPERBLOCK) for x in np.moveaxis(stored.factors, -2, 0))
        parameters = parameters._replace(factors=np.stack(list(each), 1))
    form = (w.qtype, coding, min(size, BLOCK_MULTIPLE)), stored.scale.dtype
    for kind, own in BLOCK_TYPES.items():
        if (own.format, own.scale_dtype) == form and stored.zero_point is None:
            return kind, own.write(codes, parameters)
    is_linear = not (coding.table or coding.has_offsets) and size >= BLOCK_MULTIPLE
    return _in_smallest_type(codes, parameters.in_float32()) if is_linear else None


def _with_depth_last(name: str, w: PackedWeights) -> Arrangement:
    """Returns the arrangement with one factor for the depth, which must be the last axis."""
    factors = list(arrangement_of(w) or ())
    depth = 1
    while factors and factors[-1][0] == DEPTH:
        depth *= factors.pop()[1]
    whole = depth
    for role, size in reversed(factors):
        if whole == w.shape[-1] or role != SHARD:
            break
        whole *= size
    if whole != w.shape[-1] or any(role == DEPTH for role, _ in factors):
        raise ValueError(
            f"tensors[{name!r}] must be packed along its last axis, as GGUF's (out, in) matrices "
            f"are, got the shape {(*stack_of(w), *w.shape)} with the factors {arrangement_of(w)}. "
            "Transpose or reshape the floats to (out, in) before you quantize them, and let fn "
            "compute x @ w.T."
        )
    return *factors, (DEPTH, depth)


def _in_smallest_type(codes: np.ndarray, parameters: Parameters) -> tuple[str, np.ndarray] | None:
    """Tries the types of 32 linear codes for weights with any scales and integer zero points."""
    scale, zero_point = parameters.scale, parameters.zero_point
    blocks = codes.reshape(len(scale), BLOCK_MULTIPLE, -1).astype(np.int16)
    blocks -= 0 if zero_point is None else zero_point[:, None]
    least, most = blocks.min(1), blocks.max(1)
    for kind in "Q4_0", "Q4_1", "Q5_0", "Q8_0":
        qtype, coding, _ = BLOCK_TYPES[kind].format
        shift = least if coding.has_offsets else np.zeros_like(least)
        fits = (least - shift).min() >= qtype.qmin and (most - shift).max() <= qtype.qmax
        if fits and _is_float16(scale) and _is_float16(offset := shift * np.float64(scale)):
            own = Parameters(scale, None, offset if coding.has_offsets else None)
            return kind, BLOCK_TYPES[kind].write(
                (blocks - shift[:, None]).reshape(codes.shape), own
            )
    return None


def _is_float16(x: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(x.astype(np.float16), x)
