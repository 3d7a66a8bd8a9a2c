"""This module matches a softmax whose attention mask selects the logits or is added to them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.match.builder import Nodes, stand_in
from jaxquant._convert.match.patterns import plain
from jaxquant._convert.match.patterns.masks.fill_values import LEAST_FILL
from jaxquant._convert.match.patterns.movement import place_view
from jaxquant._convert.match.patterns.softmax import Softmax, find_softmax, give_softmax
from jaxquant._tracing.deriving import derive, replayed
from jaxquant._tracing.primitives import is_affine, is_reshape, long_axes, moved_axes
from jaxquant._tracing.probing import known_array, known_number, probe
from jaxquant._tracing.program import Equation, Var, equations_to
from jaxquant._tracing.regions import regions
from jaxquant._tracing.routine import operands_of
from jaxquant.ops._rows.by_floats import MASKED


class _Link(NamedTuple):
    """An equation on the path from the logits to their softmax."""

    eqn: Equation
    role: str  # "view", "gain", "add" or "select"
    other: Any = None  # the gain, the addend, or the condition of a select
    is_inverse: bool = False  # it subtracts, or it keeps the logits where `other` is false


def _link(nodes: Nodes, eqn: Equation | None, x: Var) -> _Link | None:
    """Returns `eqn` as a link if it rearranges, scales, adds to or masks the logits `x`."""
    if eqn is None or eqn.inputs.count(x) != 1 or eqn.output.size != x.size:
        return None
    if eqn.name == "transpose" or is_reshape(eqn):
        return _Link(eqn, "view")
    others = [var for var in eqn.inputs if var is not x]
    if not others or not all(nodes.is_unquantized(var) for var in others) or not x.is_float:
        return None
    if eqn.name in ("mul", "div") and is_affine(eqn) and (gain := known_number(others[0]) or 0) > 0:
        return _Link(eqn, "gain", gain if eqn.name == "mul" else 1 / gain)
    if eqn.name == "add" or (eqn.name == "sub" and eqn.inputs[0] is x):
        return _Link(eqn, "add", others[0], eqn.name == "sub")
    is_selection = eqn.name == "select_n" and plain.is_simple(eqn)
    if is_selection and (known_number(others[1]) or 0) <= -LEAST_FILL:
        return _Link(eqn, "select", others[0], eqn.inputs[1] is x)
    return None


def _has_fill(constant: Var) -> bool:
    values = known_array(constant) if constant.is_float else None
    return values is not None and bool((abs(values.astype(np.float32)) >= LEAST_FILL).any())


def _is_mask(nodes: Nodes, link: _Link) -> bool:
    if link.role != "add":
        return link.role == "select"
    if not link.other.varies:
        return _has_fill(link.other)
    eqns = equations_to([link.other], lambda var: not var.varies)
    takes_log = any(e.name == "log" for e in eqns)
    if nodes.options.mask_inputs or nodes.from_inputs[link.other] or takes_log:
        return True
    return any(_has_fill(var) for var in operands_of(eqns) if not var.varies)


def _path_to_softmax(nodes: Nodes, eqn: Equation, x: Var) -> tuple[list[_Link], Softmax] | None:
    """Returns the links from `x` through `eqn` to a masked softmax, and that softmax."""
    if path := _where_softmax(nodes, eqn, x):
        return [path[0]], path[1]
    links: list[_Link] = []
    after: Equation | None = eqn
    while link := _link(nodes, after, x):
        links.append(link)
        x, after = link.eqn.output, link.eqn.output.sole_user
    users = list(filter(None, x.users)) if links else []
    may_end = any(user.name in ("reduce_max", "exp") for user in users)
    is_masked = may_end and any(_is_mask(nodes, link) for link in links)
    if is_masked and (found := find_softmax(nodes, x)):
        return links, found
    path = next(filter(None, (_where_softmax(nodes, user, x) for user in users)), None)
    return path and ([*links, path[0]], path[1])


def find_added_masks(nodes: Nodes, eqns: Sequence[Equation]) -> None:
    """Notes the constant attention masks, so that no layer folds them into its bias."""
    for eqn in eqns:
        if eqn.name in ("add", "sub") and is_affine(eqn):
            path = _path_to_softmax(nodes, eqn, eqn.varying[0])
            if path and _is_mask(nodes, path[0][0]):
                nodes.added_masks.add(eqn)


def may_be_added_mask(x: jax.Array) -> bool:
    """Returns whether an input looks like an additive mask: all zero, or some hugely negative."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return not np.asarray(x).any() or np.asarray(x).min() <= -LEAST_FILL


def masked_softmax(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in ("add", "sub", "mul", "div", "select_n"):
        return False
    for x in eqn.varying:
        is_available = x.is_float and (nodes.is_placed(x) or nodes.from_inputs.get(x))
        if is_available and (path := _path_to_softmax(nodes, eqn, x)):
            _add_softmax(nodes, x, *path)
            return True
    return False


def _add_softmax(nodes: Nodes, logits: Var, links: Sequence[_Link], softmax: Softmax) -> None:
    """Adds a softmax node, with the links' gains in its beta and their masks as one addend."""
    gain, addend = softmax.beta, derive(lambda: jnp.zeros(logits.shape, np.float32))
    zeros = addend
    for eqn, role, other, is_inverse in links:
        if role == "view":
            place_view(nodes, logits, logits := stand_in(eqn.output.shape), moved_axes(eqn))
            if eqn.name != "convert_element_type":
                viewed = replayed([eqn], {eqn.inputs[0]: addend})[eqn.output]
                addend, zeros = viewed, viewed if addend is zeros else zeros
        elif role == "gain":
            gain *= other
            addend = addend if addend is zeros else _times(addend, other)
        else:
            mask = functools.partial(_masked, role, is_inverse, addend is zeros)
            addend = derive(mask, addend, other)
    nodes.taken |= {link.eqn for link in links}
    others = [link.other for link in links if isinstance(link.other, Var)]
    node, layout = give_softmax(nodes, softmax._replace(beta=float(np.float32(gain))), logits)
    addend = _times(addend, softmax.beta)
    node.inputs = [*node.inputs, plain.unrounded(nodes, addend, layout, others)]


def _times(addend: Var, gain: float) -> Var:
    return addend if gain == 1 else derive(lambda x: x * np.float32(gain), addend)


def _masked(role: str, is_inverse: bool, is_first: bool, addend: Any, other: Any) -> Any:
    """Returns `addend` with one more mask applied. With `is_first`, `addend` is all zeros."""
    other = jnp.broadcast_to(other, addend.shape)
    if role == "select":
        fill = np.float32(MASKED)
        return jnp.where(other, fill, addend) if is_inverse else jnp.where(other, addend, fill)
    term = -other.astype(np.float32) if is_inverse else other.astype(np.float32)
    return term if is_first else addend + term


_WHERE_PRIMITIVES = {"broadcast_in_dim", "div", "exp", "max", "select_n", "sub"}
_WHERE_PRIMITIVES |= {"reduce_max", "reduce_sum", "stop_gradient"}


def _where_softmax(nodes: Nodes, eqn: Equation, x: Var) -> tuple[_Link, Softmax] | None:
    """Matches `jax.nn.softmax(x, where=mask)`, which applies the mask at several stages."""

    def admits(eqn: Equation) -> bool:
        is_clamp = eqn.name == "max" and -np.inf not in map(known_number, eqn.inputs)
        return eqn.name in _WHERE_PRIMITIVES and not is_clamp

    link = _link(nodes, eqn, x)
    if link is None or link.role != "select" or link.is_inverse:
        return None
    mask = link.other
    while mask.source is not None and mask.source.name == "broadcast_in_dim":
        mask = mask.source.inputs[0]
    for region in regions(x, admits, lambda var: var.dtype == bool and nodes.is_unquantized(var)):
        if region.result.shape != x.shape or region.result.source.name != "div":  # type: ignore[union-attr]
            continue
        rng = np.random.default_rng(0)
        values = {x: rng.uniform(-8, 8, x.shape), mask: rng.random(mask.shape) < 0.7}
        found, kept = probe(region.result, values), probe(link.other, values)
        for axis in long_axes(x) if found is not None and kept is not None else ():
            terms = np.exp(values[x]) * kept
            totals = np.broadcast_to(terms.sum(axis, keepdims=True), x.shape)
            if totals.any() and np.allclose((found * totals)[totals > 0], terms[totals > 0]):
                return link, Softmax(region, axis, 1.0, False)
    return None
