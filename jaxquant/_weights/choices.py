"""Chooses which weights are packed, and by which recipe."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant._recipe.overrides import covered
from jaxquant._recipe.recipe import Recipe
from jaxquant._runtime.sharding import left_to_xla
from jaxquant._types.arguments import is_concrete, require_instance
from jaxquant._types.qtype import QASYMM8_SIGNED
from jaxquant._weights.call import FlatCall
from jaxquant._weights.layout import Layout
from jaxquant._weights.quantizers.by_recipe import block_size_of, in_8_bits, types_of
from jaxquant._weights.selection import must_stay_exact, thin_matrices, vocabularies
from jaxquant._weights.survey import survey
from jaxquant._weights.unpacked import warn_of_floats
from jaxquant._weights.views.survey import Uses
from jaxquant.ops._products.float_rows import ROW_TYPE
from jaxquant.ops._products.layer import check_depth
from jaxquant.ops.formats.coded_panels import GRIDS


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """How one weight is to be packed."""

    name: str
    w: Any
    uses: Uses
    layout: Layout
    recipes: tuple[Recipe | None, ...]  # One for each layer of a stack. None leaves it in float.
    are_named: tuple[bool, ...]  # whether an override names each layer
    is_vocabulary: bool

    @property
    def mesh_axes(self) -> tuple[Any, ...]:
        """Returns the mesh axes that split the weight, from its outermost factor on."""
        return tuple(self.uses.shards.values())

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec() if self.uses.sharding is None else self.uses.sharding.spec

    @property
    def awaits_values(self) -> bool:
        """Returns whether it is a traced table, which may yet prove to hold masks or cosines."""
        return not (self.uses.products or is_concrete(self.w) or any(self.are_named))

    def floats(self, layers: Sequence[int] | None = None) -> Any:
        """Returns the weight, or some of its layers. A concrete one on a mesh is gathered."""
        is_on_mesh = is_concrete(self.w) and self.uses.sharding is not None
        w = np.asarray(self.w) if is_on_mesh else self.w
        if layers is None or len(layers) == self.layout.layers:
            return w
        return left_to_xla(lambda w: w[np.array(layers)], w)


def as_recipe(recipe: Recipe | None) -> Recipe:
    require_instance("recipe", recipe := Recipe() if recipe is None else recipe, Recipe)
    return recipe


def choose(call: FlatCall, recipe: Recipe) -> dict[int, Choice]:
    """Returns the choice for each weight that is to be packed, by its index among the leaves."""
    surveyed = survey(call)
    layouts = {i: found for i, uses in surveyed.items() if (found := uses.layout())}
    overrides = _Overrides(recipe, call.names, layouts)
    thin = thin_matrices({i: x.factors for i, x in layouts.items() if surveyed[i].products})
    of_vocabularies, choices = vocabularies(layouts, surveyed), dict[int, Choice]()
    for index, layout in layouts.items():
        name, w, uses = call.names[index], call.leaves[index], surveyed[index]
        recipes, are_named = overrides.of(name, layout.layers)
        is_exact = (
            not uses.products and is_concrete(w) and not any(are_named) and must_stay_exact(w)
        )
        if index in thin or is_exact:
            recipes = [x if named else None for x, named in zip(recipes, are_named, strict=True)]
        elif index in of_vocabularies and (
            recipe.max_bits is None or types_of(recipe)[0].bits == 8
        ):
            pairs = zip(recipes, are_named, strict=True)
            recipes = [own if named else in_8_bits(own, has_blocks=True) for own, named in pairs]
        if any(recipes):
            is_vocabulary = index in of_vocabularies
            choices[index] = Choice(name, w, uses, layout, tuple(recipes), are_named, is_vocabulary)
    unfit = {
        call.names[i]: uses
        for i, uses in surveyed.items()
        if i not in layouts and overrides.of(call.names[i], 1)[0] != [None]
    }
    warn_of_floats(unfit, total=sum(math.prod(uses.shape) for uses in surveyed.values()))
    for choice in choices.values():
        _check_weight(choice)
    return _with_ties(choices)


def _with_ties(choices: dict[int, Choice]) -> dict[int, Choice]:
    """Gives an array that is in the tree twice one choice, so that it is stored once."""
    first: dict[Any, Choice] = {}
    return {i: first.setdefault((id(x.w), x.layout, x.recipes), x) for i, x in choices.items()}


class _Overrides:
    """The recipes of weights and of their layers. A number in a pattern may name a layer."""

    def __init__(self, recipe: Recipe, names: Sequence[str], layouts: Mapping[int, Layout]) -> None:
        self._recipe = dataclasses.replace(recipe, overrides={}, max_bits=None)
        _check_recipe(self._recipe)
        stacks = {names[i]: layout.layers for i, layout in layouts.items() if layout.layers > 1}
        # Each entry has the names that an override covers, its layer or None, and its value.
        self._entries: list[tuple[set[str], int | None, Any]] = []
        for pattern, value in recipe.overrides.items():
            found, layer = covered(pattern, names), None
            if not found:
                found, layer = _layer_of_stacks(pattern, stacks)
            if not found:
                known = (f"{x} (layers 0 to {stacks[x] - 1})" if x in stacks else x for x in names)
                raise ValueError(
                    f"the override {pattern!r} matches no weight; the weights are "
                    + ", ".join(known)
                )
            if value != "float":
                _check_recipe(dataclasses.replace(self._recipe, **value))
            self._entries.append((set(found), layer, value))

    def of(self, name: str, layers: int) -> tuple[list[Any], tuple[bool, ...]]:
        """Returns the recipe of each layer or None for float, and whether an override names it."""
        recipes, are_float = [self._recipe] * layers, dict[int, bool]()
        for names, layer, value in self._entries:
            for i in (range(layers) if layer is None else [layer]) if name in names else ():
                are_float[i] = value == "float"
                recipes[i] = dataclasses.replace(recipes[i], **({} if are_float[i] else value))
        chosen = [None if are_float.get(i) else own for i, own in enumerate(recipes)]
        return chosen, tuple(i in are_float for i in range(layers))


def _layer_of_stacks(pattern: str, stacks: Mapping[str, int]) -> tuple[list[str], int | None]:
    """Reads "layers/3/up" or "layers/up/3" as layer 3 of the stacks that "layers/up" names."""
    parts = pattern.split("/")
    for place in (i for i, part in enumerate(parts) if part.isdecimal()):
        rest, layer = "/".join(parts[:place] + parts[place + 1 :]), int(parts[place])
        if found := [x for x in covered(rest or "*", stacks) if layer < stacks[x]]:
            return found, layer
    return [], None


def _check_recipe(recipe: Recipe) -> None:
    """Refuses the fields that only `calibrate` takes. Rows have 8 bits, which may be stated."""
    default = Recipe(activations=8 if recipe.activations == QASYMM8_SIGNED else None)
    for field in "activations", "method", "smoothing", "outputs", "min_snr", "state":
        if (value := getattr(recipe, field)) != getattr(default, field):
            raise ValueError(
                f"for quantize_weights, the recipe must leave {field} at its default, got "
                f"{value!r}; only calibrate takes that field"
            )


def _check_weight(choice: Choice) -> None:
    """Refuses a weight that is abstract, is not finite, or is too deep for sums in int32."""
    name, depth = choice.name, choice.layout.sizes[1]
    if isinstance(choice.w, jax.ShapeDtypeStruct):
        raise TypeError(f"weights must hold numbers, got a ShapeDtypeStruct at {name!r}")
    for recipe in filter(None, set(choice.recipes)):
        try:
            check_depth(block_size_of(recipe, depth) or depth, ROW_TYPE, types_of(recipe)[0])
        except ValueError as error:
            raise ValueError(f"for the weight {name!r}, {error}, or a block_size") from None
    # GGUF's types hold a block's range in float16.
    dtype = "float16" if any(x and x.weights in GRIDS for x in choice.recipes) else "float32"
    if is_concrete(is_finite := _is_finite(choice.w, dtype)) and not is_finite:
        raise ValueError(
            f"weights must be finite in {dtype}, got NaN or infinity in that type at {name!r}"
        )


@functools.partial(jax.jit, static_argnums=1)
def _is_finite(w: jax.Array, dtype: str) -> jax.Array:
    return (jnp.abs(w.astype(np.float32)) <= float(np.finfo(dtype).max)).all()
