"""Steps that normalize a value by its own statistics."""

from jaxquant._convert.nodes import Nodes
from jaxquant._convert.patterns.softmax import softmax
from jaxquant._tracing.primitives import REDUCTIONS, works_along_rows
from jaxquant._tracing.program import Step
from jaxquant._tracing.regions import Region, regions


def normalization(nodes: Nodes, step: Step) -> bool:
    """Takes a softmax. Leaves others in float, since 8 bits cannot hold their statistics."""

    def reduces(region: Region) -> bool:
        return any(step.name in REDUCTIONS for step in region.steps)

    source = step.varying[0]
    found = [region for region in regions(source, works_along_rows)[::-1] if step in region.steps]
    whole = [region for region in found if reduces(region) and region.result.size == source.size]
    if any(softmax(nodes, region) for region in whole):
        return True
    for region in whole:
        entries = region.steps.intersection(source.users)
        starts_later = any(not reduces(prefix) and entries <= prefix.steps for prefix in found)
        if not starts_later and any(map(_is_delicate, region.steps)):
            nodes.reasons[step] = "normalization"
            return True
    return False


def _is_delicate(step: Step) -> bool:
    is_quotient = step.name == "div" and step.inputs[1].varies
    return is_quotient or step.name in ("sqrt", "rsqrt", "log", "pow")
