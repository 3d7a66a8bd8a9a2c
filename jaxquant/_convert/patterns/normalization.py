"""Softmax, and the other normalizations, which stay in float."""

import numpy as np

from jaxquant._convert.nodes import Nodes
from jaxquant._tracing.primitives import ELEMENTWISE, REDUCTIONS, is_reshape, long_axes, paired_axes
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Step
from jaxquant._tracing.regions import Region, regions


def normalization(nodes: Nodes, step: Step) -> bool:
    """Takes a softmax. Leaves others in float, since 8 bits cannot hold their statistics."""

    def admits(step: Step) -> bool:
        moves = ("broadcast_in_dim", "transpose")
        return step.name in ELEMENTWISE | REDUCTIONS or step.name in moves or is_reshape(step)

    def reduces(region: Region) -> bool:
        return any(step.name in REDUCTIONS for step in region.steps)

    source = step.varying[0]
    found = [region for region in regions(source, admits)[::-1] if step in region.steps]
    whole = [region for region in found if reduces(region) and region.result.size == source.size]
    for region in whole:
        if _softmax(nodes, region):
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


def _softmax(nodes: Nodes, region: Region) -> bool:
    source = region.source
    x = np.random.default_rng(0).uniform(-8, 8, source.shape)
    y = probe(region.result, {source: x})
    moved = paired_axes(source, region.result)
    if moved is None or y is None or not (y > 0).all() or region.steps & nodes.taken:
        return False
    y = y.reshape(source.shape)
    for axis in long_axes(source):
        reals, logarithms = (a - a.mean(axis, keepdims=True) for a in (x, np.log(y)))
        beta = float(np.float32((reals * logarithms).sum() / (reals**2).sum()))
        if (
            beta > 1e-4
            and np.allclose(y.sum(axis), 1)
            and np.allclose(logarithms, beta * reals, atol=1e-4)
        ):
            layout = [group for group in nodes.layout(source) if group != (axis,)] + [(axis,)]
            logits = nodes.arrange(source, layout)
            layout = [tuple(moved[a] for a in group) for group in layout]
            nodes.give(region.result, layout, "softmax", [logits], beta=beta)
            nodes.taken |= region.steps
            return True
    return False
