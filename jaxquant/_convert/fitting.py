"""Finds the plan that some scales were made for, by this release or by the first."""

import dataclasses
import warnings
from typing import Any

from jaxquant._convert.nodes import Reading
from jaxquant._convert.patterns.activations import TOLERANCE
from jaxquant._convert.plan import Plan, analyse, refuse_floats, unmatched
from jaxquant._convert.rounding import with_rounding
from jaxquant._convert.scales import READINGS, Scales, float_key, keys_of, misfits
from jaxquant._convert.smoothing import with_smoothing
from jaxquant._convert.widths import with_signed_pixels, with_widths
from jaxquant._graph.kind import MICRO, REFERENCE
from jaxquant._tracing.examples import Example
from jaxquant._types.qparams import QParams
from jaxquant.ops._activations import spanning

FIRST_RELEASE = Reading(first_kinds=True, first_release=True)


def finished(plan: Plan, scales: Scales, target: str = REFERENCE) -> Plan:
    """The plan with a node for each layer of the model."""
    plan = with_widths(with_rounding(with_smoothing(plan, scales), scales), scales)
    plan = with_signed_pixels(plan) if target == MICRO else plan
    for node in plan.nodes:
        node.target = target
        if target == MICRO and node.is_silu and not node.runs_in_float:
            node.kind, node.options, node.constants = "silu", {}, None
    return plan


def fitted(
    example: Example, x: Any, scales: Scales, strict: bool, target: str
) -> tuple[Plan, Scales]:
    """The finished plan, and the scales under its names."""
    plan = analyse(example, x, Reading(*(key in scales for key in READINGS)))
    if problems := misfits(plan, scales):
        if strict:
            refuse_floats(unmatched(plan))
        plan = analyse(example, x, FIRST_RELEASE)
        scales = _renamed(plan, scales)
        if misfits(plan, scales):
            raise ValueError(
                f"scales must be made for this function, but they {'; and '.join(problems)}"
            )
    if strict:
        refuse_floats(unmatched(plan))
    if names := [node.name for node in plan.nodes if node.slack > TOLERANCE]:
        warnings.warn(
            f"scales come from a release that mistook the activation of {', '.join(names)} for a "
            "simpler one, so the model differs from fn; calibrate again",
            stacklevel=3,
        )
    return finished(plan, scales, target), scales


def _renamed(plan: Plan, scales: Scales) -> Scales:
    """Scales of the first release under today's names. Empty if they are not for this plan."""
    found: dict[str, QParams] = {}
    results: dict[str, Any] = {}
    left = dict(scales)
    for node in plan.nodes:
        first = dataclasses.replace(node, name=node.first_name or "", is_exact=False)
        if node.kind == "float" and first.name.startswith("softmax_"):
            first.kind = "softmax"
        keys = keys_of(first, {float_key(first)} & scales.keys())
        if not all(key in left for key in keys):
            return {}
        own: list[Any] = [left.pop(key) for key in keys]
        source = next(filter(None, (results[source.name] for source in node.inputs)), None)
        if not own and source and isinstance(fixed_range := first.record.result_params, tuple):
            own = [spanning(source.qtype, *fixed_range)]
        results[node.name], *_ = own = own or [source]
        marks = [float_key(node)] * (float_key(first) in keys)
        found.update(zip(keys_of(node, marks), own, strict=False))
    return {} if left else found
