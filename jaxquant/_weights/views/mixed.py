"""The view of a stack whose layers are not all packed alike."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant._runtime.sharding import axis_names
from jaxquant._types.arguments import is_concrete
from jaxquant._types.qparams import Shape
from jaxquant._weights.views.base import (
    STATIC,
    Product,
    Shards,
    Terms,
    View,
    decode_if_view,
    enter_together,
    pytree_dataclass,
)
from jaxquant._weights.views.products import compute, in_float, terms_of


@pytree_dataclass
class MixedView(View):
    """Some layers of a MixedStack, on the leading axes. A layer's part is found at run time."""

    parts: tuple[Any, ...]  # A part's first axis counts its layers. It may be an array.
    places: Any  # For each layer in view, these give its part and its index in that part.
    positions: Any
    layer_shape: Shape = dataclasses.field(metadata=STATIC)
    # The methods and arguments that rearranged a layer. They wait for the branch that reads it,
    # since XLA would otherwise copy a layer of every part in each step.
    steps: tuple[tuple[str, Shape], ...] = dataclasses.field(default=(), metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return (*self.places.shape, *self.layer_shape)

    def _with_layers(self, function: Callable[[Any], Any], **fields: Any) -> Self:
        places, positions = function(self.places), function(self.positions)
        return dataclasses.replace(self, places=places, positions=positions, **fields)

    def reshape(self, shape: Shape) -> Self | None:
        ranks = (rank for rank in range(len(shape)) if math.prod(shape[:rank]) == self.places.size)
        if (rank := next(ranks, None)) is None or math.prod(shape) != math.prod(self.shape):
            return None
        steps = (*self.steps, ("reshape", inner := tuple(shape[rank:])))
        return self._with_layers(lambda x: x.reshape(shape[:rank]), layer_shape=inner, steps=steps)

    def transpose(self, order: Sequence[int]) -> Self | None:
        rank = self.places.ndim
        if any(axis >= rank for axis in order[:rank]):
            return None
        inner = tuple(axis - rank for axis in order[rank:])
        return self._with_layers(
            lambda layers: layers.transpose(tuple(order[:rank])),
            layer_shape=tuple(self.layer_shape[axis] for axis in inner),
            steps=(*self.steps, ("transpose", inner)),
        )

    def is_stacked(self, axis: int) -> bool:
        return axis < self.places.ndim

    def take(self, axis: int, indices: Any) -> View | None:
        xp = np if is_concrete(indices) and is_concrete(self.places) else jnp
        taken = self._with_layers(lambda layers: xp.take(layers, indices, axis, mode="clip"))
        if xp is np and taken.places.size == 1:
            # A known layer needs no branch, and can share its kernel's call with other weights.
            layer = self._layer(self.parts[taken.places.item()], taken.positions.reshape(()))
            if isinstance(layer, View) and (layer := layer.reshape(taken.shape)) is not None:
                return dataclasses.replace(layer, casts=layer.casts + self.casts)
        return taken

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        rank, parts = self.places.ndim, list(self.parts)
        for name, argument in self.steps:
            for i, part in enumerate(parts):
                moved = (0, *(axis + 1 for axis in argument))
                parts[i] = getattr(part, name)(
                    moved if name == "transpose" else (part.shape[0], *argument)
                )
                if parts[i] is None:
                    return None
        if axis_names(tuple(spec[:rank])):
            return None

        def rebuild(places: Any, positions: Any, *parts: Any) -> MixedView:
            return MixedView(parts, places, positions, parts[0].shape[1:], casts=self.casts)

        specs = [PartitionSpec()] * 2 + [PartitionSpec(None, *spec[rank:])] * len(parts)
        return enter_together([self.places, self.positions, *parts], specs, mesh, rebuild)

    def _layer(self, part: Any, position: Any) -> Any:
        """Takes one layer from a part, and applies the pending reshapes and transpositions."""
        if isinstance(part, View):
            layer = part.take(
                0, np.minimum(position, part.shape[0] - 1) if is_concrete(position) else position
            )
        else:
            layer = jnp.take(part, position, 0, mode="clip")
        for name, argument in self.steps:
            rearranged = getattr(layer, name)(argument)
            layer = getattr(layer.decode(), name)(argument) if rearranged is None else rearranged
        return layer

    def _switch(self, function: Callable[[Any], jax.Array], place: Any, position: Any) -> jax.Array:
        """Applies a function to one layer, in the branch for the part that holds it."""
        branches = [lambda part=part: function(self._layer(part, position)) for part in self.parts]
        return branches[place]() if is_concrete(place) else jax.lax.switch(place, branches)

    def decode(self) -> jax.Array:
        layers = self.places.ravel(), self.positions.ravel()
        floats = jax.lax.map(lambda layer: self._switch(decode_if_view, *layer), layers)
        return self.cast(floats.reshape(self.shape))

    def terms(self, product: Product) -> Terms | None:
        if self.places.size != 1:
            return None

        def multiply(layer: Any) -> jax.Array:
            own = product._replace(view=layer.reshape(self.shape))
            terms = terms_of(own)
            return compute([terms])[0] if terms else in_float(own._replace(view=own.view.decode()))

        layer = self.places.reshape(()), self.positions.reshape(())
        return Terms([], lambda _: self._switch(multiply, *layer))
