"""Steps that normalize a value by its own statistics."""

from jaxquant._convert.patterns.layer_norm import layer_norm
from jaxquant._convert.patterns.softmax import softmax, whole_regions
from jaxquant._convert.placing import Nodes
from jaxquant._tracing.primitives import REDUCTIONS, works_along_rows
from jaxquant._tracing.program import Step
from jaxquant._tracing.regions import regions


def normalization(nodes: Nodes, step: Step) -> bool:
    """Leaves those that have no kind in float, since 8 bits cannot hold their statistics."""
    source = step.varying[0]
    whole = [region for region in whole_regions(source) if step in region.steps]
    if any(softmax(nodes, region) for region in whole):
        return True
    if not nodes.reading.first_kinds:
        if any(softmax(nodes, region, "log_softmax") for region in whole):
            return True
        if any(layer_norm(nodes, region) for region in reversed(whole)):
            return True
    for region in whole:
        entries = region.steps.intersection(source.users)
        starts_later = any(
            entries <= prefix.steps and not any(s.name in REDUCTIONS for s in prefix.steps)
            for prefix in regions(source, works_along_rows)
        )
        if not starts_later and any(map(_is_delicate, region.steps)):
            nodes.reasons[step] = "normalization"
            return True
    return False


def _is_delicate(step: Step) -> bool:
    is_quotient = step.name == "div" and step.inputs[1].varies
    return is_quotient or step.name in ("sqrt", "rsqrt", "log", "pow")
