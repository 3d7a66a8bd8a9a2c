"""`quantize_weights`, which packs a function's matrices along the axes that it contracts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._recipe.overrides import by_name, covered
from jaxquant._recipe.recipe import Recipe
from jaxquant._tracing.functions import check_function, path_name
from jaxquant._types.arguments import is_concrete, namespace_of, require_instance
from jaxquant._types.qtype import QASYMM8_SIGNED
from jaxquant._types.stored import is_stored
from jaxquant._weights.dynamic import interpret, is_traced
from jaxquant._weights.quantizers.by_recipe import quantize_matrix, types_of
from jaxquant._weights.selection import must_stay_exact, thin_matrices
from jaxquant._weights.survey import Uses
from jaxquant.ops._products.float_rows import ROW_TYPE
from jaxquant.ops._products.layer import check_depth
from jaxquant.ops.formats.block_panels import BLOCK_PANELS, block_leaves, order_of
from jaxquant.ops.formats.packed import STACK, Arrangement, PackedWeights, sizes_of


def quantize_weights(
    fn: Callable[..., Any], weights: Any, *args: Any, recipe: Recipe | None = None
) -> Any:
    """Returns `weights` with PackedWeights in place of its matrices and tables, for `dynamic(fn)`.

    Args:
        fn: A function of `(weights, *args)`. It is only traced.
        weights: Any pytree. Leaves that `fn` uses in no product or look-up stay as they are. So do
            thin matrices and tables of masks or cosines, unless an override names them.
        *args: Examples of the other arguments. Only the shapes and dtypes of arrays matter.
        recipe: Its `weights`, `block_size`, `per_channel`, `weight_method` and `percentile` apply.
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
    recipes, in_float = by_name(recipe, names, "weight", with_children=True)
    for own in {recipe, *recipes.values()}:
        _check_recipe(own)
    results, packed = leaves.copy(), dict[Any, PackedWeights]()
    surveyed = _survey(fn, weights, args)
    arrangements = {i: found for i, uses in surveyed.items() if (found := uses.arrangement())}
    thin = thin_matrices({i: found for i, found in arrangements.items() if surveyed[i].products})
    named = {name for pattern in recipe.overrides for name in covered(pattern, names, True)}
    for index, arrangement in arrangements.items():
        name, leaf, uses = names[index], leaves[index], surveyed[index]
        if name in in_float:
            continue
        if name not in named and (index in thin or (not uses.products and must_stay_exact(leaf))):
            continue
        # An array that is in the tree twice is stored once.
        if (key := (id(leaf), arrangement, recipes[name])) not in packed:
            packed[key] = _pack(name, leaf, arrangement, recipes[name], uses.dtype.name)
        results[index] = packed[key]
    return jax.tree.unflatten(structure, results)


def _check_recipe(recipe: Recipe) -> None:
    """Refuses the fields that only `calibrate` takes. Rows have 8 bits, which may be stated."""
    default = Recipe(activations=8 if recipe.activations == QASYMM8_SIGNED else None)
    for field in "activations", "method", "smoothing", "outputs", "min_snr":
        if (value := getattr(recipe, field)) != getattr(default, field):
            raise ValueError(
                f"for quantize_weights, the recipe must leave {field} at its default, got "
                f"{value!r}; only calibrate takes that field"
            )


def _survey(fn: Callable[..., Any], weights: Any, args: tuple[Any, ...]) -> dict[int, Uses]:
    """Traces `fn` and returns the uses of each float weight, by its index among the leaves."""
    leaves, structure = jax.tree.flatten((weights, *args), is_leaf=is_stored)
    count = len(jax.tree.leaves(weights, is_leaf=is_stored))
    placeholders, uses = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}, {}

    def call(flat: list[Any]) -> Any:
        return fn(*jax.tree.unflatten(structure, flat))

    def survey(*arrays: jax.Array) -> None:
        arguments = dict[int, Any](zip(placeholders, arrays, strict=True))
        for index, array in arguments.items():
            if index < count and jnp.issubdtype(array.dtype, jnp.floating) and array.size > 0:
                uses[index] = Uses(array.shape, array.dtype)
                arguments[index] = uses[index].view()
        interpret(call, leaves, placeholders, [*arguments.values()])

    jax.eval_shape(survey, *placeholders.values())
    return uses


def _pack(name: str, w: Any, arrangement: Arrangement, recipe: Recipe, dtype: str) -> PackedWeights:
    """Quantizes each matrix that `arrangement` finds in `w`, and packs them in block panels."""
    if isinstance(w, jax.ShapeDtypeStruct):
        raise TypeError(f"weights must hold numbers, got a ShapeDtypeStruct at {name!r}")
    _, depth, columns = sizes_of(arrangement)
    block_size = recipe.block_size if recipe.block_size and recipe.block_size < depth else None
    qtype, _ = types_of(recipe)
    try:
        check_depth(block_size or depth, ROW_TYPE, qtype)
    except ValueError as error:
        raise ValueError(f"for the weight {name!r}, {error}, or a block_size") from None

    order = order_of(arrangement)
    factors = (np.asarray(w) if is_concrete(w) else w).reshape([size for _, size in arrangement])
    stacked, parts = factors.transpose(order), []
    for index in np.ndindex(*(size for role, size in arrangement if role == STACK)):
        leaves, is_finite = _pack_matrix(stacked[index].reshape(depth, columns), recipe, block_size)
        if is_concrete(is_finite) and not is_finite:
            raise ValueError(f"weights must be finite in float32, got NaN or infinity at {name!r}")
        parts.append(leaves)

    # Leading stack axes stay the leading axes of the leaves, so `scan` and `vmap` can slice them.
    stack = 0
    while stack < w.ndim - 2 and (w.shape[stack] == 1 or arrangement[0] == (STACK, w.shape[stack])):
        arrangement, stack = (arrangement if w.shape[stack] == 1 else arrangement[1:]), stack + 1
    lead = *w.shape[:stack], len(parts) // math.prod(w.shape[:stack])
    leaves = jax.tree.map(lambda *arrays: _stacked(arrays, lead), *parts)
    static = {"groups": lead[-1], "block_size": block_size, "float_dtype": dtype}
    return PackedWeights._of(
        BLOCK_PANELS, leaves, qtype, w.shape[stack:], arrangement=arrangement, **static
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack_matrix(w: jax.Array, recipe: Recipe, block_size: int | None) -> tuple[Any, jax.Array]:
    """Returns the leaves of a matrix in block panels, and whether all of `w` is finite."""
    codes = quantize_matrix(w := w.astype(np.float32), recipe, block_size)
    return block_leaves(codes, types_of(recipe)[1]), jnp.isfinite(w).all()


def _stacked(parts: Any, lead: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(namespace_of(parts).stack(parts).reshape(*lead, *parts[0].shape))
