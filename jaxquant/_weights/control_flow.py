"""Rebuilds control flow equations so that their bodies can take weight views as operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant._runtime.sharding import explicit_mesh
from jaxquant._tracing.primitives import scan_counts
from jaxquant._tracing.program import Equation
from jaxquant._weights.caches.rules import has_caches, quantized_like
from jaxquant._weights.views.base import Shards, View, enter_shards, weight_views
from jaxquant._weights.views.trained import as_array, floats_in, view_in, with_floats
from jaxquant.ops.formats.quantized_cache import decoded

# The interpreter's `run`, which evaluates a jaxpr on arrays, views and quantized caches.
Run = Callable[..., list[Any]]


def decoded_for(eqn: Equation, index: int, value: Any) -> Any:
    """Returns an operand of `eqn` as an array, decoding it if it is a view or a cache."""
    return decoded(without_views(eqn, index, value))


def without_views(eqn: Equation, index: int, value: Any) -> Any:
    """Returns an operand of `eqn` as an array, or as the quantized cache that it is."""
    if isinstance(view_in(value), View):
        for view in weight_views(value):
            view.note(eqn, is_decoded=True)
    return as_array(value, eqn.inputs[index])


def as_written(eqn: Equation, *operands: Any) -> Any:
    """Applies the equation's own primitive, after decoding any operands that are views."""
    arrays = (decoded_for(eqn, index, operand) for index, operand in enumerate(operands))
    return eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))


def _scan(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    """Rebuilds a scan. A stack of weights is indexed at each time step, and is not decoded."""
    params, (whole, carried) = eqn.params, scan_counts(eqn)
    constants, start, xs = operands[:whole], operands[whole:][:carried], operands[whole + carried :]
    views = enumerate(map(view_in, xs))
    stacks = {i: x for i, x in views if isinstance(x, View) and x.is_stacked(0)}

    def body(carry: list[Any], sliced: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        index, arrays = sliced
        slices = [
            with_floats(stacks[i].take(0, index), x) if i in stacks else x
            for i, x in enumerate(arrays)
        ]
        results = run(params["jaxpr"], [*constants, *carry, *slices], scan=eqn)
        return quantized_like(carry, results[:carried]), results[carried:]

    indices = jnp.arange(params["length"], dtype=np.int32) if stacks else None
    arrays = [
        floats_in(x) if i in stacks else without_views(eqn, whole + carried + i, x)
        for i, x in enumerate(xs)
    ]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    first = [without_views(eqn, whole + i, x) for i, x in enumerate(start)]
    carry, ys = jax.lax.scan(body, first, (indices, arrays), **options)
    return [*carry, *ys]


def _while(run: Run, eqn: Equation, *operands: Any) -> list[Any]:
    cond_end = eqn.params["cond_nconsts"]
    body_end = cond_end + eqn.params["body_nconsts"]

    def condition(carry: list[Any]) -> jax.Array:
        return run(eqn.params["cond_jaxpr"], [*operands[:cond_end], *carry])[0]

    def body(carry: list[Any]) -> list[Any]:
        results = quantized_like(
            carry, run(eqn.params["body_jaxpr"], [*operands[cond_end:body_end], *carry])
        )
        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return results
        # Under a `vmap` in the function, each example stops after its own number of iterations.
        running = condition(carry)
        return jax.tree.map(
            lambda new, old: jnp.where(
                jnp.expand_dims(running, range(running.ndim, new.ndim)), new, old
            ),
            results,
            carry,
        )

    start = [without_views(eqn, i, operands[i]) for i in range(body_end, len(operands))]
    return jax.lax.while_loop(lambda carry: jnp.any(condition(carry)), body, start)


def _cond(run: Run, eqn: Equation, index: Any, *operands: Any) -> Any:
    if eqn.params.get("branches_platforms"):
        return None  # Such a branch may compile for its own platform alone.
    branches = [lambda jaxpr=jaxpr: run(jaxpr, operands) for jaxpr in eqn.params["branches"]]
    if not has_caches(operands):
        return jax.lax.switch(index, branches)
    # A result that is a quantized cache in one branch must be so in all.
    each = zip(*map(jax.eval_shape, branches), strict=True)
    templates = [max(found, key=lambda x: has_caches([x])) for found in each]
    return jax.lax.switch(
        index, [lambda own=own: quantized_like(templates, own()) for own in branches]
    )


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
        return list(map(decoded, run(eqn.params["call_jaxpr"], given)))

    @call.defjvp
    def derivative(given: Any, tangents: Any) -> Any:
        return call(*given), jax.jvp(lambda *xs: list(as_written(eqn, *xs)), given, tangents)[1]

    return call(*map(decoded, operands))


def _shard_map(run: Run, eqn: Equation, *operands: Any) -> Any:
    """Rebuilds a `shard_map`, in which each device gets the view of its own shard."""
    params = eqn.params

    def enter(index: int, value: Any, spec: PartitionSpec) -> Shards:
        view = view_in(value)
        if not isinstance(view, View):
            return Shards(value, spec, lambda local: local)
        if (shards := enter_shards(view, spec, params["mesh"])) is None:
            return enter(index, decoded_for(eqn, index, value), spec)
        arrays = shards.arrays
        if explicit_mesh([eqn.inputs[index].aval]) is not None:
            arrays = jax.reshard(arrays, shards.specs)
        return Shards(
            (arrays, floats_in(value)),
            (shards.specs, spec),
            lambda local: with_floats(shards.as_local(local[0]), local[1]),
        )

    entered = list(map(enter, range(len(operands)), operands, params["in_specs"]))

    def body(*shards: Any) -> list[Any]:
        return run(params["jaxpr"], [x.as_local(y) for x, y in zip(entered, shards, strict=True)])

    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(x.specs for x in entered),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return jax.jit(mapped)(*(x.arrays for x in entered))


CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    **dict.fromkeys(("checkpoint", "remat2"), _remat),
    **dict.fromkeys(CUSTOM_DERIVATIVES, _custom_derivative),
}
