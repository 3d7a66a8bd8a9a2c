"""Observers: what a stream of batches has shown so far, in constant memory."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._calibration.choose import as_method, spanning
from jaxquant._calibration.clipping import clip_histogram
from jaxquant._calibration.extent import Extent, measure
from jaxquant._calibration.groups import as_data, into_groups
from jaxquant._calibration.histogram import BINS, Histogram, count
from jaxquant._primitives.checks import check, staged
from jaxquant._runtime.sharding import left_to_xla
from jaxquant._types.arguments import (
    ArrayLike,
    Rule,
    as_axis,
    as_int,
    as_real,
    require_instance,
)
from jaxquant._types.pytree import Pytree, summarize
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QASYMM8_SIGNED, QType, QTypeLike, as_qtype

Collective = Callable[[jax.Array], jax.Array]  # gives every observer the result over all of them

_SEEN_RULE = Rule("the number of batches that update() has seen", "at least 1", lambda n: n > 0)


class _Observer(Pytree):
    _leaves: ClassVar[tuple[str, ...]] = ("batches", "above", "below")
    _static: ClassVar[tuple[str, ...]] = ("axis",)

    batches: jax.Array
    above: jax.Array
    below: jax.Array
    axis: int | None

    def __init__(self, channels: int | None = None, *, axis: int | None = None) -> None:
        if channels is None:
            if axis is not None:
                raise ValueError(f"axis={axis} needs channels, the size of that axis")
        elif (channels := as_int("channels", channels)) < 1:
            raise ValueError(f"channels must be at least 1, got {channels}")
        else:
            axis = -1 if axis is None else as_int("axis", axis)
        shape = () if channels is None else (channels,)
        vars(self).update(
            batches=jnp.zeros((), np.float32),
            above=jnp.zeros(shape, np.float32),
            below=jnp.zeros(shape, np.float32),
            axis=axis,
        )

    def update(self, x: ArrayLike) -> Self:
        """An observer that has also seen the batch `x`. Values that are not finite do not count."""
        x = as_data("x", x)
        if self.above.ndim != (self.axis is not None):
            raise ValueError("this observer is a stack of observers; update it inside jax.vmap")
        if self.axis is not None and x.shape[as_axis("axis", self.axis, x.ndim)] != self.above.size:
            raise ValueError(
                f"x must have {self.above.size} channels on axis {self.axis}, got shape {x.shape}"
            )
        return self._update(lax.stop_gradient(x))

    def merge(self, other: Self) -> Self:
        """An observer that has seen the batches of both."""
        require_instance("other", other, type(self))
        if self._flatten()[1] != other._flatten()[1] or self.above.shape != other.above.shape:
            raise ValueError(f"other must have the channels and options of {self}, got {other}")
        return self._merge(other)

    def merge_across(self, axis_name: Hashable) -> Self:
        """Merges the observers along a named axis of `shard_map`, `pmap` or `vmap`."""
        return self._combined(lambda v: lax.pmax(v, axis_name), lambda v: lax.psum(v, axis_name))

    def choose_params(self, qtype: QTypeLike = QASYMM8_SIGNED) -> QParams:
        """Parameters that span the observed range."""
        check(_SEEN_RULE, self.batches)
        return spanning(self._extent, as_qtype(qtype), self.axis)

    @property
    def _extent(self) -> Extent:
        return Extent(self.above, self.below)

    @staged()
    def _update(self, x: jax.Array) -> Self:
        return self._merge(self._of_batch(x))

    def _of_batch(self, x: jax.Array) -> Self:
        above, below = (
            distance.reshape(self.above.shape)
            for distance in measure(*into_groups(x, self.axis)[:2])
        )
        return self._replace(batches=jnp.ones((), np.float32), above=above, below=below)

    @staged()
    def _merge(self, other: Self) -> Self:
        # The two are stacked so that `_combined` serves here too. Adding zeros shards them alike.
        pair = jax.tree.map(
            lambda a, b: jnp.stack([a + jnp.zeros_like(b), b + jnp.zeros_like(a)]), self, other
        )
        combined = pair._combined(lambda v: jnp.maximum(v, v[::-1]), lambda v: v + v[::-1])
        return jax.tree.map(lambda leaf: leaf[0], combined)

    def _combined(self, largest: Collective, total: Collective) -> Self:
        """Merges several observers, given functions for the maximum and the sum over them all."""
        above, below = map(largest, self._extent)
        return self._replace(batches=total(self.batches), above=above, below=below)

    def __repr__(self) -> str:
        fields = {"batches": self.batches, "above": self.above, "below": self.below}
        fields |= {name: vars(self)[name] for name in self._static if vars(self)[name] is not None}
        shown = ", ".join(f"{name}={summarize(value)}" for name, value in fields.items())
        return f"{type(self).__name__}({shown})"


class MinMaxObserver(_Observer):
    """Keeps the widest range so far. An immutable pytree.

    Args:
        channels: The size of `axis`, for a range per channel. None gives one per tensor.
        axis: The axis of the channels; by default the last.

    Example:
        >>> MinMaxObserver().update([-1.0, 3.0]).update([126.5]).choose_params("uint8")
        QParams(scale=0.5, zero_point=2, qtype=QASYMM8)
    """


class MovingAverageObserver(_Observer):
    """Keeps an exponential moving average of the batches' ranges. An immutable pytree.

    The first range is taken whole, and a batch that holds only zeros changes nothing. Merging
    averages the ranges, weighted by the number of batches.

    Args:
        channels: The size of `axis`, for a range per channel. None gives one per tensor.
        axis: The axis of the channels; by default the last.
        momentum: The weight of the old range, from 0 up to but not including 1.
    """

    _static = ("axis", "momentum")
    momentum: float

    def __init__(
        self, channels: int | None = None, *, axis: int | None = None, momentum: float = 0.99
    ) -> None:
        if not 0 <= (momentum := as_real("momentum", momentum)) < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, got {momentum}")
        super().__init__(channels, axis=axis)
        vars(self).update(momentum=momentum)

    def _combined(self, largest: Collective, total: Collective) -> Self:
        batches = self.batches if self.axis is None else self.batches[..., None]
        weight = jnp.where(self._has_range, batches, 0)
        share = weight / jnp.maximum(total(weight), 1)
        above, below = (total(share * distance) for distance in self._extent)
        return self._replace(batches=total(self.batches), above=above, below=below)

    @property
    def _has_range(self) -> jax.Array:
        return self.above + self.below > 0

    @staged()
    def _update(self, x: jax.Array) -> Self:
        new = self._of_batch(x)
        rate = jnp.where(self._has_range, np.float32(1 - self.momentum), 1)
        above, below = (
            jnp.where(new._has_range, old + rate * (now - old), old)
            for old, now in zip(self._extent, new._extent, strict=True)
        )
        return self._replace(batches=self.batches + 1, above=above, below=below)


class HistogramObserver(_Observer):
    """Keeps a histogram of 4096 bins, which serves every method. An immutable pytree.

    Args:
        channels: The size of `axis`, for a histogram per channel. None gives one per tensor.
        axis: The axis of the channels; by default the last.
    """

    _leaves = (*_Observer._leaves, "counts", "zeros")
    counts: jax.Array
    zeros: jax.Array

    def __init__(self, channels: int | None = None, *, axis: int | None = None) -> None:
        super().__init__(channels, axis=axis)
        shape = self.above.shape
        vars(self).update(
            counts=jnp.zeros((*shape, BINS), np.float32), zeros=jnp.zeros(shape, np.float32)
        )

    def _combined(self, largest: Collective, total: Collective) -> Self:
        merged = super()._combined(largest, total)
        widened = left_to_xla(self._per_channel(Histogram.widened), self._histogram, merged._extent)
        return merged._replace(counts=total(widened.counts), zeros=total(self.zeros))

    def choose_params(
        self,
        qtype: QTypeLike = QASYMM8_SIGNED,
        *,
        method: str = "minmax",
        percentile: float = 99.99,
    ) -> QParams:
        """As `jaxquant.choose_params` on all the batches, to within the width of a bin."""
        method, percentile = as_method(method, percentile)
        whole = super().choose_params(qtype)
        if method == "minmax":
            return whole
        return self._clipped(qtype=whole.qtype, method=method, percentile=percentile)

    @property
    def _histogram(self) -> Histogram:
        return Histogram(self._extent, self.counts, self.zeros)

    def _per_channel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in range(self.above.ndim):
            function = jax.vmap(function)
        return function

    def _of_batch(self, x: jax.Array) -> Self:
        channels_first = x if self.axis is None else jnp.moveaxis(x, self.axis, 0)
        (above, below), counts, zeros = left_to_xla(self._per_channel(count), channels_first)
        batches = jnp.ones((), np.float32)
        return self._replace(batches=batches, above=above, below=below, counts=counts, zeros=zeros)

    @staged("qtype", "method", "percentile")
    def _clipped(self, *, qtype: QType, method: str, percentile: float) -> QParams:
        clip = self._per_channel(lambda one: clip_histogram(one, qtype, method, percentile))
        return spanning(left_to_xla(clip, self._histogram), qtype, self.axis)
