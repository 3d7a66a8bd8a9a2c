"""Warns of large matrices that stay in float because no kernel fits their use."""

import collections
import math
import warnings
from collections.abc import Mapping

from jaxquant._tracing.program import Equation, Var
from jaxquant._weights.dots import PRODUCTS
from jaxquant._weights.views.rules import VIEW_RULES
from jaxquant._weights.views.survey import Uses

# A large matrix has at least this many elements, and at least this share of all the weights.
_LARGE_SIZE, _LARGE_SHARE = 2**16, 1e-4
# What is written to is no weight, but a cache that a module holds beside its weights.
_WRITES = ("dynamic_update_slice", "scatter")


def warn_of_floats(unfit: Mapping[str, Uses], total: int) -> None:
    """Warns once of all the large weights in `unfit`, grouped by the line that decodes them."""
    names = collections.defaultdict[tuple[str, str], list[str]](list)
    for name, uses in unfit.items():
        size, long_axes = math.prod(uses.shape), sum(size > 1 for size in uses.shape)
        eqns = [
            eqn
            for eqn in uses.decoded_for
            if not (_adds_to_activations(eqn) or eqn.name in _WRITES)
        ]
        if eqns and long_axes > 1 and size >= max(_LARGE_SIZE, _LARGE_SHARE * total):
            names[eqns[0].name, eqns[0].line].append(f"{name!r} {uses.shape}")
    if names:
        causes = (
            f"{', '.join(own)}, because of `{operation}` at {line or 'an unknown line'}"
            for (operation, line), own in names.items()
        )
        warnings.warn(
            f"these weights stay in float, since no kernel fits their use: {'; '.join(causes)}. "
            "Do that work on the weights beforehand, or override them with 'float' to accept it.",
            stacklevel=4,
        )


def _adds_to_activations(eqn: Equation) -> bool:
    """Returns whether `eqn` uses a weight as a bias or as a table of positions."""
    if eqn.name in VIEW_RULES:
        users = [user for var in eqn.outputs for user in var.users if user]
        return bool(users) and all(map(_adds_to_activations, users))
    is_added = eqn.name in ("add", "sub") and bool(eqn.varying)
    return is_added and not _multiplies_activations(eqn.output)


def _multiplies_activations(var: Var) -> bool:
    """Returns whether a tensor serves as a matrix, as a weight does with an adapter added to it."""
    return any(
        any(map(_multiplies_activations, user.outputs))
        if user.name in VIEW_RULES
        else user.name in PRODUCTS and len(user.varying) > 1
        for user in filter(None, var.users)
    )
