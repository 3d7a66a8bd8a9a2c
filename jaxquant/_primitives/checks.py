"""Checks on values: at once where they are concrete, and through `checkify` where traced."""

import functools
from collections.abc import Callable

import jax

from jaxquant._runtime.assertion import report_to_checkify
from jaxquant._types.arguments import AnyArray, Rule, as_numbers, require_instance
from jaxquant._types.qarray import QArray, check_structure
from jaxquant._types.qparams import SCALE_RULE, QParams
from jaxquant._types.qtype import zero_point_rule

# A jitted function for each message, so that a check is traced only once for each shape.
# Tracing it in every call would take as long as tracing the operator.
_reporters: dict[str, Callable[[AnyArray], None]] = {}


def check(rule: Rule, array: AnyArray) -> None:
    """Enforces `rule` at once if `array` is concrete, and through `checkify` if it is traced."""
    rule.enforce(array)
    if isinstance(array, jax.core.Tracer):
        message = f"jaxquant: {rule.name} must be {rule.must_be}"
        if message not in _reporters:
            _reporters[message] = jax.jit(lambda x: report_to_checkify(rule.holds(x), message))
        _reporters[message](array)


def check_params(name: str, params: QParams) -> None:
    """Checks `params` again, since an optimizer or `jax.tree.map` bypasses its constructor."""
    require_instance(name, params, QParams)
    check(SCALE_RULE, as_numbers("scale", params.scale))
    check(zero_point_rule(params.qtype), as_numbers("zero_point", params.zero_point))


def check_qarray(name: str, q: QArray) -> None:
    check_structure(name, q)
    check(SCALE_RULE, q.scale)
    check(zero_point_rule(q.qtype), q.zero_point)


def staged(*static_argnames: str) -> functools.partial:
    """Returns an inlining `jit`, for the part of a public function that follows its checks.

    An eager call is then one dispatch, and a traced one adds no `jit` equation to the jaxpr.
    """
    return functools.partial(jax.jit, static_argnames=static_argnames, inline=True)
