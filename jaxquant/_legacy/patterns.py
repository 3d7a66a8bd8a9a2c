"""The patterns of release 0.1.0, which say what the keys of its scales stand for.

They are those of today's patterns that it had, for the cases that it knew.
"""

import functools
from collections.abc import Sequence

import numpy as np

from jaxquant._convert.match.builder import Nodes, Pattern, Patterns
from jaxquant._convert.match.patterns import (
    activations,
    affine,
    arithmetic,
    dropout,
    has_reals,
    movement,
    padding,
    pools,
    products,
    reductions,
)
from jaxquant._convert.match.patterns.normalization import normalization
from jaxquant._convert.match.patterns.softmax import proposals, softmax
from jaxquant._tracing.primitives import paired_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation
from jaxquant._tracing.regions import Region


def _is_known(eqn: Equation) -> bool:
    match eqn.name:
        case "conv_general_dilated":
            return set(eqn.params["lhs_dilation"]) == {1}
        case "concatenate":
            return all(var.varies for var in eqn.inputs)
        case "pad":
            return not known_number(eqn.inputs[1])
    return eqn.name not in ("unstack", "reduce_min")


def _softmax(nodes: Nodes, whole: Sequence[Region], goes_by_values: bool) -> bool:
    for region in whole:
        if softmax(nodes, region):
            return True
        is_free = (
            paired_axes(region.source, region.result) is not None and not region.eqns & nodes.taken
        )
        if goes_by_values and is_free and proposals(region, False):
            # It took these equations for a softmax, so its scales have no key for what they are.
            nodes.locate(region.result).node.numbered_as = "softmax_#"
            nodes.taken |= region.eqns
            return True
    return False


def _patterns(goes_by_values: bool) -> Patterns:
    as_layer = functools.partial(_softmax, goes_by_values=goes_by_values)
    normalizing = functools.partial(normalization, as_layer=as_layer)
    of_layers = products.conv, products.product, pools.pool
    every = (
        *of_layers,
        dropout.dropout,
        normalizing,
        *(movement.view, activations.activation, affine.affine, arithmetic.arithmetic),
        *(
            reductions.reduction,
            movement.concatenate,
            padding.pad,
            movement.slices,
            movement.stop_gradient,
        ),
    )

    def candidates(nodes: Nodes, eqn: Equation, is_in_loop: bool) -> Sequence[Pattern]:
        if not (all(var.size for var in eqn.varying + eqn.outputs) and has_reals(eqn)):
            return ()
        if not _is_known(eqn):  # It may still be the first equation of a normalization.
            return [normalizing] if all(map(nodes.is_placed, eqn.varying)) else ()
        return every if all(map(nodes.is_placed, eqn.varying)) else of_layers

    tolerance = np.inf if goes_by_values else activations.TOLERANCE
    return Patterns(Nodes.place_input, lambda *_: None, candidates, tolerance)


# The release told a softmax and an activation by a few values, and so mistook some.
FIRST_RELEASE = _patterns(goes_by_values=True)
# Release 0.2.0 used these without the mistakes, for scales that have the key "first_kinds".
FIRST_KINDS = _patterns(goes_by_values=False)
