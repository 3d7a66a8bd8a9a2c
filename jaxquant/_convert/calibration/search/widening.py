"""Orders the ways to widen a model, by the error that each removes for the time that it costs."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxquant._convert.calibration.choosing import (
    Chooser,
    carry_successors,
    may_be_dynamic,
    state_successors,
)
from jaxquant._convert.expansion import has_operators
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import is_in_float, is_measured
from jaxquant._graph.speeds import Precision
from jaxquant._graph.target import Target

INT8, INT16, DYNAMIC, FLOAT, FLOAT_WEIGHTS = Precision
_NOISE_OF_16_BITS = 2.0**-12  # relative to the noise of 8 bits, for a symmetric range with headroom
_DEPTHWISE_SLOWNESS = 3  # A depthwise product in any form takes this many times a float product.
# Layers are moved to float for speed only in a model that takes `_LEAST_TIME` nanoseconds or more.
# A share of that time below `_LEAST_SHARE` is taken as negligible.
_LEAST_TIME, _LEAST_SHARE = 50_000, 0.1

Precisions = Mapping[Node, Precision]  # Nodes that it does not list have 8 bits.


class Step(NamedTuple):
    """A change that gives `nodes` at least `precision`, and removes `gain` of the error."""

    nodes: tuple[Node, ...]
    precision: Precision
    gain: float


class Widening:
    """Knows the forms that each node can take on a target, and how long each takes."""

    def __init__(self, chooser: Chooser, target: Target, strict: bool) -> None:
        self._chooser, self._target, graph = chooser, target, chooser.seen.graph
        self._levels = [INT16] if strict else [x for x in target.speeds.per_product if x != INT8]
        # For each tensor that has its own parameters, these are the nodes that hand it on with the
        # same parameters, such as reshapes, and the nodes that compute from it.
        self._rearrangers = collections.defaultdict[Node, list[Node]](list)
        self._readers = collections.defaultdict[Node, list[Node]](list)
        for node in graph.nodes:
            if node.origin is not node:
                self._rearrangers[node.origin].append(node)
            elif self._has_both_forms(node):
                for x in dict.fromkeys(x.origin for x in node.operands):
                    self._readers[x].append(node)
        for carry, after in carry_successors(graph):
            self._readers[after].append(carry)
        for state, after in state_successors(graph):  # Both ends of state are widened together.
            ends = [*self._readers[state], *self._readers[after], after]
            for node in state, after:
                self._readers[node] = [
                    x for x in dict.fromkeys(ends) if x is not node and self._has_both_forms(x)
                ]
        self._tensors = [node for node in graph.nodes if is_measured(node) or node.pixels]
        self._results = {node.origin for node in graph.outputs}
        self._forms = {node: self._forms_of(node) for node in self._tensors}

    def _has_16_bits(self, node: Node) -> bool:
        kind = "silu" if node.is_silu and self._target.splits_silu else node.kind
        has = self._target.speeds.has_16_bits
        return has(kind, node.options) and all(
            has(x.kind, x.options) for x in self._rearrangers[node]
        )

    def _has_both_forms(self, node: Node) -> bool:
        """Returns whether the node has an integer form and a float form."""
        return is_in_float(node, True) and not is_in_float(node, False)

    def _forms_of(self, node: Node) -> list[Precision]:
        """Returns the finer forms that the search may give the node."""
        if node.name in self._chooser.stated or not self._has_both_forms(node):
            return []
        levels = self._levels
        if not has_operators(self._target, node.lines):
            levels = [INT16]
        # A layer in float would make an input hold floats, against the type that is stated for it.
        inputs = (x.origin.name for x in node.operands if x.origin.kind == "input")
        if INT8 in map(self._chooser.stated.get, inputs):
            levels = [level for level in levels if level == INT16]
        has_16_bits = node.kind != "embedding" and self._has_16_bits(node)
        is_dynamic = may_be_dynamic(node, self._chooser.recipes[node.name])
        is_dynamic &= self._time_of(node, DYNAMIC) < self._time_of(node, FLOAT)
        allowed = {INT16: has_16_bits, DYNAMIC: is_dynamic, FLOAT: True}
        return [level for level in levels if allowed[level]]

    def may_change(self, node: Node) -> bool:
        return bool(self._forms.get(node))

    def precisions_after(
        self, steps: Iterable[Step], start: Mapping[Node, Precision]
    ) -> Precisions:
        """Returns each node's precision once these steps have been applied to `start`."""
        precisions = dict(start)
        for nodes, precision, _ in steps:
            for node in filter(self.may_change, nodes):
                forms = self._forms[node]
                finer = next((x for x in forms if x >= precision), forms[-1])
                is_kept = precision == FLOAT_WEIGHTS and finer == FLOAT
                precisions[node] = max(precisions.get(node, INT8), precision if is_kept else finer)
        return precisions

    def wide_results(self, precisions: Precisions) -> frozenset[str]:
        """Returns the nodes whose floats go to a 16-bit layer, or are a widened model's result."""

        def is_wide(node: Node) -> bool:
            if self._has_both_forms(node) and precisions.get(node, INT8) < DYNAMIC:
                return False
            is_stated = self._chooser.recipes.get(node.name, self._chooser.recipe).activations
            is_read_so = any(precisions.get(x) == INT16 for x in self._readers[node])
            is_wanted = is_read_so or (
                node in self._results and bool(precisions or not self._has_both_forms(node))
            )
            has = self._target.speeds.has_16_bits
            return (
                is_wanted
                and not is_stated
                and all(has(x.kind, x.options) for x in self._rearrangers[node])
            )

        return frozenset(node.name for node in self._tensors if not node.pixels and is_wide(node))

    def steps(
        self, costs: Mapping[Node, Sequence[float]], weights: Mapping[Node, float]
    ) -> list[Step]:
        """Returns every step, the best first.

        Args:
            costs: For each node, what its result's codes cost, and what a dynamic input would.
            weights: What the weights' codes cost, for the nodes whose weights may stay floats.
        """
        found = [Step((node,), FLOAT_WEIGHTS, cost) for node, cost in weights.items()]
        for node in self._tensors:
            nodes, (of_result, of_input) = (node, *self._readers[node]), costs.get(node, (0, 0))
            gains = {INT16: of_result, DYNAMIC: of_result}
            if DYNAMIC in self._levels:
                if DYNAMIC in self._forms[node]:
                    found.append(Step((node,), FLOAT, of_input))
            else:
                is_whole = all(INT16 in self._forms[x] for x in nodes if self._has_both_forms(x))
                is_whole &= self._has_16_bits(node)
                gains[FLOAT] = of_result * (_NOISE_OF_16_BITS if is_whole else 1)
            found += [Step(nodes, level, gains[level]) for level in self._levels if level in gains]
        usual = self._time({}) / len(self._tensors)

        def worth(step: Step) -> float:
            precisions = self.precisions_after([step], {})
            added = sum(
                self._time_of(x, form) - self._time_of(x, INT8) for x, form in precisions.items()
            )
            return step.gain / (usual + max(added, 0))

        return sorted(found, key=worth, reverse=True)

    def _time_of(self, node: Node, precision: Precision) -> float:
        speeds, size = self._target.speeds, math.prod(node.shape)
        if not self._has_both_forms(node):
            return 0
        if precision == INT8 and node.kind in speeds.slow_in_integers:
            return speeds.slow_in_integers[node.kind] * (node.products or size)
        level = min(precision, FLOAT) if min(precision, FLOAT) in speeds.per_product else FLOAT
        per_product = speeds.per_product[level]
        if node.is_depthwise:
            per_product = max(
                per_product,
                _DEPTHWISE_SLOWNESS * speeds.per_product[FLOAT] * (DYNAMIC in self._levels),
            )
        time = per_product * node.products + speeds.per_element[level] * size
        if level == DYNAMIC and node.is_product:
            *rows, depth = node.inputs[0].shape
            time += math.prod(rows) * (speeds.per_dynamic_row + depth * speeds.per_element[level])
        return time

    def _is_float(self, node: Node, precisions: Precisions) -> bool:
        stated = self._chooser.stated.get(node.name, INT8)
        return max(precisions.get(node, INT8), stated) >= DYNAMIC or not self._has_both_forms(node)

    def _time(self, precisions: Precisions, tensors: Iterable[Node] | None = None) -> float:
        """Estimates the time of the nodes that give these tensors, including their casts."""
        total = 0.0
        for node in self._tensors if tensors is None else tensors:
            has_cast = (
                len({self._is_float(x, precisions) for x in (node, *self._readers[node])}) > 1
            )
            cast = self._target.speeds.per_element[INT8] * math.prod(node.shape)
            total += self._time_of(node, precisions.get(node, INT8)) + has_cast * cast
        return total

    def _sources(self, node: Node) -> list[Node]:
        return [x.origin for x in node.operands if x.origin in self._forms]

    def _integer_groups(self, precisions: Precisions) -> Iterator[list[Node]]:
        """Yields each set of neighbouring nodes that are still in integers."""
        left = {x: None for x in self._tensors if self.may_change(x) and x not in precisions}
        while left:
            group = [left.popitem()[0]]
            for node in group:
                for x in (*self._sources(node), *self._readers[node]):
                    if x in left:
                        del left[x]
                        group.append(x)
            yield group

    def faster(self, precisions: Precisions) -> Precisions:
        """Also puts in float the slow integer layers, and those that are not worth their casts."""
        if DYNAMIC not in self._levels:
            return precisions
        if self._time({}) < _LEAST_TIME:
            return precisions
        slow = tuple(x for x in self._tensors if x.kind in self._target.speeds.slow_in_integers)
        slow_time = sum(self._time_of(node, INT8) for node in slow)
        if slow_time > _LEAST_SHARE * self._time({}):
            precisions = self.precisions_after([Step(slow, DYNAMIC, 0)], precisions)
        for group in list(self._integer_groups(precisions)):
            near = {x for node in group for x in (node, *self._sources(node))}
            own = self.precisions_after([Step(tuple(group), DYNAMIC, 0)], {})
            if self._time(changed := {**precisions, **own}, near) < self._time(precisions, near):
                precisions = changed
        # If few integer layers are left, they save too little time to risk clipping other inputs.
        rest = self.precisions_after([Step(tuple(self._tensors), DYNAMIC, 0)], precisions)
        is_mostly_float = 2 * len(precisions) > len(rest)
        return (
            rest
            if is_mostly_float and self._time(rest) < (1 + _LEAST_SHARE) * self._time(precisions)
            else precisions
        )
