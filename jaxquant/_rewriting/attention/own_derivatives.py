"""Inlines JAX's own softmax and logsumexp, which some versions wrap in a custom derivative."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxquant._rewriting.program import Program, copying
from jaxquant._tracing.program import Equation, inline


@contextlib.contextmanager
def opened(program: Program) -> Iterator[None]:
    """Inlines JAX's softmax calls, and afterwards restores those that were not replaced."""
    edits, calls = {}, {}
    for call in filter(_is_softmax_of_jax, program.eqns):
        eqns, (result,) = inline(call.params["call_jaxpr"], call.inputs)
        copy = copying(result, call.output)
        edits[call], calls[copy] = [*eqns, copy], [call]
    program.replace(edits)
    yield
    program.replace(calls)


def _is_softmax_of_jax(eqn: Equation) -> bool:
    """Returns whether `eqn` calls JAX's own softmax or logsumexp.

    A user's function does not count, since its custom derivative may not be the true one.
    """
    if eqn.name != "custom_jvp_call" or len(eqn.outputs) != 1:
        return False
    body = eqn.params["call_jaxpr"]
    source = getattr(body, "jaxpr", body).debug_info
    is_of_jax = Path(source.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    return is_of_jax and any(name in source.func_name for name in ("softmax", "logsumexp"))
