"""This module makes plain layers, which compute on ids and masks without quantizing them.

They are made only when a layer reads them, and leave out axes that are only broadcast.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import RoundingMethod

from jaxquant._convert.match.builder import (
    Layout,
    Nodes,
    laid_out,
    plain_layout,
    shape_in,
    stand_in,
)
from jaxquant._convert.match.patterns import movement
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import (
    COMPARISONS,
    COPIES,
    ELEMENTWISE,
    RESHAPES,
    long_axes,
    paired_axes,
    transposes_too,
)
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var, equations_to

# For each primitive, the operation of a "plain" layer and the NumPy dtype kinds that it takes.
_OPERATIONS = {
    **{name: (name, "f") for name in ("floor", "round", "sqrt", "rsqrt", "log")},
    **{"add": ("add", "if"), "sub": ("subtract", "if"), "mul": ("multiply", "if")},
    **{"div": ("divide", "f"), "neg": ("negative", "if"), "abs": ("abs", "if")},
    **{"max": ("maximum", "if"), "min": ("minimum", "if"), "select_n": ("where", "bif")},
    **{"eq": ("equal", "bif"), "ne": ("not_equal", "bif"), "lt": ("less", "if")},
    **{"le": ("less_equal", "if"), "gt": ("greater", "if"), "ge": ("greater_equal", "if")},
    **{name: (f"logical_{name}", "b") for name in ("and", "or", "not")},
    **{f"reduce_{name}": (name, "if") for name in ("sum", "max", "min")},
    **{"reduce_and": ("all", "b"), "reduce_or": ("any", "b"), "cumsum": ("cumsum", "if")},
}
_VIEWS = {*RESHAPES, *COPIES, "stop_gradient", "transpose"}


def _plain_dtype(var: Var) -> np.dtype:
    return np.dtype(np.float32 if var.is_float else bool if var.dtype == bool else np.int32)


def _wraps_index(eqn: Equation) -> bool:
    """Returns whether `eqn` is the sum in `where(x < 0, x + size, x)`, which cannot overflow."""
    select, x = eqn.output.sole_user, eqn.inputs[0]
    test = select.inputs[0].source if select is not None and select.name == "select_n" else None
    if eqn.name != "add" or test is None or test.name != "lt" or test.inputs[0] is not x:
        return False
    selects_sum = select is not None and select.inputs[-1] is eqn.output
    return selects_sum and known_number(test.inputs[1]) == 0 < (known_number(eqn.inputs[1]) or 0)


def is_simple(eqn: Equation) -> bool:
    """Returns whether a plain layer can compute the equation, in bool, int32 or float32."""
    name = eqn.name
    for var in eqn.inputs + eqn.outputs:
        is_integral = not var.is_float and not var.is_key and var.dtype.kind in "biu"
        if not var.size or not (var.is_float or (is_integral and var.dtype.itemsize <= 4)):
            return False
    if name in (*_VIEWS, "concatenate", "rev"):
        return not transposes_too(eqn)
    if name in ("slice", "dynamic_slice", "pad"):
        return (movement.widths_of if name == "pad" else movement.kept_by)(eqn) is not None
    x, result = eqn.inputs[-1], eqn.output
    # Narrower integers would wrap around, and so would the greatest uint32 values in int32.
    is_narrow = not result.is_float and result.dtype != _plain_dtype(result)
    if is_narrow and name != "select_n" and not _wraps_index(eqn):
        return False
    if x.dtype == np.uint32 and (name in COMPARISONS or result.is_float):
        return False
    if name == "select_n" and (len(eqn.inputs) != 3 or eqn.inputs[0].dtype != bool):
        return False
    rounds_away = eqn.params.get("rounding_method") == RoundingMethod.AWAY_FROM_ZERO
    if eqn.params.get("reverse") or rounds_away:
        return False
    _, dtype_kinds = _OPERATIONS.get(name, ("", ""))
    return name == "convert_element_type" or _plain_dtype(x).kind in dtype_kinds


def find_input_values(nodes: Nodes, eqns: Iterable[Equation]) -> None:
    """Fills `nodes.from_inputs`. The result of an argmax or argmin counts as an input."""
    from_inputs = nodes.from_inputs
    for eqn in eqns:
        if not eqn.varying or eqn in nodes.taken:
            continue
        if eqn.name in ("argmax", "argmin"):
            from_inputs[eqn.output] = True
        elif all(var in from_inputs for var in eqn.varying) and is_simple(eqn):
            reads_integers = any(from_inputs[x] for x in eqn.varying)
            from_inputs[eqn.output] = not eqn.output.is_float or reads_integers


def place_plain(nodes: Nodes, var: Var, through: Container[Equation] = ()) -> bool:
    """Adds plain layers for `var` if it is made of ids or masks, or by equations in `through`."""
    eqn = var.source
    if eqn is None or not (eqn in through or (nodes.from_inputs.get(var) and is_simple(eqn))):
        return False
    if not var.is_float and var.dtype != _plain_dtype(var):
        return False
    nodes.place_alike(var, _broadcast(nodes, _compact(nodes, var, through), var.shape))
    nodes.locate(var).node.origin.has_scale = True
    return True


def derived_equations(var: Var, sources: Sequence[Var]) -> set[Equation]:
    return set(equations_to([var], lambda x: x in sources or not x.varies))


def whole(nodes: Nodes, var: Var, derived_from: Var) -> Var:
    """Returns a placed stand-in for `var` that has its full shape and is not rounded."""
    compact = _compact(nodes, var, derived_equations(var, [derived_from]))
    return _broadcast(nodes, compact, var.shape)


def unrounded(nodes: Nodes, var: Var, layout: Layout, derived_from: Sequence[Var]) -> Node:
    """Returns a node that is not rounded and broadcasts to `var` in `layout`."""
    return _arranged(nodes, _compact(nodes, var, derived_equations(var, derived_from)), layout)


def _axis_map(eqn: Equation) -> dict[int, int] | None:
    if eqn.name == "transpose":
        return {axis: place for place, axis in enumerate(eqn.params["permutation"])}
    if eqn.name == "broadcast_in_dim":
        return dict(enumerate(eqn.params["broadcast_dimensions"]))
    return paired_axes(eqn.inputs[0], eqn.output) if eqn.name in _VIEWS else None


def _distinct_axes(constant: Var) -> set[int]:
    """Returns the axes along which a constant may hold different numbers."""
    if (eqn := constant.source) is not None and eqn.name in ELEMENTWISE:
        return set().union(*map(_distinct_axes, eqn.inputs))
    if eqn is not None and (axis_map := _axis_map(eqn)) is not None:
        return {axis_map[axis] for axis in _distinct_axes(eqn.inputs[0])}
    return set(long_axes(constant))


def _compact_shape(var: Var) -> tuple[int, ...]:
    axes = long_axes(var) if var.varies else _distinct_axes(var)
    return tuple(size if axis in axes else 1 for axis, size in enumerate(var.shape))


def _arranged(nodes: Nodes, var: Var, layout: Layout, is_whole: bool = False) -> Node:
    """Returns a node for `var`. A constant drops its broadcast axes, unless `is_whole` is set."""
    if var.varies:
        return nodes.arrange(var, layout)
    part = Var(var.shape if is_whole else _compact_shape(var), var.dtype)
    node = nodes.add("constant", [], shape_in(layout, part))
    node.name, node.has_scale, node.dtype = "plain_#", False, _plain_dtype(var)
    node.constants = lambda read: {
        "values": laid_out(read(var)[tuple(map(slice, part.shape))], layout, part, node.dtype)
    }
    return node


def _broadcast(nodes: Nodes, x: Var, shape: Sequence[int]) -> Var:
    if x.shape == tuple(shape) or not x.varies:
        return x
    movement.give_broadcast(nodes, x, result := stand_in(shape, x.dtype))
    return result


def add_plain(
    nodes: Nodes, result: Var, inputs: Sequence[Node], kind: str = "plain", **options: Any
) -> Var:
    node = nodes.give(result, plain_layout(long_axes(result)), kind, inputs, **options)
    node.name, node.has_scale, node.is_plain, node.dtype = "plain_#", False, True, result.dtype
    return result


def _cast(nodes: Nodes, x: Var, dtype: np.dtype) -> Var:
    inputs = [nodes.arrange(x, plain_layout(long_axes(x)))]
    return add_plain(nodes, stand_in(x.shape, dtype), inputs, operation="cast", dtype=dtype.name)


def _compact(nodes: Nodes, var: Var, through: Container[Equation]) -> Var:
    """Returns a constant, or `var` placed with size 1 on each axis that is only broadcast."""

    def is_given(x: Var) -> bool:
        if not x.varies or x in nodes.compacts or x.source is None:
            return True
        is_from_inputs = all(v in nodes.from_inputs for v in (x, *x.source.varying))
        return not (x.source in through or (is_from_inputs and is_simple(x.source)))

    def read(x: Var) -> Var:
        if x.varies and x not in nodes.compacts:
            node = nodes.locate(x).node
            nodes.as_integers |= {node} if node.kind == "input" else set()
            needs_cast = not x.is_float and x.dtype != _plain_dtype(x)
            nodes.compacts[x] = _cast(nodes, x, _plain_dtype(x)) if needs_cast else x
        return nodes.compacts.get(x, x)

    for eqn in equations_to([var], is_given):
        nodes.compacts[eqn.output] = _lowered(nodes, eqn, list(map(read, eqn.inputs)))
    return read(var)


def _lowered(nodes: Nodes, eqn: Equation, operands: list[Var]) -> Var:
    """Adds the plain layers for an equation on compact operands, and returns its result."""
    x, dtype = operands[0], _plain_dtype(eqn.output)
    if eqn.name == "convert_element_type":
        return x if _plain_dtype(x) == dtype else _cast(nodes, x, dtype)
    if (axis_map := _axis_map(eqn)) is not None:
        return movement.with_new_axes(nodes, x, eqn, axis_map, dtype)
    if eqn.name not in ELEMENTWISE:
        given = zip(operands, eqn.inputs, strict=True)
        return _along_axes(nodes, eqn, [_broadcast(nodes, x, var.shape) for x, var in given])
    if eqn.name == "select_n":
        operands = [x, *operands[:0:-1]]
    result = stand_in(jnp.broadcast_shapes(*map(_compact_shape, operands)), dtype)
    return add_elementwise(nodes, _OPERATIONS[eqn.name][0], operands, result)


def add_elementwise(nodes: Nodes, operation: str, operands: Sequence[Var], result: Var) -> Var:
    """Adds the plain layer that gives `result`, from operands that broadcast to it."""
    inputs = [_arranged(nodes, x, plain_layout(long_axes(result))) for x in operands]
    return add_plain(nodes, result, inputs, operation=operation)


def _along_axes(nodes: Nodes, eqn: Equation, operands: list[Var]) -> Var:
    """Adds the plain layer for a concatenation, pad, flip, slice, reduction or cumulative sum."""
    x, params = operands[0], eqn.params
    result = stand_in(eqn.output.shape, _plain_dtype(eqn.output))
    if eqn.name == "concatenate":
        layout, axis = plain_layout(long_axes(result)), params["dimension"]
        inputs = [_arranged(nodes, x, layout, is_whole=True) for x in operands]
        return add_plain(nodes, result, inputs, "concatenate", axis=layout.index((axis,)))
    if eqn.name == "pad":
        widths, value = movement.widths_of(eqn) or {}, known_number(eqn.inputs[1])
        movement.give_pad(nodes, x, result, widths, value=value)
    elif eqn.name == "rev":
        flipped = {axis: range(x.shape[axis])[::-1] for axis in params["dimensions"]}
        movement.give_slice(nodes, x, result, flipped)
    elif kept := movement.kept_by(eqn):
        movement.give_slice(nodes, x, result, kept[0])
    else:
        reduced = params.get("axes", [params.get("axis")])
        if axes := tuple(i for i, axis in enumerate(long_axes(x), 1) if axis in reduced):
            inputs = [nodes.arrange(x, plain_layout(long_axes(x)))]
            return add_plain(nodes, result, inputs, operation=_OPERATIONS[eqn.name][0], axis=axes)
        movement.place_view(nodes, x, result, None)
    return result
