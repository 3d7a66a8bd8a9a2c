"""Finds the tensors whose channels can be evened out at no cost, and the factors that do so.

A group is a set of tensors that must share their factors, because the layers between them commute
with scaling a channel. Each of its tensors is computed from others in the group, or by a source: a
layer that can divide its constants by the factors. Each layer that reads one of its tensors is in
the group, or has weights that can be multiplied by the factors.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._convert.adjustments import by_input_channel
from jaxquant._convert.calibration.choosing import Chooser
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Choice
from jaxquant._graph.kinds.activations import RELU
from jaxquant._types.qparams import QParams

# A channel counts as at least this share of the greatest, since other inputs may activate it.
_LEAST_SHARE = 2.0**-12
_LEAST_GAIN = 2  # A group is left alone unless its noise is estimated to fall by this factor.


def _is_proportional(node: Node) -> bool:
    """Returns whether the node's fused activation commutes with a positive factor."""
    return node.options.get("activation") in (None, RELU)


def _is_source(node: Node) -> bool:
    has_constants = (
        node.record.has_weights or node.is_norm or node.kind in ("embedding", "constant")
    )
    return has_constants and node.has_scale and _is_proportional(node)


def _passed_inputs(node: Node) -> Sequence[Node]:
    """Returns the inputs for which scaling a channel scales the same channel of the result."""
    options, last = node.options, len(node.shape) - 1
    alike = [x for x in node.inputs if x.shape[-1] == node.shape[-1]]
    if node.kind == "multiply":
        alike = [x for x in alike if not x.record.fixed_range and x.kind != "table"]
        is_square = node.inputs[0] is node.inputs[1]
        return sorted(alike, key=lambda x: x.shape != node.shape)[
            : int(_is_proportional(node) and not is_square)
        ]
    match node.kind:
        case "add" | "subtract" | "maximum" | "minimum" | "leaky_relu" | "max_pool" | "avg_pool":
            passes = _is_proportional(node)
        case "reshape" | "resize" | "broadcast":
            passes = True
        case "clip":
            passes = (options["min"], options["max"]) == RELU
        case "mean" | "sum" | "max" | "min":
            passes = len(node.inputs[0].shape) - 1 not in options["axis"]
        case "transpose":
            passes = options["axes"][last] == last
        case "slice" | "split":
            passes = options["bounds"][-1] in ((None, None, 1), (0, node.shape[-1], 1))
        case "pad":
            passes = not options.get("value")
        case _:
            passes = False
    return alike if passes and len(alike) == len(node.inputs) else ()


class _Group(NamedTuple):
    members: list[Node]
    readers: list[Node]


def _groups(nodes: Sequence[Node], outputs: Sequence[Node]) -> Iterator[_Group]:
    users = collections.defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    passed, visited = {node: _passed_inputs(node) for node in nodes}, set()
    for first in filter(_is_source, nodes):
        members, readers, is_closed, pending = [], [], True, [first]
        while pending:
            if (node := pending.pop()) in visited:
                continue
            visited.add(node)
            members.append(node)
            is_closed &= bool(passed[node] or _is_source(node)) and node not in outputs
            pending += passed[node]
            for user in users[node]:
                if node in passed[user]:
                    pending.append(user)
                else:
                    readers.append(user)
        if is_closed and readers and all(node.record.has_weights for node in readers):
            yield _Group(members, readers)


def _relative(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes / max(sizes.max(), 1e-30), _LEAST_SHARE)


def _sizes_of_weights(w: np.ndarray, channels: int) -> np.ndarray:
    """Returns each input channel's greatest weight, as a share of the greatest in its column."""
    magnitudes = abs(w).max(tuple(range(w.ndim - 2)))
    shares = magnitudes / np.maximum(magnitudes.max(0), 1e-30)
    places = np.broadcast_to(by_input_channel(np.arange(channels), w.shape), shares.shape)
    sizes = np.zeros(channels)
    np.maximum.at(sizes, places.ravel(), shares.ravel())
    return sizes


def _likely_sizes(node: Node, seen: np.ndarray, constants: Any) -> np.ndarray:
    """Returns each channel's observed magnitude, raised if its weights suggest a greater one.

    A nearly silent channel would otherwise be amplified, and ruin the others when it fires.
    """
    if not node.record.has_weights:
        return seen
    w = np.asarray(constants[node.name]["w"], np.float64)
    lengths = np.linalg.norm(w.reshape(-1, len(seen)), axis=0)
    ratios = (seen / np.maximum(lengths, 1e-30))[seen > 0]
    return np.maximum(seen, lengths * (np.quantile(ratios, 0.75) if ratios.size else 1))


def _factors(group: _Group, chooser: Chooser, constants: Any) -> np.ndarray | None:
    """Returns the factors that split the unevenness between the tensors and the weights."""
    channels, seen = group.members[0].shape[-1], chooser.seen.channels
    extremes = {x: abs(seen[x.name]).max(0) for x in group.members if x.name in seen}
    if any(len(each) != channels for each in extremes.values()):
        return None
    sizes = np.max([_relative(_likely_sizes(x, own, constants)) for x, own in extremes.items()], 0)
    # A depthwise layer has a scale for each input channel, and so takes up any factors.
    mixing = [x for x in group.readers if x.weights_shape[-2] > 1]
    rows = [_sizes_of_weights(np.asarray(constants[x.name]["w"]), channels) for x in mixing]
    weights = _relative(np.max(rows, 0)) if rows else sizes**0
    factors = np.sqrt(sizes / weights) if rows else sizes
    # The greatest channel sets the rounding noise, which each channel's weights then multiply.
    before = np.square(weights if rows else 1 / sizes).mean()
    after = np.square((sizes / factors).max() * (weights * factors if rows else 1)).mean()
    return factors / np.median(factors) if before > _LEAST_GAIN * after else None


def equalize(chooser: Chooser) -> dict[str, Choice]:
    """Returns the factors of each layer that divides or multiplies some, by its name."""
    graph, found = chooser.seen.graph, collections.defaultdict[str, Choice](Choice)
    constants = graph.constants(())

    def is_free(node: Node) -> bool:
        recipe = chooser.recipes.get(node.name)
        is_stated = node.name in chooser.stated or (recipe and recipe.smoothing is not None)
        return not (is_stated or node.name in chooser.seen.fills or node.is_plain or node.holds_ids)

    for group in _groups(graph.nodes, graph.outputs):
        if not all(map(is_free, group.members + group.readers)):
            continue
        if (factors := _factors(group, chooser, constants)) is not None:
            params = QParams(factors, axis=-1)
            for node in filter(_is_source, group.members):
                found[node.name].result_factors = params
            for node in group.readers:
                found[node.name].input_factors = params
    return dict(found)
