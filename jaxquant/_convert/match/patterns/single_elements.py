"""This module matches reductions and normalizations along axes that have only one element."""

import numpy as np

from jaxquant._convert.match.builder import Nodes, plain_layout
from jaxquant._convert.match.patterns import reductions
from jaxquant._convert.match.patterns.normalization import regions_with
from jaxquant._tracing.primitives import REDUCTIONS, paired_axes
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Equation


def _reduces_one_element(eqn: Equation) -> bool:
    return eqn.name in REDUCTIONS and eqn.output.size == eqn.inputs[0].size


def reduction(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a reduction of one element, before a later normalization can claim it."""
    return _reduces_one_element(eqn) and reductions.reduction(nodes, eqn)


def softmax(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a softmax or log-softmax of one element, which is 1 or 0 whatever its input."""
    source = eqn.varying[0]
    for region in reversed(regions_with(eqn)):
        axis_map, names = paired_axes(source, region.result), {e.name for e in region.eqns}
        reduces_more = any(
            e.name in REDUCTIONS and not _reduces_one_element(e) for e in region.eqns
        )
        if axis_map is None or reduces_more or "exp" not in names or region.eqns & nodes.taken:
            continue
        x = np.random.default_rng(0).uniform(-50, 50, (8, *source.shape))
        found = np.array([probe(region.result, {source: each}) for each in x], float)
        kind, value = ("log_softmax", 0) if "log" in names else ("softmax", 1)
        if np.allclose(found, value, 0, 1e-9):
            order = nodes.locate(source).order
            inputs = [nodes.arrange(source, [*plain_layout(order), ()])]
            layout = [*plain_layout(axis_map[axis] for axis in order), ()]
            nodes.give(region.result, layout, kind, inputs, beta=1.0)
            nodes.taken |= region.eqns
            return True
    return False
