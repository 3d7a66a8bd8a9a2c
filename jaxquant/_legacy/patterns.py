"""This module holds the patterns of earlier releases, which say what the keys of their scales mean.

They are the current patterns, limited to those that a release had and to the cases that it knew.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from jaxquant._convert.match.builder import Nodes, Pattern, Patterns
from jaxquant._convert.match.patterns import (
    PATTERNS,
    activations,
    affine,
    arithmetic,
    dropout,
    has_reals,
    movement,
    normalization,
    padding,
    pools,
    products,
    reductions,
    single_elements,
)
from jaxquant._convert.match.patterns.softmax import proposals, softmax
from jaxquant._tracing.primitives import paired_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation


def _is_known(eqn: Equation) -> bool:
    """Returns False for the forms of equation that release 0.1.0 had no pattern for."""
    match eqn.name:
        case "conv_general_dilated":
            return set(eqn.params["lhs_dilation"]) == {1}
        case "concatenate":
            return all(var.varies for var in eqn.inputs)
        case "pad":
            return not known_number(eqn.inputs[1])
    return eqn.name not in ("unstack", "reduce_min")


def _layer_name(path: str) -> str:
    """Names a layer as both releases did, which took every generic word off the end of the path."""
    return re.sub(r"([/.](kernel|weights?|w|value))+$", "", path.removeprefix("params/"))


def _softmax(nodes: Nodes, eqn: Equation, by_samples: bool) -> bool:
    for region in normalization.regions_with(eqn):
        if softmax(nodes, region):
            return True
        keeps_axes = paired_axes(region.source, region.result) is not None
        is_free = not region.eqns & nodes.taken
        if by_samples and keeps_axes and is_free and proposals(region, False):
            # The release mistook these equations for a softmax, and its scales name them so.
            nodes.locate(region.result).node.numbered_as = "softmax_#"
            nodes.taken |= region.eqns
            return True
    return False


def _patterns(by_samples: bool) -> Patterns:
    as_softmax = functools.partial(_softmax, by_samples=by_samples)
    normalizing: list[Pattern] = [as_softmax, normalization.other_normalization]
    layers = products.conv, products.product, pools.pool
    every = (
        *layers,
        dropout.dropout,
        *normalizing,
        *(movement.view, activations.activation, affine.affine, arithmetic.arithmetic),
        *(reductions.reduction, movement.concatenate, padding.pad),
        *(movement.slices, movement.stop_gradient),
    )

    def candidates(nodes: Nodes, eqn: Equation, is_in_loop: bool) -> Sequence[Pattern]:
        if not (all(var.size for var in eqn.varying + eqn.outputs) and has_reals(eqn)):
            return ()
        if not _is_known(eqn):  # It may still be the first equation of a normalization.
            return normalizing if all(map(nodes.is_placed, eqn.varying)) else ()
        return every if all(map(nodes.is_placed, eqn.varying)) else layers

    tolerance = np.inf if by_samples else activations.TOLERANCE
    return Patterns(Nodes.place_input, lambda *_: None, candidates, _layer_name, tolerance)


# Release 0.1.0 recognized a softmax or an activation by a few samples, and so mistook some.
FIRST_RELEASE = _patterns(by_samples=True)
# Release 0.2.0 used these patterns without the mistakes, for scales with the key "first_kinds".
FIRST_KINDS = _patterns(by_samples=False)


def _of_second_release(nodes: Nodes, eqn: Equation, is_in_loop: bool) -> Sequence[Pattern]:
    later = normalization.group_normalization, single_elements.softmax, single_elements.reduction
    return [x for x in PATTERNS.candidates(nodes, eqn, is_in_loop) if x not in later]


SECOND_RELEASE = PATTERNS._replace(candidates=_of_second_release, layer_name=_layer_name)
