"""The families of JAX's primitives, and what an equation does to the axes of its operand."""

from jaxquant._tracing.program import Equation, Var

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "copy", "div"),
    *("eq", "floor", "ge", "gt", "is_finite", "le", "lt", "max", "min", "mul", "ne", "neg", "not"),
    *("or", "rem", "round", "select_n", "sign", "square", "stop_gradient", "sub", "xor"),
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
    *("digamma", "erf_inv", "erfc", "exp", "exp2", "expm1", "integer_pow", "lgamma", "log"),
    *("log1p", "logistic", "pow", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh"),
}
COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}

# These keep the order of the elements. A broadcast may also repeat them.
RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
COPIES, SHARDINGS = {"copy", "name"}, {"sharding_constraint", "reshard"}
CAST = "convert_element_type"


def long_axes(var: Var) -> list[int]:
    """Returns the axes whose size is not 1."""
    return [axis for axis, size in enumerate(var.shape) if size != 1]


def transposes_too(eqn: Equation) -> bool:
    """Returns whether `eqn` is a reshape that first transposes its operand."""
    return eqn.name == "reshape" and eqn.params["dimensions"] is not None


def is_reshape(eqn: Equation) -> bool:
    """Returns whether `eqn` is a reshape, copy or cast to floats that keeps the elements' order."""
    return (
        eqn.name in {*RESHAPES, *COPIES, *SHARDINGS, CAST}
        and len(eqn.inputs) == 1
        and not transposes_too(eqn)
        and eqn.inputs[0].size == eqn.output.size
        and eqn.output.is_float
    )


def moved_axes(eqn: Equation) -> dict[int, int] | None:
    """Maps each axis longer than 1 to its new position, if `eqn` only rearranges whole axes."""
    if eqn.name == "transpose":
        return {axis: eqn.params["permutation"].index(axis) for axis in long_axes(eqn.inputs[0])}
    return paired_axes(eqn.inputs[0], eqn.output) if is_reshape(eqn) else None


def last_moved(var: Var) -> tuple[Var, dict[int, int], list[Equation]]:
    """Follows `var` through the equations that only rearrange whole axes.

    Returns the last tensor, the new position of each axis longer than 1, and those equations.
    """
    axes, eqns = {axis: axis for axis in long_axes(var)}, []
    while (eqn := var.sole_user) and (moved := moved_axes(eqn)) is not None:
        var, axes = eqn.output, {axis: moved[place] for axis, place in axes.items()}
        eqns.append(eqn)
    return var, axes, eqns


def paired_axes(before: Var, after: Var) -> dict[int, int] | None:
    """Pairs the axes longer than 1 in order, or returns None if their sizes differ."""
    if [n for n in before.shape if n != 1] != [n for n in after.shape if n != 1]:
        return None
    return dict(zip(long_axes(before), long_axes(after), strict=True))


def unbroadcast(var: Var) -> Var:
    """Returns the scalar that `var` is a broadcast of, or else `var` itself."""
    inner = var
    while inner.source is not None and inner.source.name in ("broadcast_in_dim", "reshape"):
        inner = inner.source.inputs[0]
    return inner if inner.size == 1 else var


def varying_axes(constant: Var) -> set[int]:
    """Returns the axes along which `constant` may hold different numbers."""
    eqn = constant.source
    if unbroadcast(constant).size == 1:
        return set()
    if eqn is not None and eqn.name == "broadcast_in_dim":
        return {eqn.params["broadcast_dimensions"][i] for i in varying_axes(eqn.inputs[0])}
    return set(long_axes(constant))


def is_affine(eqn: Equation) -> bool:
    """Returns whether `eqn` scales or shifts one varying tensor by a constant."""
    if eqn.name not in ("add", "sub", "mul", "div", "neg") or not eqn.output.is_float:
        return False
    x, *others = eqn.inputs if eqn.inputs[0].varies or eqn.name == "div" else eqn.inputs[::-1]
    return x.varies and x.shape == eqn.output.shape and not any(var.varies for var in others)


def works_along_rows(eqn: Equation) -> bool:
    """Returns whether `eqn` is of a kind that a normalization or a softmax may contain."""
    rearranges = eqn.name in ("broadcast_in_dim", "transpose") or is_reshape(eqn)
    return rearranges or eqn.name in ELEMENTWISE | REDUCTIONS


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """Returns how many operands each step of a scan sees whole, and how many are its carry."""
    if "ft_in" in eqn.params:  # Newer versions of JAX give the groups, and not their counts.
        whole, carries, _ = map(len, eqn.params["ft_in"].unpack())
        return whole, carries
    return eqn.params["num_consts"], eqn.params["num_carry"]
