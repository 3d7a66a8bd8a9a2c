"""GPTQ, which rounds a matrix depth by depth, and lets the later depths make up for each error.

The method is that of Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative
Pre-trained Transformers" (2022). Here whole blocks are taken in the order of their inputs' power,
and so are the depths within each. So the codes need no permutation when they are stored.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._recipe.recipe import Recipe
from jaxquant._weights.quantizers.by_recipe import Codes, block_size_of, quantize_matrix, types_of
from jaxquant._weights.quantizers.grids import GridCodes
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE


@functools.partial(jax.jit, static_argnums=2)
@jax.default_matmul_precision("highest")
def quantize_with_compensation(w: jax.Array, hessian: jax.Array, recipe: Recipe) -> Codes:
    """Chooses codes with a low `trace(error.T @ hessian @ error)`, for a positive definite one."""
    (depth, columns), (qtype, _) = w.shape, types_of(recipe)
    block_size = block_size_of(recipe, depth)
    size = block_size or BLOCK_MULTIPLE  # So many depths are rounded between two matrix products.
    padding = -depth % size
    w, hessian = jnp.pad(w, [(0, padding), (0, 0)]), jnp.pad(hessian, (0, padding))
    power = jnp.diagonal(hessian)
    order = _order(power, size) if block_size else jnp.argsort(-power)
    hessian += jnp.diag(jnp.where(power > 0, 0, power.max()))  # The padding affects nothing else.
    shares, importance = _error_shares(hessian[order][:, order])
    whole = None if block_size else quantize_matrix(w, recipe, len(w), power)

    def round_block(errors: jax.Array, first: jax.Array) -> tuple[jax.Array, Codes]:
        own = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        block = w[own(order)]
        targets = block + own(shares) @ errors
        found = quantize_matrix(targets, recipe, size, own(importance)) if whole is None else whole
        codes, error = _round_in_turn(block, targets, own(own(shares), axis=1), found)
        errors = jax.lax.dynamic_update_slice_in_dim(errors, error, first, 0)
        return errors, found._replace(values=codes)

    _, blocks = jax.lax.scan(round_block, jnp.zeros_like(w), jnp.arange(0, len(w), size))
    values = blocks.values.reshape(-1, columns)[jnp.argsort(order)].astype(qtype.dtype)
    if whole is not None:
        return whole._replace(values=values[:depth])
    places = jnp.argsort(order[::size])
    return jax.tree.map(lambda parameter: parameter[places, 0], blocks)._replace(values=values)


def _order(power: jax.Array, size: int) -> jax.Array:
    """Returns the depths block by block, with the strongest blocks and depths first."""
    by_block = power.reshape(-1, size)
    blocks = jnp.argsort(-by_block.sum(1))
    return (blocks[:, None] * size + jnp.argsort(-by_block[blocks], 1)).ravel()


def _error_shares(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the share of each earlier error that a depth takes on, and its own error's cost.

    With `hessian = U @ diag(d) @ U.T` for a unit upper triangular `U`, those are `U.T - I` and `d`.
    """
    factor = jnp.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    diagonal = jnp.diagonal(factor)
    return jnp.tril((factor / diagonal[None]).T, -1), diagonal**2


def _round_in_turn(
    block: jax.Array, targets: jax.Array, shares: jax.Array, params: Codes
) -> tuple[jax.Array, jax.Array]:
    """Rounds a block one depth at a time. Returns its codes, and the weights less their values."""
    scale, zero_point = params.scale[0], jnp.zeros((), np.float32)
    if isinstance(params, GridCodes):
        block, targets = block - params.offset, targets - params.offset
    else:
        zero_point = params.zero_point[0].astype(np.float32)

    def round_depth(errors: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
        index, w, target, own_shares = given
        steps = jnp.round((target + own_shares @ errors) / scale)
        codes = jnp.clip(steps + zero_point, params.qtype.qmin, params.qtype.qmax)
        return errors.at[index].set(w - (codes - zero_point) * scale), codes

    given = jnp.arange(len(block)), block, targets, shares
    errors, codes = jax.lax.scan(round_depth, jnp.zeros_like(block), given)
    return codes, errors
