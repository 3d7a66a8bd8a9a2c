"""`quantize_weights`, which packs a function's matrices along the axes that it contracts."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxquant._recipe.recipe import Recipe
from jaxquant._runtime.primitive import refusing_gradients
from jaxquant._tracing.functions import check_function
from jaxquant._types.arguments import as_flag, is_concrete
from jaxquant._weights.calibration.batches import as_calls
from jaxquant._weights.calibration.bit_budget import spend_bits
from jaxquant._weights.calibration.compensation import pack_with_compensation
from jaxquant._weights.call import FlatCall, is_traced
from jaxquant._weights.choices import Choice, as_recipe, choose
from jaxquant._weights.packing import pack_by_rounding
from jaxquant._weights.selection import must_stay_exact
from jaxquant._weights.views.of_weights import Packed


def quantize_weights(
    fn: Callable[..., Any],
    weights: Any,
    *args: Any,
    recipe: Recipe | None = None,
    batches: Iterable[Any] | None = None,
    progress: bool = True,
) -> Any:
    """Returns `weights` with PackedWeights in place of its matrices and tables, for `dynamic(fn)`.

    Args:
        fn: A function of `(weights, *args)`.
        weights: Any pytree. Leaves that `fn` uses in no product or look-up stay as they are. So do
            thin matrices and tables of masks or cosines, unless an override names them.
        *args: Examples of the other arguments. Only the shapes and dtypes of arrays matter.
        recipe: Its `weights`, `block_size`, `max_bits`, `per_channel`, `weight_method` and
            `percentile` apply. The default is 8 bits per channel. A vocabulary's table and head get
            8 bits in blocks, unless `max_bits` is to decide. Overrides name paths, such as
            "layers/0/up", or one layer of a stack.
        batches: Tuples like `args`, with real data. `fn` is run on them, and each matrix is rounded
            so that its products change least (GPTQ). Without them, `fn` is only traced.
        progress: Whether to show a progress bar on a terminal while it uses the batches.

    Warns:
        UserWarning: If a large matrix stays in float because no kernel fits its use.

    Example:
        >>> weights, recipe = {"w": jnp.ones((64, 16))}, Recipe(weights=4, block_size=32)
        >>> small = quantize_weights(lambda w, x: x @ w["w"], weights, jnp.ones(64), recipe=recipe)
        >>> sum(8 * leaf.nbytes for leaf in jax.tree.leaves(small)) / weights["w"].size
        4.5
    """
    check_function(fn)
    recipe, progress = as_recipe(recipe), as_flag("progress", progress)
    if recipe.max_bits is not None and batches is None:
        raise ValueError(
            f"Recipe(max_bits={recipe.max_bits}) needs batches, on which to measure where more "
            "bits help most"
        )
    call = FlatCall.of(fn, weights, *args)
    _check_weights(call, weights)
    calls = None if batches is None else as_calls(call, batches)
    choices = choose(call, recipe)
    if calls is None:
        packed = {x: pack_by_rounding(_guarded(x)) for x in dict.fromkeys(choices.values())}
    else:
        if recipe.max_bits is not None:
            choices = spend_bits(calls, choices, recipe.max_bits)
        packed = pack_with_compensation(calls, choices, progress)
    return call.with_leaves({i: packed[x] for i, x in choices.items()}).arguments()[0][0]


def _check_weights(call: FlatCall, weights: Any) -> None:
    leaves = call.weights
    for name, leaf in zip(call.names, leaves, strict=True):
        if isinstance(leaf, Packed):
            raise TypeError(
                f"weights must not be packed yet, got {leaf} at {name!r}; start from the floats"
            )
    if leaves and not any(map(is_traced, jax.tree.leaves(leaves))):
        raise TypeError(
            f"weights must be a pytree of arrays, got {type(weights).__name__} with none in it; "
            "for a Keras model, pass its variables, and let fn use its stateless_call"
        )


def _guarded(choice: Choice) -> Choice:
    """Adds the checks that a traced weight needs: for gradients, and for a table of masks."""
    if is_concrete(choice.w):
        return choice
    if choice.awaits_values:
        refuse = functools.partial(_refuse_exact_table, choice.name)
        jax.debug.callback(refuse, must_stay_exact(choice.w))
    return dataclasses.replace(choice, w=_refuse_gradients(choice.w))


def _refuse_exact_table(name: str, is_exact: Any) -> None:
    if is_exact:
        raise ValueError(
            f"the table {name!r} holds masks or cosines, which cannot be seen "
            "while tracing; override it with 'float', or call quantize_weights outside jit"
        )


_refuse_gradients = refusing_gradients(
    "jaxquant.quantize_weights gives integers, which have no gradient. To train through it, "
    "call jaxquant.dynamic(fn, recipe=recipe) on the float weights; to hold them constant, "
    "pass them through jax.lax.stop_gradient."
)
