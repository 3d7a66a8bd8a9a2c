"""Checks on traced values that `checkify` reports, and that cost nothing without it.

`checkify.debug_check` declares a side effect, which takes `jit` off its fast dispatch path and
which `jax.export` cannot serialize. This copy of its primitive declares none, so it is dead code.
"""

import functools
import sys
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

_assertion = Primitive("jaxquant_assert")
_assertion.multiple_results = True
_assertion.def_impl(lambda *operands, **options: [])
_assertion.def_abstract_eval(lambda *avals, **options: [])
mlir.register_lowering(_assertion, lambda ctx, *operands, **options: [])
batching.primitive_batchers[_assertion] = lambda operands, axes, **options: (
    _assertion.bind(operands[0].any(), *operands[1:], **options),
    [],
)

# `error_checks` is private, but checkify has no public way to give a primitive a rule.
# Should this table go, checkify will pass over the assertions and nothing else will change.
_checkify_rules = getattr(sys.modules[checkify.checkify.__module__], "error_checks", {})


def report_to_checkify(holds: jax.Array, message: str) -> None:
    """Under `checkify`, fails with `message` unless all of `holds` is true."""
    holds = holds.all()
    jaxpr_as_fun(_check(jax.typeof(holds), message))(holds)


@functools.lru_cache(maxsize=256)
def _check(aval: Any, message: str) -> Any:
    """Traces `checkify.debug_check`, and swaps its primitive for the one without a side effect."""
    check = jax.make_jaxpr(lambda ok: checkify.debug_check(ok, message))(aval)
    last = check.eqns[-1]
    if last.primitive in _checkify_rules:
        _checkify_rules[_assertion] = _checkify_rules[last.primitive]
    check.eqns[-1] = last.replace(primitive=_assertion)
    return check
