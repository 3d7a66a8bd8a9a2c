"""Proves that an index which is computed from the counter of a loop stays within its axis."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import keeps_elements, number_in
from jaxquant._tracing.primitives import scan_counts
from jaxquant._tracing.probing import known_array, probe
from jaxquant._tracing.program import Equation, Var, inline


def counters_of(scan: Equation) -> dict[int, np.ndarray]:
    """Returns the value at each step of a scan's counters, by their positions among its operands.

    A counter is a known vector of integers that is scanned over, or a carried integer that starts
    at a known number and grows by a constant, like that of `fori_loop`.
    """
    whole, carried = scan_counts(scan)
    counters = {}
    for position, var in list(enumerate(scan.inputs))[whole:]:
        is_carried = position < whole + carried
        if var.varies or not jnp.issubdtype(var.dtype, jnp.signedinteger):
            continue
        if len(var.shape) != (0 if is_carried else 1) or (known := known_array(var)) is None:
            continue
        if not is_carried:
            counters[position] = known[::-1] if scan.params["reverse"] else known
        elif (increment := _increment(scan, position)) is not None:
            values = known + increment * np.arange(scan.params["length"])
            counters[position] = values.astype(var.dtype)
    return counters


def _increment(scan: Equation, position: int) -> int | None:
    """Returns the constant that each step adds to a carried operand, if that is all it does."""
    body, (whole, _) = scan.params["jaxpr"], scan_counts(scan)
    inputs = [Var(aval.shape, aval.dtype, varies=True) for aval in body.in_avals]
    eqn = inline(body, inputs)[1][position - whole].source
    if eqn is None or eqn.name != "add" or eqn.inputs[0] is not inputs[position]:
        return None
    number = number_in(eqn.inputs[1])
    return int(number) if number is not None and isinstance(scan.params["length"], int) else None


def is_in_range(index: int | Var, size: int, counters: Mapping[Var, np.ndarray]) -> bool:
    """Returns whether an index is known to be at least 0 and below `size` at every step."""
    if not isinstance(index, Var):
        return 0 <= index < size
    while index.source is not None and keeps_elements(index.source):
        index = index.source.inputs[0]
    steps = zip(*counters.values(), strict=True) if counters else [()]
    values = (probe(index, dict(zip(counters, step, strict=True))) for step in steps)
    return all(value is not None and 0 <= value.item() < size for value in values)
