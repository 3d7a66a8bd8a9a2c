"""Computes the sines and cosines of rotary embeddings once, and not for each head and layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import Program, calling, like
from jaxquant._rewriting.writes.spellings import is_writable
from jaxquant._tracing.primitives import ELEMENTWISE, RESHAPES
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops._movement.write_windows import write_windows

_MAX_DISTANCE = 6  # in equations, from a sine to what repeats it


def store_angles(program: Program) -> None:
    """Stores the sines and cosines that are later broadcast, so that XLA cannot recompute them."""
    edits: dict[Equation, list[Equation]] = {}
    for eqn in program.eqns:
        if eqn.name in ("sin", "cos") and is_writable(var := eqn.output) and _is_repeated(var):
            eqn.outputs = [like(var)]
            edits[eqn] = [eqn, calling("stored", _stored, eqn.outputs, var)]
    program.replace(edits)


def _is_repeated(var: Var, distance: int = _MAX_DISTANCE) -> bool:
    """Returns whether a tensor is broadcast to a larger one within `distance` equations."""
    kinds = {*ELEMENTWISE, *RESHAPES, "concatenate", "transpose"}
    users = (eqn for eqn in var.users if eqn and eqn.name in kinds and distance > 0)
    return any(
        eqn.output.size > var.size or _is_repeated(eqn.output, distance - 1) for eqn in users
    )


def _stored(x: Any) -> jax.Array:
    """Returns `x` through a write of no windows. XLA would fuse across a mere barrier."""
    starts = jnp.zeros((0, x.ndim), np.int32)
    return write_windows(x, jnp.zeros((0, *x.shape), x.dtype), starts, clips=False)
