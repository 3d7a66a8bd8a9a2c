"""Quantizes the matrices of a weight, and packs them in block panels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._recipe.recipe import Recipe
from jaxquant._runtime.sharding import on_automatic_mesh
from jaxquant._weights.choices import Choice
from jaxquant._weights.layout import Layout
from jaxquant._weights.quantizers.by_recipe import Codes, block_size_of, quantize_matrix, types_of
from jaxquant._weights.quantizers.grids import GridCodes
from jaxquant.ops.formats.block_panels import BLOCK_PANELS, block_leaves, stored_depth
from jaxquant.ops.formats.coded_panels import CODED_PANELS, GRIDS, CodedWeights, coded_leaves
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import COLUMN, DEPTH, ROLES, STACK, PackedWeights, sizes_of
from jaxquant.ops.formats.parameter_lines import Parameters

# The values, scales and zero points of some matrices. Each array's first axis counts the matrices.
Leaves = tuple[Any, ...]


def pack_by_rounding(choice: Choice) -> Any:
    """Packs a weight whose numbers each get their nearest code."""

    def leaves_of(layers: Sequence[int], recipe: Recipe) -> Leaves:
        layout = choice.layout.with_layers(len(layers))
        return on_automatic_mesh(
            lambda w: _rounded(w, layout, recipe), PartitionSpec(), choice.floats(layers)
        )

    return assemble(choice, leaves_of)


def assemble(choice: Choice, leaves_of: Callable[[Sequence[int], Recipe], Leaves]) -> Any:
    """Returns PackedWeights or a MixedStack, from the leaves of the layers that share a recipe."""
    distinct, parts = list(dict.fromkeys(choice.recipes)), []
    for recipe in distinct:
        layers = [layer for layer, own in enumerate(choice.recipes) if own == recipe]
        if recipe is None:
            parts.append(_placed(jnp.asarray(choice.floats(layers)), choice, choice.spec))
            continue
        packed = _as_packed(
            leaves_of(layers, recipe), choice.layout.with_layers(len(layers)), recipe
        )
        spec = PartitionSpec(choice.mesh_axes) if choice.mesh_axes else PartitionSpec()
        parts.append(jax.tree.map(lambda leaf, spec=spec: _placed(leaf, choice, spec), packed))
    if len(parts) == 1:
        return parts[0]
    places = tuple(map(distinct.index, choice.recipes))
    return MixedStack._unchecked(parts=tuple(parts), places=places)


def _placed(leaf: jax.Array, choice: Choice, spec: PartitionSpec) -> jax.Array:
    """Puts an array on the mesh of the float weight, if that has one."""
    is_traced = isinstance(leaf, jax.core.Tracer)
    if choice.uses.sharding is None or (is_traced and not choice.mesh_axes):
        return leaf
    sharding = NamedSharding(choice.uses.sharding.mesh, spec)
    return jax.reshard(leaf, sharding) if is_traced else jax.device_put(leaf, sharding)


def _as_packed(leaves: Leaves, layout: Layout, recipe: Recipe) -> PackedWeights:
    """Returns the PackedWeights that hold these leaves, in the format that the recipe names."""
    # Leading stack axes stay the leading axes of the leaves, so `scan` and `vmap` can slice them.
    # Shards must lead instead, if there are any.
    shape, arrangement, stack = layout.shape, layout.arrangement, 0
    while not layout.shards and stack < len(shape) - 2:
        if shape[stack] > 1 and arrangement[0] != (STACK, shape[stack]):
            break
        arrangement, stack = (arrangement if shape[stack] == 1 else arrangement[1:]), stack + 1
    lead = *shape[:stack], sizes_of(arrangement)[0]
    leaves = jax.tree.map(lambda leaf: leaf.reshape(*lead, *leaf.shape[1:]), leaves)
    make: Any = functools.partial(PackedWeights._of, BLOCK_PANELS, leaves)
    if grid := GRIDS.get(recipe.weights):
        make = functools.partial(
            CodedWeights._of, CODED_PANELS, (*leaves, None), coding=grid.coding
        )
    return make(
        types_of(recipe)[0],
        shape[stack:],
        arrangement=arrangement,
        groups=lead[-1],
        block_size=block_size_of(recipe, layout.sizes[1]),
        float_dtype=layout.dtype,
    )


@functools.partial(jax.jit, static_argnames="recipe")
def leaves_of_codes(codes: Codes, recipe: Recipe) -> Leaves:
    """Packs the codes that a quantizer chose for one matrix."""
    if not isinstance(codes, GridCodes):
        return block_leaves(codes, types_of(recipe)[1])
    coding = GRIDS[recipe.weights].coding
    offset = codes.offset.astype(np.float16) if coding.has_offsets else None
    return coded_leaves(
        codes.values, Parameters(codes.scale.astype(np.float16), None, offset), coding
    )


@functools.cache
def packed_bytes(layout: Layout, recipe: Recipe) -> int:
    """Returns how many bytes a weight of this layout takes when it is packed by the recipe."""
    like = jax.ShapeDtypeStruct(layout.shape, layout.dtype)
    leaves = jax.tree.leaves(_rounded.eval_shape(like, layout, recipe))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _rounded(w: jax.Array, layout: Layout, recipe: Recipe) -> Leaves:
    """Quantizes whole matrices and then cuts them into shards, so sharding changes no code."""
    roles = [role for role, _ in layout.factors]
    order = sorted(range(len(roles)), key=lambda i: (ROLES.index(roles[i]), i not in layout.shards))
    outer = [i for i in order if roles[i] == STACK or i in layout.shards]
    depth_shards, column_shards = (
        math.prod(layout.factors[i][1] for i in layout.shards if roles[i] == role)
        for role in (DEPTH, COLUMN)
    )
    _, depth, columns = layout.sizes
    factors = w.reshape([size for _, size in layout.factors]).transpose(order)
    wholes = factors.reshape(-1, depth_shards, depth, column_shards * columns)
    leaves = jax.lax.map(functools.partial(_sharded_leaves, recipe, column_shards), wholes)
    stored = sorted(outer, key=lambda i: (i not in layout.shards, i))

    def in_stored_order(leaf: jax.Array) -> jax.Array:
        split = leaf.reshape(*(layout.factors[i][1] for i in outer), *leaf.shape[-3:])
        ordered = jnp.moveaxis(split, list(map(outer.index, stored)), range(len(outer)))
        return ordered.reshape(-1, *leaf.shape[-3:])

    return jax.tree.map(in_stored_order, leaves)


@functools.partial(jax.jit, static_argnums=1)
def matrix_leaves(w: jax.Array, recipe: Recipe) -> Leaves:
    """Returns the leaves of one matrix, whose numbers each get their nearest code."""
    return jax.tree.map(lambda leaf: leaf[0, 0], _sharded_leaves(recipe, 1, w[None]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded_leaves(recipe: Recipe, column_shards: int, w: jax.Array) -> Leaves:
    """Packs a matrix, (depth shards, depth of each, columns), and cuts its columns into shards."""
    depth_shards, depth, columns = w.shape
    block_size = block_size_of(recipe, depth)
    padded = depth if recipe.block_size is None else stored_depth(depth, block_size)
    whole = jnp.pad(w.astype(np.float32), [(0, 0), (0, padded - depth), (0, 0)])
    codes = quantize_matrix(whole.reshape(-1, columns), recipe, block_size or padded)

    def in_shards(array: jax.Array) -> jax.Array:
        spread = jnp.broadcast_to(array, (max(len(array), depth_shards), columns))
        split = spread.reshape(depth_shards, -1, column_shards, columns // column_shards)
        return split.swapaxes(1, 2)

    pack = functools.partial(leaves_of_codes, recipe=recipe)
    values, scale, zero_point = jax.vmap(jax.vmap(pack))(jax.tree.map(in_shards, codes))
    # Under `jit` no error can be raised. All bits set are NaN in every type of scale.
    nan = jax.lax.bitcast_convert_type(jnp.array(-1, f"int{8 * scale.itemsize}"), scale.dtype)
    return values, jnp.where(jnp.isfinite(whole).all(), scale, nan), zero_point
