"""Tells the running variance of a batch normalization from the weights that are learned."""

from jaxquant._tracing.primitives import is_reshape
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var


def inverts_variance(eqn: Equation) -> bool:
    """Returns whether `eqn` takes the root in `1 / sqrt(variance + eps)` of a stored variance.

    Weight normalization divides by a root too, but of a sum that it computes.
    """
    is_power = eqn.name == "pow" and known_number(eqn.inputs[1]) == -0.5
    is_inverse = (
        is_power or eqn.name == "rsqrt" or (eqn.name == "sqrt" and _only_divides(eqn.output))
    )
    return is_inverse and _is_stored(eqn.inputs[0])


def _rearranges(eqn: Equation) -> bool:
    return is_reshape(eqn) or eqn.name in ("broadcast_in_dim", "slice", "dynamic_slice")


def _is_stored(var: Var) -> bool:
    """Returns whether `var` is one weight, at most reshaped, sliced or adjusted by constants."""
    while (eqn := var.source) is not None:
        # An epsilon, or a correction for early training steps, may be a weight too, but a scalar.
        weights = [v for v in eqn.inputs if v.weight is not None and (v.shape or not var.shape)]
        if len(weights) != 1 or not (eqn.name in ("add", "max", "mul", "div") or _rearranges(eqn)):
            return False
        var = weights[0]
    return var.weight is not None


def _only_divides(var: Var) -> bool:
    return all(
        eqn is not None
        and (
            (eqn.name == "div" and eqn.inputs[1] is var)
            or (eqn.name == "integer_pow" and eqn.params["y"] == -1)
            or (_rearranges(eqn) and _only_divides(eqn.output))
        )
        for eqn in var.users
    )
