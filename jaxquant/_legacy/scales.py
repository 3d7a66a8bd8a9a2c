"""Matches a function to scales of any release. `convert` and `simulate` call this first."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.as_written import as_written
from jaxquant._convert.match.matching import match, refuse_floats, unmatched
from jaxquant._convert.match.patterns import PATTERNS
from jaxquant._convert.match.patterns.activations import TOLERANCE
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Choice, Choices, Scales, is_in_float, needs_result, read_scales
from jaxquant._legacy.patterns import FIRST_KINDS, FIRST_RELEASE, SECOND_RELEASE
from jaxquant._recipe.options import Options, options_of
from jaxquant._tracing.examples import Example
from jaxquant.ops._elementwise.activations import spanning

# Release 0.2.0 kept its options as entries with these keys.
MARKERS = "float_outputs", "exact_activations", "mask_inputs", "first_kinds"


class Matched(NamedTuple):
    graph: NodeGraph
    choices: Choices
    options: Options | None  # This is None if today's patterns would not give this graph.


def matched_to_scales(example: Example, x: Any, scales: Scales, strict: bool) -> Matched:
    """Returns the graph that the scales were made for. Layers of newer kinds run in float."""
    # A layer may have the name of a marker, but then it also has an entry "name/weights".
    markers = {key for key in MARKERS if key in scales and f"{key}/weights" not in scales}
    stated = dict.fromkeys(markers - {"first_kinds"}, True)
    options = dataclasses.replace(options_of(scales), **stated)  # type: ignore[arg-type]
    scales = {key: params for key, params in scales.items() if key not in markers}
    found, first_problems = None, list[str]()
    for patterns in [FIRST_KINDS] if "first_kinds" in markers else [PATTERNS, SECOND_RELEASE]:
        graph = match(example, x, options, patterns)
        choices, problems = read_scales(graph, scales)
        first_problems = first_problems or problems
        if not problems:
            found = Matched(graph, choices, options if patterns is PATTERNS else None)
            break
    found = found or _of_first_release(match(example, x, Options(), FIRST_RELEASE), scales)
    if found is None:
        raise ValueError(
            f"scales must be made for this function, but they {'; and '.join(first_problems)}"
        )
    if strict:
        refuse_floats(unmatched(found.graph))
    return found


def _of_first_release(graph: NodeGraph, scales: Scales) -> Matched | None:
    """Reads scales of release 0.1.0, or returns None if they are not for this graph."""
    old_nodes = {}
    for node in graph.nodes:
        name = node.numbered_as or f"{node.name}/unnamed"
        is_softmax = node.kind == "float" and name.startswith("softmax_")
        kind = "softmax" if is_softmax else node.kind
        old_nodes[node] = dataclasses.replace(node, name=name, kind=kind, holds_ids=False)
    stored, problems = read_scales(graph.with_nodes(old_nodes.values(), old_nodes), scales)
    if problems:
        return None
    # That release mistook these for named activations, so they run the function's own equations.
    mistaken = [node for node in graph.nodes if node.slack > TOLERANCE]
    choices, results = Choices(), dict[Node, Any]()
    for node, old in old_nodes.items():
        choice, fixed = stored[old.name], old.record.fixed_range
        source = next(filter(None, map(results.get, node.inputs)), None)
        results[node] = choice.result or (
            spanning(source.qtype, *fixed) if source and fixed else source
        )
        in_float = is_in_float(node, choice.in_float or node in mistaken)
        result = results[node] if needs_result(node, in_float) else None
        choices[node.name] = Choice(result, None if in_float else choice.weights, in_float)
    return Matched(as_written(graph, mistaken), choices, None)


def possible_graphs(example: Example, x: Any) -> Iterator[NodeGraph]:
    """Yields each graph that a Model may have come from, if it does not record its options."""
    for patterns in (SECOND_RELEASE, FIRST_KINDS):
        for masks, exact in itertools.product([False, True], repeat=2):
            yield match(example, x, Options(exact_activations=exact, mask_inputs=masks), patterns)
    yield match(example, x, Options(), FIRST_RELEASE)
