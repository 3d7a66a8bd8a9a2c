"""`dynamic`, which runs an unchanged function on packed weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._recipe.recipe import Recipe
from jaxquant._rewriting.rewrite import may_change
from jaxquant._tracing.functions import check_function
from jaxquant._weights.call import FlatCall, is_traced
from jaxquant._weights.choices import Choice, as_recipe, choose
from jaxquant._weights.interpreter import run
from jaxquant._weights.packing import pack_by_rounding
from jaxquant._weights.selection import must_stay_exact
from jaxquant._weights.views.of_weights import Packed, decode, view_of
from jaxquant._weights.views.trained import with_floats
from jaxquant.ops.formats.quantized_cache import QuantizedCache


def dynamic(fn: Callable[..., Any], *, recipe: Recipe | None = None) -> Callable[..., Any]:
    """Returns a version of `fn` that accepts packed weights where `fn` expects arrays.

    A product with such a weight quantizes its activations and runs the kernel of `ops.matmul`. A
    look-up decodes only its rows, and any other use the whole weight. Attention runs on the kernel
    of `ops.attention`, and a cache is updated in place and may come from `quantize_cache`. The
    result is not jitted.

    Args:
        fn: Any function that JAX can trace. Its arguments that are not arrays stay as they are.
        recipe: For quantization-aware training. Each call then packs the float weights in `fn`'s
            first argument as `quantize_weights` would. Their gradients go straight through.

    Example:
        >>> def fn(weights, x):
        ...     return x @ weights["w"].T
        >>> x = jnp.array([127.0, 1.0])
        >>> small = quantize_weights(fn, {"w": 127 * jnp.eye(3, 2)}, x)
        >>> dynamic(fn)(small, x).tolist()
        [16129.0, 127.0, 0.0]
    """
    check_function(fn)
    if recipe is not None and as_recipe(recipe).max_bits is not None:
        raise ValueError(
            f"for dynamic, max_bits must be None, got {recipe.max_bits}: it needs batches. Name "
            "the weights that are to have 8 bits in overrides."
        )

    @functools.wraps(fn, updated=())
    def on_packed_weights(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall.of(fn, *args, **kwargs)
        if recipe is not None and not args:
            raise TypeError("with a recipe, the weights must be the first positional argument")
        choices = {} if recipe is None else choose(call, recipe)
        if recipe is not None:
            _check_training(call, choices)
        jaxpr, rebuild = call.trace()
        is_quantized = any(isinstance(leaf, Packed | QuantizedCache) for leaf in call.leaves)
        if not (choices or is_quantized or may_change(jaxpr)):
            return fn(*args, **kwargs)
        trained = {choice: _for_training(choice) for choice in dict.fromkeys(choices.values())}
        operands = call.operands({index: trained[choice] for index, choice in choices.items()})
        return rebuild(run(jaxpr, operands, rewrites=True))

    return on_packed_weights


def _check_training(call: FlatCall, choices: dict[int, Choice]) -> None:
    """Refuses two mistakes that would silently train without rounding, or train nothing."""
    if not any(
        isinstance(x, Packed) or (is_traced(x) and jnp.issubdtype(x.dtype, jnp.floating))
        for x in call.weights
    ):
        raise TypeError(
            "with a recipe, the weights must be the first positional argument, got one with "
            "no floats in it"
        )
    for choice in choices.values():
        for eqn in choice.uses.decoded_for:
            if (
                eqn.name in ("add", "sub")
                and eqn.output.shape == choice.w.shape
                and None in eqn.output.users
            ):
                raise ValueError(
                    f"with a recipe, fn must not return updated weights, got {choice.name!r} from "
                    f"{eqn.line}: each step would lose its float values. Pass only the loss to "
                    "dynamic, and update the weights outside it."
                )


def _for_training(choice: Choice) -> Any:
    """Returns what stands for a weight: the values of its codes, with the floats' derivative."""
    w = jnp.asarray(choice.w)
    packed = pack_by_rounding(dataclasses.replace(choice, w=jax.lax.stop_gradient(w)))
    if not choice.awaits_values:
        return with_floats(view_of(packed), w)
    # Only a table's numbers say whether it stays in float, and those are not known yet.
    return jnp.where(must_stay_exact(w), w, with_floats(decode(packed), w))
