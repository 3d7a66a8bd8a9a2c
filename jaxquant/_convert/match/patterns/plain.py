"""Ids and masks, and the simple steps on them, as layers that hold no codes.

They are made only when a layer reads them, and never for an axis that only repeats them.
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

# The operation of the kind "plain" for each primitive, and the kinds of dtype that it takes.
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


def _held(var: Var) -> np.dtype:
    return np.dtype(np.float32 if var.is_float else bool if var.dtype == bool else np.int32)


def _wraps_index(eqn: Equation) -> bool:
    """Whether it is the sum in `where(x < 0, x + size, x)`, which cannot overflow."""
    after, x = eqn.output.sole_user, eqn.inputs[0]
    test = after.inputs[0].source if after is not None and after.name == "select_n" else None
    if eqn.name != "add" or test is None or test.name != "lt" or test.inputs[0] is not x:
        return False
    is_taken_if_negative = after is not None and after.inputs[-1] is eqn.output
    return is_taken_if_negative and known_number(test.inputs[1]) == 0 < (
        known_number(eqn.inputs[1]) or 0
    )


def is_simple(eqn: Equation) -> bool:
    """Whether a plain layer computes it, in bool, int32 or float32."""
    values, name = eqn.inputs + eqn.outputs, eqn.name
    if not all(
        var.size and (var.is_float or (not var.is_key and var.dtype.kind in "biu"))
        for var in values
    ):
        return False
    if any(not var.is_float and var.dtype.itemsize > 4 for var in values):
        return False
    if name in (*_VIEWS, "concatenate", "rev"):
        return not transposes_too(eqn)
    if name in ("slice", "dynamic_slice", "pad"):
        return (movement.widths_of if name == "pad" else movement.kept_by)(eqn) is not None
    x, result = eqn.inputs[-1], eqn.output
    # Narrower integers would wrap around, and the greatest of uint32 do so in int32.
    is_narrow = not result.is_float and result.dtype != _held(result)
    if is_narrow and name != "select_n" and not _wraps_index(eqn):
        return False
    if x.dtype == np.uint32 and (name in COMPARISONS or result.is_float):
        return False
    if name == "select_n" and (len(eqn.inputs) != 3 or eqn.inputs[0].dtype != bool):
        return False
    if (
        eqn.params.get("reverse")
        or eqn.params.get("rounding_method") == RoundingMethod.AWAY_FROM_ZERO
    ):
        return False
    return name == "convert_element_type" or _held(x).kind in _OPERATIONS.get(name, ("", ""))[1]


def find_input_values(nodes: Nodes, eqns: Iterable[Equation]) -> None:
    """Adds to `nodes.from_inputs`. The place of an extreme counts as an input."""
    from_inputs = nodes.from_inputs
    for eqn in eqns:
        if not eqn.varying or eqn in nodes.taken:
            continue
        if eqn.name in ("argmax", "argmin"):
            from_inputs[eqn.output] = True
        elif all(var in from_inputs for var in eqn.varying) and is_simple(eqn):
            from_inputs[eqn.output] = not eqn.output.is_float or any(
                from_inputs[x] for x in eqn.varying
            )


def place_plain(nodes: Nodes, var: Var, through: Container[Equation] = ()) -> bool:
    """Places what is made of ids or masks, or else by the steps `through`."""
    eqn = var.source
    if eqn is None or not (eqn in through or (nodes.from_inputs.get(var) and is_simple(eqn))):
        return False
    if not var.is_float and var.dtype != _held(var):
        return False
    nodes.place_alike(var, _widened(nodes, _compact(nodes, var, through), var.shape))
    nodes.locate(var).node.origin.has_scale = True
    return True


def derived_equations(var: Var, sources: Sequence[Var]) -> set[Equation]:
    return set(equations_to([var], lambda x: x in sources or not x.varies))


def whole(nodes: Nodes, var: Var, derived_from: Var) -> Var:
    """A placed stand-in for `var`, which is never rounded."""
    return _widened(nodes, _compact(nodes, var, derived_equations(var, [derived_from])), var.shape)


def unrounded(nodes: Nodes, var: Var, layout: Layout, derived_from: Sequence[Var]) -> Node:
    """A node that broadcasts to `var` in this layout."""
    return _arranged(nodes, _compact(nodes, var, derived_equations(var, derived_from)), layout)


def _moved_axes(eqn: Equation) -> dict[int, int] | None:
    if eqn.name == "transpose":
        return {axis: place for place, axis in enumerate(eqn.params["permutation"])}
    if eqn.name == "broadcast_in_dim":
        return dict(enumerate(eqn.params["broadcast_dimensions"]))
    return paired_axes(eqn.inputs[0], eqn.output) if eqn.name in _VIEWS else None


def _spread(constant: Var) -> set[int]:
    """The axes along which it may hold different numbers."""
    if (eqn := constant.source) is not None and eqn.name in ELEMENTWISE:
        return set().union(*map(_spread, eqn.inputs))
    if eqn is not None and (moved := _moved_axes(eqn)) is not None:
        return {moved[axis] for axis in _spread(eqn.inputs[0])}
    return set(long_axes(constant))


def _sizes(var: Var) -> tuple[int, ...]:
    axes = long_axes(var) if var.varies else _spread(var)
    return tuple(size if axis in axes else 1 for axis, size in enumerate(var.shape))


def _arranged(nodes: Nodes, var: Var, layout: Layout, is_whole: bool = False) -> Node:
    if var.varies:
        return nodes.arrange(var, layout)
    part = Var(var.shape if is_whole else _sizes(var), var.dtype)
    node = nodes.add("constant", [], shape_in(layout, part))
    node.name, node.has_scale, node.dtype = "plain_#", False, _held(var)
    node.constants = lambda read: {
        "values": laid_out(read(var)[tuple(map(slice, part.shape))], layout, part, node.dtype)
    }
    return node


def _widened(nodes: Nodes, x: Var, shape: Sequence[int]) -> Var:
    if x.shape == tuple(shape) or not x.varies:
        return x
    movement.give_broadcast(nodes, x, result := stand_in(shape, x.dtype))
    return result


def _give(
    nodes: Nodes, result: Var, inputs: Sequence[Node], kind: str = "plain", **options: Any
) -> Var:
    node = nodes.give(result, plain_layout(long_axes(result)), kind, inputs, **options)
    node.name, node.has_scale, node.is_plain, node.dtype = "plain_#", False, True, result.dtype
    return result


def _cast(nodes: Nodes, x: Var, dtype: np.dtype) -> Var:
    inputs = [nodes.arrange(x, plain_layout(long_axes(x)))]
    return _give(nodes, stand_in(x.shape, dtype), inputs, operation="cast", dtype=dtype.name)


def _compact(nodes: Nodes, var: Var, through: Container[Equation]) -> Var:
    """A constant, or a placed value with the size 1 on each axis that only repeats `var`."""

    def is_given(x: Var) -> bool:
        if not x.varies or x in nodes.compacts or x.source is None:
            return True
        is_from_inputs = x in nodes.from_inputs and all(
            v in nodes.from_inputs for v in x.source.varying
        )
        return not (x.source in through or (is_from_inputs and is_simple(x.source)))

    def read(x: Var) -> Var:
        if x.varies and x not in nodes.compacts:
            node = nodes.locate(x).node
            nodes.as_integers |= {node} if node.kind == "input" else set()
            nodes.compacts[x] = (
                x if x.is_float or x.dtype == _held(x) else _cast(nodes, x, _held(x))
            )
        return nodes.compacts.get(x, x)

    for eqn in equations_to([var], is_given):
        nodes.compacts[eqn.output] = _lowered(nodes, eqn, list(map(read, eqn.inputs)))
    return read(var)


def _lowered(nodes: Nodes, eqn: Equation, operands: list[Var]) -> Var:
    x, dtype = operands[0], _held(eqn.output)
    if eqn.name == "convert_element_type":
        return x if _held(x) == dtype else _cast(nodes, x, dtype)
    if (moved := _moved_axes(eqn)) is not None:
        sizes = {moved[axis]: x.shape[axis] for axis in long_axes(x)}
        result = stand_in([sizes.get(axis, 1) for axis in range(len(eqn.output.shape))], dtype)
        movement.place_moved(nodes, x, result, moved)
        return result
    if eqn.name not in ELEMENTWISE:
        given = zip(operands, eqn.inputs, strict=True)
        return _along_axes(nodes, eqn, [_widened(nodes, x, var.shape) for x, var in given])
    result = stand_in(jnp.broadcast_shapes(*map(_sizes, operands)), dtype)
    inputs = [_arranged(nodes, x, plain_layout(long_axes(result))) for x in operands]
    if eqn.name == "select_n":
        inputs[1:] = inputs[:0:-1]
    return _give(nodes, result, inputs, operation=_OPERATIONS[eqn.name][0])


def _along_axes(nodes: Nodes, eqn: Equation, operands: list[Var]) -> Var:
    x, result, params = operands[0], stand_in(eqn.output.shape, _held(eqn.output)), eqn.params
    if eqn.name == "concatenate":
        layout, axis = plain_layout(long_axes(result)), params["dimension"]
        inputs = [_arranged(nodes, x, layout, is_whole=True) for x in operands]
        return _give(nodes, result, inputs, "concatenate", axis=layout.index((axis,)))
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
            return _give(nodes, result, inputs, operation=_OPERATIONS[eqn.name][0], axis=axes)
        movement.place_moved(nodes, x, result, None)
    return result
