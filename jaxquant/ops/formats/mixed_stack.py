"""MixedStack, which holds a stack whose layers are not all packed alike."""

from typing import Any

from jaxquant._types.pytree import Pytree
from jaxquant.ops.formats.no_array import NoArray


class MixedStack(Pytree, NoArray):
    """The pytree that `quantize_weights` returns for a stack with layers of several types.

    `parts` has a stack for each type, as PackedWeights or as floats. `places` gives each layer's
    part, in which the layers keep their order.
    """

    _leaves = ("parts",)
    _static = ("places",)

    parts: tuple[Any, ...]
    places: tuple[int, ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a MixedStack comes from jaxquant.quantize_weights")

    def _type_name(self) -> str:
        return "_".join(map(str, self.places))

    @property
    def positions(self) -> tuple[int, ...]:
        """Returns the index of each layer within its part."""
        return tuple(self.places[:layer].count(place) for layer, place in enumerate(self.places))

    def __repr__(self) -> str:
        return f"MixedStack(places={self.places}, parts={self.parts})"
