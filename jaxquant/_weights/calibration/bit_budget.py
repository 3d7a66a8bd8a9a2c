"""Spends the bits that `max_bits` leaves on the matrices whose rounding harms the result most."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.sharding import left_to_xla
from jaxquant._weights.call import FlatCall
from jaxquant._weights.choices import Choice
from jaxquant._weights.packing import pack_by_rounding, packed_bytes
from jaxquant._weights.quantizers.by_recipe import in_8_bits
from jaxquant._weights.views.of_weights import decode
from jaxquant.ops.formats.packed import sizes_of

_PROBES = 8  # At most this many batches get a backward pass.
_UNNOTICED_EXCESS = 0.01  # Biases and gains in float add about this share to a large model.


class _Upgrade(NamedTuple):
    """A candidate change that gives 8 bits to some layers of a weight, with its gain and cost."""

    choice: Choice
    layers: Sequence[int]
    gain: float
    nbytes: int


def spend_bits(
    calls: list[FlatCall], choices: Mapping[int, Choice], max_bits: float
) -> dict[int, Choice]:
    """Returns the choices with 8 bits wherever those gain most for their size."""
    spare = _spare_bytes(calls[0], choices, max_bits)
    losses = _losses(calls, choices) if spare > 0 and choices else {}
    copies = list(choices.values())
    upgrades = [
        x for choice, own in losses.items() for x in _upgrades(choice, own, copies.count(choice))
    ]
    recipes = {choice: list(choice.recipes) for choice in copies}
    for choice, layers, _, nbytes in sorted(upgrades, key=lambda x: -x.gain / x.nbytes):
        if nbytes <= spare:
            spare -= nbytes
            for layer in layers:
                recipes[choice][layer] = _widened(choice, layer)
    changed = {x: dataclasses.replace(x, recipes=tuple(own)) for x, own in recipes.items()}
    return {index: changed[choice] for index, choice in choices.items()}


def _widened(choice: Choice, layer: int) -> Any:
    """Returns a layer's recipe with 8 bits, or None if the layer stays in float."""
    recipe = choice.recipes[layer]
    return recipe and in_8_bits(recipe, has_blocks=choice.is_vocabulary)


def _layer_bytes(choice: Choice, recipe: Any) -> int:
    layout = choice.layout.with_layers(1)
    if recipe is None:
        return math.prod(layout.shape) * np.dtype(choice.uses.dtype).itemsize
    return packed_bytes(layout, recipe)


def _spare_bytes(call: FlatCall, choices: Mapping[int, Choice], max_bits: float) -> float:
    """Returns how many more bytes `max_bits` allows. Weights that stay in float count too."""
    size = sum(math.prod(choice.layout.shape) for choice in choices.values())
    nbytes = sum(_layer_bytes(x, recipe) for x in choices.values() for recipe in x.recipes)
    if 8 * nbytes > max_bits * size:
        raise ValueError(
            f"max_bits must be at least {math.ceil(8000 * nbytes / size) / 1000}, which the "
            f"recipe's own types take with their padding, got {max_bits}"
        )
    others = [x for i, x in call.traced.items() if i < len(call.names) and i not in choices]
    size, nbytes = size + sum(x.size for x in others), nbytes + sum(x.nbytes for x in others)
    if 8 * nbytes > (1 + _UNNOTICED_EXCESS) * max_bits * size:
        warnings.warn(
            f"the result takes {8 * nbytes / size:.2f} bits a weight, over max_bits={max_bits}, "
            "because of the weights that stay in float",
            stacklevel=4,
        )
    return max_bits * size / 8 - nbytes


def _upgrades(choice: Choice, losses: np.ndarray, copies: int) -> list[_Upgrade]:
    """Returns an upgrade for each layer, or one for all if a product takes several matrices."""
    layers = [
        i for i, is_named in enumerate(choice.are_named) if choice.recipes[i] and not is_named
    ]
    has_one_each = sizes_of(choice.layout.factors)[0] == choice.layout.layers
    is_by_layer = has_one_each and all(use.has_one_matrix for use in choice.uses.products)
    found = []
    for own in [[layer] for layer in layers] if is_by_layer else [layers]:
        nbytes = sum(
            _layer_bytes(choice, _widened(choice, i)) - _layer_bytes(choice, choice.recipes[i])
            for i in own
        )
        if nbytes > 0:
            found.append(_Upgrade(choice, own, losses[own].sum(), copies * nbytes))
    return found


def _losses(calls: list[FlatCall], choices: Mapping[int, Choice]) -> dict[Choice, np.ndarray]:
    """Estimates how much the rounding of each layer changes the function's results.

    That is the squared error of each number, times its squared gradient under a random cotangent.
    A function without gradients gets the relative errors of the layers themselves.
    """
    errors = {x: jnp.asarray(x.w) - decode(pack_by_rounding(x)) for x in set(choices.values())}
    widths = {sizes_of(x.layout.factors)[2] for x in errors if x.is_vocabulary and x.uses.products}
    losses = {choice: np.zeros(choice.layout.layers) for choice in dict.fromkeys(choices.values())}
    given = {index: errors[choice] for index, choice in choices.items()}
    layers = {index: choice.layout.layers for index, choice in choices.items()}
    probes: dict[Any, Any] = {}
    for seed, call in enumerate(calls[:: -(-len(calls) // _PROBES)]):

        def probe(arrays: Any, errors: Any, key: jax.Array, call: FlatCall = call) -> Any:
            gradients = _random_gradients(call.with_leaves(arrays), list(errors), widths, key)
            return {i: _by_layer(g * errors[i], layers[i]) for i, g in gradients.items()}

        compiled = probes.setdefault(call.signature, jax.jit(probe))
        for index, own in compiled(call.traced, given, jax.random.key(seed)).items():
            losses[choices[index]] += np.asarray(own)
    if 0 < sum(own.sum() for own in losses.values()) < np.inf:
        return losses
    return {
        x: np.asarray(_by_layer(errors[x], len(own)) / (_by_layer(x.w, len(own)) + 1e-30))
        for x, own in losses.items()
    }


def _by_layer(array: jax.Array, layers: int) -> jax.Array:
    """Returns the sum of squares of each layer."""
    return left_to_xla(lambda x: jnp.square(x.astype(np.float32)).reshape(layers, -1).sum(1), array)


def _random_gradients(
    call: FlatCall, indices: Sequence[int], widths: set[int], key: jax.Array
) -> dict[int, jax.Array]:
    """Returns gradients whose squares estimate the diagonal of the Gauss-Newton matrix.

    If some results are logits over a vocabulary, the loss is their divergence. Otherwise it is the
    relative squared error of each result.
    """

    def floats_of(weights: dict[int, jax.Array]) -> list[jax.Array]:
        results = jax.tree.leaves(call.with_leaves(weights).in_float())
        arrays = (x for x in results if isinstance(x, jax.Array) and x.size > 0)
        floats = [x.astype(np.float32) for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
        return [x for x in floats if x.ndim and x.shape[-1] in widths] or floats

    def cotangent(result: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.rademacher(key, result.shape, np.float32)
        if not (result.ndim and result.shape[-1] in widths):
            return noise / (jnp.sqrt(jnp.square(result).sum()) + 1e-30)
        probabilities = jax.nn.softmax(result)
        noise *= jnp.sqrt(probabilities)
        return noise - probabilities * noise.sum(-1, keepdims=True)

    try:
        results, pull_back = jax.vjp(floats_of, {index: call.leaves[index] for index in indices})
        return pull_back(list(map(cotangent, results, jax.random.split(key, len(results)))))[0]
    except (ValueError, NotImplementedError):  # A `while_loop`, for one, has no gradient.
        return {}
