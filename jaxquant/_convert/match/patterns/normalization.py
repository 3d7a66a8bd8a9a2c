"""This module matches equations that normalize a tensor by its own statistics."""

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns.layer_norm import group_norm, layer_norm
from jaxquant._convert.match.patterns.softmax import softmax, whole_regions
from jaxquant._tracing.primitives import REDUCTIONS, works_along_rows
from jaxquant._tracing.program import Equation
from jaxquant._tracing.regions import Region, regions


def regions_with(eqn: Equation) -> list[Region]:
    """Returns the regions that may normalize the operand of `eqn`, the smallest first."""
    return [region for region in whole_regions(eqn.varying[0]) if eqn in region.eqns]


def normalization(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a softmax, a log-softmax, or a layer or RMS normalization."""
    found = regions_with(eqn)
    softmaxes = (softmax(nodes, r, kind) for kind in ("softmax", "log_softmax") for r in found)
    return any(softmaxes) or any(layer_norm(nodes, region) for region in reversed(found))


def group_normalization(nodes: Nodes, eqn: Equation) -> bool:
    return any(group_norm(nodes, region) for region in reversed(regions_with(eqn)))


def other_normalization(nodes: Nodes, eqn: Equation) -> bool:
    """Leaves any other normalization in float, because 8 bits cannot hold its statistics."""
    source = eqn.varying[0]
    for region in regions_with(eqn):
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
