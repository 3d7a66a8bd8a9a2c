"""Measures how near the tensors of a model are to the float function's own values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.match.as_written import as_written
from jaxquant._convert.match.patterns.masks.fill_values import without_fills
from jaxquant._convert.nodes import Node
from jaxquant._types.qarray import QArray

# A channel is judged if it varies, and if at least this share and this count of its values are not
# zero. The few values that a ReLU lets through can all be small by chance.
_MIN_SHARE, _MIN_COUNT = 1 / 4, 4
_SAMPLE_SIZE = 512  # This many values of a channel suffice to decide whether it is judged.
# If a result has at most this many channels, one that is mostly zero is judged too, since it may
# flag a rare event. Among more channels, it is taken for a feature that seldom fires.
_FEW_CHANNELS = 32
# A channel that stays below this, and below this share of its tensor's peak, is switched off.
_TINY, _TINY_SHARE = 1e-6, 1e-4

# This maps each axis of channels to the number of nonzero values that a mostly zero channel needs
# in order to be judged, or to 0 if such a channel is never judged.
ChannelAxes = Mapping[int, int]
# A concatenated channel was put there on purpose, so one nonzero value is enough.
JOINED = 1


class Channel(NamedTuple):
    """The accuracy of one channel, which has the index `number` along `axis`."""

    snr: float
    axis: int
    number: int
    size: float  # the root of its mean square


class Accuracy(NamedTuple):
    """A tensor's signal-to-noise ratios: the power of the float values over the error's, in dB."""

    snr: float
    channels: list[Channel]  # the channels that are judged, the worst first
    extremes: tuple[float, float]  # the least and the greatest float value


def compare(tensor: Any, expected: np.ndarray, axes: ChannelAxes) -> Accuracy:
    """Returns a tensor's accuracy, also by channel along `axes`, ignoring masks' fill values."""
    found = np.asarray(tensor.dequantize() if isinstance(tensor, QArray) else tensor, np.float32)
    extremes = float(expected.min()), float(expected.max())
    found, expected = without_fills(found, expected)
    low, high = float(expected.min()), float(expected.max())
    # In float32, which is faster, squares could overflow or vanish.
    signal: Any = expected.astype(np.float32 if 1e-9 < high - low < 1e9 else np.float64, copy=False)
    with np.errstate(all="ignore"):
        error, channels = found - signal, []
        for stated, rare_count in (axes or {0: 0}).items():
            axis = stated % signal.ndim
            power, noise = _power(signal, axis), _power(error, axis)
            ratios, sizes = _decibels(power, noise).tolist(), np.sqrt(power).tolist()
            judged = _judged(signal, axis, rare_count, max(-low, high)) if axes else []
            channels += [Channel(ratios[i], axis, i, sizes[i]) for i in judged]
        snr = float(_decibels(power.mean(), noise.mean()))
    return Accuracy(snr, sorted(channels), extremes)


def _power(y: np.ndarray, axis: int) -> np.ndarray:
    """Returns the mean square of each channel along `axis`."""
    all_axes = list(range(y.ndim))
    return np.einsum(y, all_axes, y, all_axes, [axis]).astype(np.float64) / (
        y.size // y.shape[axis]
    )


def _decibels(power: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.where(noise == 0, np.inf, 10 * np.log10(power / np.nan_to_num(noise, nan=np.inf)))


def _judged(signal: np.ndarray, axis: int, rare_count: int, peak: float) -> list[int]:
    """Returns the channels that vary, are not switched off, and are nonzero often enough."""
    count = max(_SAMPLE_SIZE * signal.shape[axis] * len(signal) // signal.size, _MIN_COUNT)
    rows = signal if rare_count else signal[:count]
    others = tuple(other for other in range(rows.ndim) if other != axis)
    least = rare_count or max(_MIN_SHARE * rows.size / rows.shape[axis], _MIN_COUNT)
    low, high = rows.min(others), rows.max(others)
    is_on = np.maximum(-low, high) > min(_TINY, _TINY_SHARE * peak)
    return np.flatnonzero((np.count_nonzero(rows, others) >= least) & (low < high) & is_on).tolist()


def channel_axes(graph: NodeGraph, node: Node) -> ChannelAxes:
    """Returns the axes of channels: the last, one that is concatenated, or any of an output."""
    axes, is_joined = range(1, len(node.shape)), node.origin.kind == "concatenate"
    if any(node.name == output.name for output in graph.outputs):
        return {
            axis: JOINED if is_joined else _MIN_COUNT * (node.shape[axis] <= _FEW_CHANNELS)
            for axis in axes
        }
    inner = {*axes[-1:], node.options["axis"]} if node.kind == "concatenate" else axes[-1:]
    # They count from the end, since a loop adds an axis before them.
    return dict.fromkeys(sorted(axis - len(node.shape) for axis in inner), 0)


def values_of_fn(
    graph: NodeGraph, arrays: Sequence[Any], inputs: Tensors
) -> Iterator[tuple[Node, Any]]:
    """Yields each node's tensor from the function's own equations, trusting no matched pattern."""
    written, own = as_written(graph, graph.nodes), {node.name: node for node in graph.nodes}
    run = written.run_in_float(written.constants(arrays), inputs)
    return ((own[node.name], tensor) for node, tensor in run)
