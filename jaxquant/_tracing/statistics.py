"""Tells the running variance of a batch normalization from the weights that are learned."""

from jaxquant._tracing.primitives import is_reshape
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Step, Var


def inverts_variance(step: Step) -> bool:
    """Whether it takes the root in `1 / sqrt(variance + epsilon)`, of a variance that is stored.

    Weight normalization divides by a root too, but of a sum that it computes.
    """
    is_power = step.name == "pow" and known_number(step.inputs[1]) == -0.5
    is_inverse = is_power or step.name == "rsqrt" or (step.name == "sqrt" and _divides(step.output))
    return is_inverse and _is_stored(step.inputs[0])


def _is_view(step: Step) -> bool:
    return is_reshape(step) or step.name in ("broadcast_in_dim", "slice", "dynamic_slice")


def _is_stored(var: Var) -> bool:
    while (step := var.source) is not None:
        # An epsilon, or a correction for the first steps, may be a weight too, but is a scalar.
        weights = [v for v in step.inputs if v.weight is not None and (v.shape or not var.shape)]
        if len(weights) != 1 or not (step.name in ("add", "max", "mul", "div") or _is_view(step)):
            return False
        var = weights[0]
    return var.weight is not None


def _divides(var: Var) -> bool:
    return all(
        step is not None
        and (
            (step.name == "div" and step.inputs[1] is var)
            or (step.name == "integer_pow" and step.params["y"] == -1)
            or (_is_view(step) and _divides(step.output))
        )
        for step in var.users
    )
