"""Chooses the types and the quantizer that a recipe asks for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._calibration.choose import choose_params
from jaxquant._primitives.quantize import quantize
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QType
from jaxquant._weights.quantizers.scale_search import quantize_blocks
from jaxquant.ops.formats.block_panels import (
    BFLOAT16_SCALES,
    FLOAT32_SCALES,
    JOINT_SCALES,
    ScaleType,
    has_zero_points,
    stored_depth,
)


def types_of(recipe: Recipe) -> tuple[QType, ScaleType]:
    """Returns the type of the codes and the type of the scales.

    Blocks also use the lowest code, which at 4 bits is one code in sixteen. At that width a small
    zero point fits in a scale's 16 bits too, and takes a sixth off a model's loss.
    """
    if recipe.block_size is None:
        return recipe.weights, FLOAT32_SCALES
    if recipe.weights.bits <= 4 and not has_zero_points(recipe.weights):
        return QType(recipe.weights.bits), JOINT_SCALES
    return dataclasses.replace(recipe.weights, narrow=False), BFLOAT16_SCALES


def quantize_matrix(w: jax.Array, recipe: Recipe, block_size: int | None) -> QArray:
    """Quantizes a float32 matrix. With blocks, its depth is padded with zeros to whole blocks."""
    options: dict[str, Any] = {"method": recipe.weight_method, "percentile": recipe.percentile}
    qtype, scale_type = types_of(recipe)
    if recipe.block_size is None:
        axis = 1 if recipe.per_channel else None
        return quantize(w, choose_params(w, qtype, axis=axis, **options))
    padded = jnp.pad(w, [(0, stored_depth(len(w), block_size) - len(w)), (0, 0)])
    start = choose_params(padded, qtype, axis=0, block_size=block_size or len(padded), **options)
    return quantize_blocks(padded, start, scale_type)
