"""`quantize_weights`: packs the matrices of a function, along the axes that it contracts."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.recipe import Recipe, by_path
from jaxquant._dynamic.dynamic import interpret, is_traced
from jaxquant._dynamic.matrix import code_type, pack_matrix
from jaxquant._dynamic.survey import Uses
from jaxquant._tracing.functions import check_function, path_name
from jaxquant._types.arguments import is_concrete, namespace_of, require_instance
from jaxquant._types.stored import is_stored
from jaxquant.ops import _block_panels as block_panels
from jaxquant.ops._block_panels import STACK, Arrangement
from jaxquant.ops._block_product import ROW_TYPE
from jaxquant.ops._layer import check_depth
from jaxquant.ops._packing import PackedWeights, in_block_panels


def quantize_weights(
    fn: Callable[..., Any], weights: Any, *args: Any, recipe: Recipe | None = None
) -> Any:
    """Gives `weights` with PackedWeights in place of its matrices and tables, for `dynamic(fn)`.

    Args:
        fn: A function of `(weights, *args)`. It is only traced.
        weights: Any pytree. What `fn` neither multiplies by nor looks rows up in stays as it is.
        *args: Examples of the other arguments. Only the shapes and dtypes of arrays count.
        recipe: Its `weights`, `block_size`, `per_channel`, `weight_method` and `percentile` count.
            The default is 8 bits per channel. Its overrides name paths, such as "layers/0/up".

    Example:
        >>> weights, recipe = {"w": jnp.ones((64, 16))}, Recipe(weights=4, block_size=32)
        >>> small = quantize_weights(lambda w, x: x @ w["w"], weights, jnp.ones(64), recipe=recipe)
        >>> sum(8 * leaf.nbytes for leaf in jax.tree.leaves(small)) / weights["w"].size
        4.5
    """
    check_function(fn)
    recipe = Recipe() if recipe is None else recipe
    require_instance("recipe", recipe, Recipe)
    paths, structure = jax.tree.flatten_with_path(weights, is_leaf=is_stored)
    names, leaves = [path_name(path) for path, _ in paths], [leaf for _, leaf in paths]
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, PackedWeights):
            raise TypeError(f"weights must not be packed yet, got {leaf} at {name!r}")
    recipes, packed = by_path(recipe, names), dict[Any, PackedWeights]()
    results = leaves.copy()
    for index, uses in _survey(fn, weights, args).items():
        name, leaf = names[index], leaves[index]
        if name in recipes and (arrangement := uses.arrangement()):
            # An array that is in the tree twice is stored once.
            if (key := (id(leaf), arrangement, recipes[name])) not in packed:
                packed[key] = _pack(name, leaf, arrangement, recipes[name], uses.dtype.name)
            results[index] = packed[key]
    return jax.tree.unflatten(structure, results)


def _survey(fn: Callable[..., Any], weights: Any, args: tuple[Any, ...]) -> dict[int, Uses]:
    """The uses of each array of floats, by its index among the leaves."""
    leaves, structure = jax.tree.flatten((weights, *args), is_leaf=is_stored)
    count = len(jax.tree.leaves(weights, is_leaf=is_stored))
    described, uses = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}, {}

    def survey(*arrays: jax.Array) -> None:
        given = dict[int, Any](zip(described, arrays, strict=True))
        for index, array in given.items():
            if index < count and jnp.issubdtype(array.dtype, jnp.floating) and array.size > 0:
                uses[index] = Uses(array.shape, array.dtype)
                given[index] = uses[index].view()
        interpret(
            lambda own: fn(*jax.tree.unflatten(structure, own)),
            leaves,
            described,
            [*given.values()],
        )

    jax.eval_shape(survey, *described.values())
    return uses


def _pack(name: str, w: Any, arrangement: Arrangement, recipe: Recipe, dtype: str) -> PackedWeights:
    if isinstance(w, jax.ShapeDtypeStruct):
        raise TypeError(f"weights must hold numbers, got a ShapeDtypeStruct at {name!r}")
    _, depth, columns = block_panels.sizes_of(arrangement)
    block_size = recipe.block_size if recipe.block_size and recipe.block_size < depth else None
    try:
        check_depth(block_size or depth, ROW_TYPE, code_type(recipe))
    except ValueError as error:
        raise ValueError(f"for the weight {name!r}, {error}, or a block_size") from None

    order = block_panels.order_of(arrangement)
    factors = (np.asarray(w) if is_concrete(w) else w).reshape([size for _, size in arrangement])
    stacked, parts = factors.transpose(order), []
    for index in np.ndindex(*(size for role, size in arrangement if role == STACK)):
        leaves, is_finite = pack_matrix(stacked[index].reshape(depth, columns), recipe, block_size)
        if is_concrete(is_finite) and not is_finite:
            raise ValueError(f"weights must be finite in float32, got NaN or infinity at {name!r}")
        parts.append(leaves)

    # Leading axes of whole matrices also lead the leaves, so that `scan` and `vmap` can take them.
    stack = 0
    while stack < w.ndim - 2 and (w.shape[stack] == 1 or arrangement[0] == (STACK, w.shape[stack])):
        arrangement, stack = arrangement[w.shape[stack] != 1 :], stack + 1
    lead = *w.shape[:stack], len(parts) // math.prod(w.shape[:stack])
    leaves = jax.tree.map(lambda *own: _stacked(own, lead), *parts)
    return in_block_panels(
        leaves, code_type(recipe), w.shape[stack:], arrangement, block_size, dtype
    )


def _stacked(parts: Any, lead: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(namespace_of(parts).stack(parts).reshape(*lead, *parts[0].shape))
