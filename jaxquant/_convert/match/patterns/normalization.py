"""This module matches equations that normalize a tensor by its own statistics."""

from collections.abc import Sequence
from typing import Any

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns.layer_norm import layer_norm
from jaxquant._convert.match.patterns.softmax import softmax, whole_regions
from jaxquant._tracing.primitives import REDUCTIONS, works_along_rows
from jaxquant._tracing.program import Equation
from jaxquant._tracing.regions import Region, regions


def _as_layer(nodes: Nodes, found: Sequence[Region]) -> bool:
    softmaxes = (softmax(nodes, r, kind) for kind in ("softmax", "log_softmax") for r in found)
    return any(softmaxes) or any(layer_norm(nodes, region) for region in reversed(found))


def normalization(nodes: Nodes, eqn: Equation, as_layer: Any = _as_layer) -> bool:
    """Matches a normalization by `as_layer`, or else leaves it in float.

    The float form is needed because 8 bits cannot hold its statistics.
    """
    source = eqn.varying[0]
    candidates = [region for region in whole_regions(source) if eqn in region.eqns]
    if as_layer(nodes, candidates):
        return True
    for region in candidates:
        entries = region.eqns.intersection(source.users)
        starts_later = any(
            entries <= prefix.eqns and not any(e.name in REDUCTIONS for e in prefix.eqns)
            for prefix in regions(source, works_along_rows)
        )
        if not starts_later and any(map(_needs_precision, region.eqns)):
            nodes.reasons[eqn] = "normalization"
            return True
    return False


def _needs_precision(eqn: Equation) -> bool:
    is_quotient = eqn.name == "div" and eqn.inputs[1].varies
    return is_quotient or eqn.name in ("sqrt", "rsqrt", "log", "pow")
