"""Rebuilds control flow equations so that their bodies can take weight views as operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._tracing.primitives import scan_counts
from jaxquant._tracing.program import Equation
from jaxquant._weights.views import WeightView, decoded

# Runs a jaxpr on arrays and views, and returns arrays.
Run = Callable[[Any, Sequence[Any]], list[Any]]


def as_written(eqn: Equation, *operands: Any) -> Any:
    """Applies the equation's own primitive, after decoding any operands that are views."""
    params = eqn.primitive.get_bind_params(eqn.params)
    return eqn.primitive.bind(*map(decoded, operands), **params)


def _scan(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    """Rebuilds a scan. A stack of weights is indexed at each time step, and is not decoded."""
    params, (whole, carried) = eqn.params, scan_counts(eqn)
    constants, start, xs = operands[:whole], operands[whole:][:carried], operands[whole + carried :]
    stacks = {i: x for i, x in enumerate(xs) if isinstance(x, WeightView) and x.is_stacked(0)}

    def body(carry: list[Any], sliced: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        index, arrays = sliced
        slices = [stacks[i].take(0, index) if i in stacks else x for i, x in enumerate(arrays)]
        results = run(params["jaxpr"], [*constants, *carry, *slices])
        return results[:carried], results[carried:]

    indices = jnp.arange(params["length"], dtype=np.int32) if stacks else None
    arrays = [None if i in stacks else decoded(x) for i, x in enumerate(xs)]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = jax.lax.scan(body, list(map(decoded, start)), (indices, arrays), **options)
    return [*carry, *ys]


def _while(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    cond_end = eqn.params["cond_nconsts"]
    body_end = cond_end + eqn.params["body_nconsts"]

    def condition(carry: list[Any]) -> jax.Array:
        return run(eqn.params["cond_jaxpr"], [*operands[:cond_end], *carry])[0]

    def body(carry: list[Any]) -> list[Any]:
        results = run(eqn.params["body_jaxpr"], [*operands[cond_end:body_end], *carry])
        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return results
        # Under a `vmap` in the function, each example stops after its own number of iterations.
        running = condition(carry)
        return [
            jnp.where(jnp.expand_dims(running, range(running.ndim, new.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    start = list(map(decoded, operands[body_end:]))
    return jax.lax.while_loop(lambda carry: jnp.any(condition(carry)), body, start)


def _cond(run: Run, eqn: Equation, index: Any, *operands: Any) -> Any:
    if eqn.params.get("branches_platforms"):
        return None  # Such a branch may compile for its own platform alone.
    branches = [lambda jaxpr=jaxpr: run(jaxpr, operands) for jaxpr in eqn.params["branches"]]
    return jax.lax.switch(index, branches)


def _remat(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    return jax.checkpoint(
        lambda *given: run(eqn.params["jaxpr"], given),
        policy=eqn.params["policy"],
        prevent_cse=bool(np.any(eqn.params["prevent_cse"])),
    )(*operands)


def _custom_derivative(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    """Runs a call on the kernels, but takes its custom derivative on the decoded weights."""

    @jax.custom_jvp
    def call(*given: Any) -> list[Any]:
        return run(eqn.params["call_jaxpr"], given)

    @call.defjvp
    def derivative(given: Any, tangents: Any) -> Any:
        return call(*given), jax.jvp(lambda *xs: list(as_written(eqn, *xs)), given, tangents)[1]

    return call(*operands)


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    **dict.fromkeys(("checkpoint", "remat2"), _remat),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), _custom_derivative),
}
