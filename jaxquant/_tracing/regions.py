"""Sets of steps that lead from one value to one other."""

from collections.abc import Callable
from typing import NamedTuple

from jaxquant._tracing.program import Step, Var

# Bounds the search, which is quadratic. No activation or normalization comes close.
_MAX_STEPS = 200


class Region(NamedTuple):
    source: Var
    steps: frozenset[Step]
    result: Var

    def constants(self) -> list[Var]:
        ordered = sorted(self.steps, key=lambda step: step.index)
        return list(dict.fromkeys(v for step in ordered for v in step.inputs if not v.varies))


def regions(
    source: Var, admits: Callable[[Step], bool], is_aside: Callable[[Var], bool] = lambda _: False
) -> list[Region]:
    """Those that give only their result, and read only `source` or what is aside. Largest first."""
    needs: dict[Var, frozenset[Step]] = {source: frozenset()}
    pending = [source]
    while pending and len(needs) < _MAX_STEPS:
        for step in filter(None, pending.pop().users):
            read = [var for var in step.varying if var in needs or not is_aside(var)]
            if step.output not in needs and all(var in needs for var in read) and admits(step):
                needs[step.output] = frozenset([step]).union(*(needs[var] for var in read))
                pending.append(step.output)
    found = [
        Region(source, steps, result)
        for result, steps in needs.items()
        if result is not source
        and result.is_float
        and all(steps.issuperset(step.output.users) for step in steps - {result.source})
    ]
    return sorted(found, key=lambda region: -len(region.steps))
