"""Finds regions: sets of equations that lead from one tensor to one other."""

from collections.abc import Callable
from typing import NamedTuple

from jaxquant._tracing.program import Equation, Var

# Bounds the search, which is quadratic. No activation or normalization comes close.
_MAX_EQUATIONS = 200


class Region(NamedTuple):
    """Equations that compute `result` from `source`."""

    source: Var
    eqns: frozenset[Equation]
    result: Var

    def constants(self) -> list[Var]:
        ordered = sorted(self.eqns, key=lambda eqn: eqn.index)
        return list(dict.fromkeys(v for eqn in ordered for v in eqn.inputs if not v.varies))


def regions(
    source: Var,
    admits: Callable[[Equation], bool],
    may_read: Callable[[Var], bool] = lambda _: False,
) -> list[Region]:
    """Returns the regions from `source` whose equations `admits` accepts, the largest first.

    Only a region's result is used outside it. Of the varying tensors outside it, it reads only
    `source` and those that `may_read` accepts.
    """
    needs: dict[Var, frozenset[Equation]] = {source: frozenset()}
    pending = [source]
    while pending and len(needs) < _MAX_EQUATIONS:
        for eqn in filter(None, pending.pop().users):
            read = [var for var in eqn.varying if var in needs or not may_read(var)]
            if eqn.output not in needs and all(var in needs for var in read) and admits(eqn):
                needs[eqn.output] = frozenset([eqn]).union(*(needs[var] for var in read))
                pending.append(eqn.output)
    found = [
        Region(source, eqns, result)
        for result, eqns in needs.items()
        if result is not source
        and result.is_float
        and all(eqns.issuperset(eqn.output.users) for eqn in eqns - {result.source})
    ]
    return sorted(found, key=lambda region: -len(region.eqns))
