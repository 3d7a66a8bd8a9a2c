"""Chooses the types and the quantizer that a recipe asks for."""

import dataclasses
from typing import Any

import jax

from jaxquant._calibration.choose import choose_params
from jaxquant._primitives.quantize import quantize
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QType
from jaxquant._weights.quantizers.grids import GridCodes, quantize_to_grid
from jaxquant._weights.quantizers.scale_search import quantize_blocks
from jaxquant.ops.formats.block_panels import has_zero_points
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE
from jaxquant.ops.formats.coded_panels import GRIDS
from jaxquant.ops.formats.parameter_lines import (
    BFLOAT16_SCALES,
    FLOAT16_SCALES,
    FLOAT32_SCALES,
    JOINT_SCALES,
    ScaleType,
)

Codes = QArray | GridCodes


def types_of(recipe: Recipe) -> tuple[QType, ScaleType]:
    """Returns the type of the codes and the type of the scales.

    Blocks also use the lowest code, which at 4 bits is one code in sixteen. At that width a small
    zero point fits in a scale's 16 bits too, and takes a sixth off a model's loss.
    """
    if recipe.weights in GRIDS:
        return GRIDS[recipe.weights].qtype, FLOAT16_SCALES
    if recipe.block_size is None:
        return recipe.weights, FLOAT32_SCALES
    if recipe.weights.bits <= 4 and not has_zero_points(recipe.weights):
        return QType(recipe.weights.bits), JOINT_SCALES
    return dataclasses.replace(recipe.weights, narrow=False), BFLOAT16_SCALES


def in_8_bits(recipe: Recipe, has_blocks: bool) -> Recipe:
    """Returns the recipe with 8 bits. With `has_blocks`, it gets blocks if it has none."""
    if recipe.weights in GRIDS:
        return dataclasses.replace(recipe, weights="Q8_0")
    weights = recipe.weights if recipe.weights.bits == 8 else 8
    if has_blocks and recipe.block_size is None:
        return dataclasses.replace(
            recipe, weights=weights, per_channel=True, block_size=BLOCK_MULTIPLE
        )
    return dataclasses.replace(recipe, weights=weights)


def block_size_of(recipe: Recipe, depth: int) -> int | None:
    """Returns the size of a matrix's blocks, or None if its whole depth is one."""
    return recipe.block_size if recipe.block_size and recipe.block_size < depth else None


def quantize_matrix(
    w: jax.Array, recipe: Recipe, block_size: int, importance: jax.Array | None = None
) -> Codes:
    """Quantizes a float32 matrix. If the recipe has blocks, the matrix consists of whole ones.

    `importance` says what an error costs at each depth. Without it, the weights' sizes say so.
    """
    options: dict[str, Any] = {"method": recipe.weight_method, "percentile": recipe.percentile}
    qtype, scale_type = types_of(recipe)
    if recipe.weights in GRIDS:
        ends = _block_ranges(w, qtype, block_size, options)
        return quantize_to_grid(w, ends, GRIDS[recipe.weights], importance)
    if recipe.block_size is None:
        axis = 1 if recipe.per_channel else None
        return quantize(w, choose_params(w, qtype, axis=axis, **options))
    start = choose_params(w, qtype, axis=0, block_size=block_size, **options)
    return quantize_blocks(w, start, scale_type, importance)


def _block_ranges(
    w: jax.Array, qtype: QType, block_size: int, options: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    """Returns each block's minimum and maximum, clipped to the range that the method chooses."""
    blocks = w.reshape(-1, block_size, w.shape[1])
    low, high = blocks.min(1), blocks.max(1)
    if options["method"] == "minmax":
        return low, high
    kept = choose_params(w, qtype, axis=0, block_size=block_size, **options)
    bounds = [(code - kept.zero_point) * kept.scale for code in (qtype.qmin, qtype.qmax)]
    return low.clip(*bounds), high.clip(*bounds)
