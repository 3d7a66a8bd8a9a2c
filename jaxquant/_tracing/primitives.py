"""The families of JAX's primitives."""

from jaxquant._tracing.program import Step, Var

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

_RESHAPES = {
    *("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "name"),
    *("sharding_constraint", "reshard"),
}


def long_axes(var: Var) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(var.shape) if size != 1]


def is_reshape(step: Step) -> bool:
    """Whether it keeps the numbers and their order."""
    return (
        step.name in _RESHAPES
        and len(step.inputs) == 1
        and step.params.get("dimensions" if step.name == "reshape" else "") is None
        and step.inputs[0].size == step.output.size
        and step.output.is_float
    )


def moved_axes(step: Step) -> dict[int, int] | None:
    """Where each long axis goes, if the step only moves whole axes."""
    if step.name == "transpose":
        return {axis: step.params["permutation"].index(axis) for axis in long_axes(step.inputs[0])}
    return paired_axes(step.inputs[0], step.output) if is_reshape(step) else None


def last_moved(var: Var) -> tuple[Var, dict[int, int], list[Step]]:
    """Follows `var` while only its axes move: the value, where each long axis went, the steps."""
    axes, steps = {axis: axis for axis in long_axes(var)}, []
    while (step := var.sole_user) and (moved := moved_axes(step)) is not None:
        var, axes = step.output, {axis: moved[place] for axis, place in axes.items()}
        steps.append(step)
    return var, axes, steps


def paired_axes(before: Var, after: Var) -> dict[int, int] | None:
    """Which long axis becomes which, if the shapes differ only by axes of size 1."""
    if [n for n in before.shape if n != 1] != [n for n in after.shape if n != 1]:
        return None
    return dict(zip(long_axes(before), long_axes(after), strict=True))


def unbroadcast(var: Var) -> Var:
    """The scalar that `var` repeats, or else `var`."""
    inner = var
    while inner.source is not None and inner.source.name in ("broadcast_in_dim", "reshape"):
        inner = inner.source.inputs[0]
    return inner if inner.size == 1 else var


def varying_axes(constant: Var) -> set[int]:
    """The axes along which `constant` may hold different numbers."""
    step = constant.source
    if unbroadcast(constant).size == 1:
        return set()
    if step is not None and step.name == "broadcast_in_dim":
        return {step.params["broadcast_dimensions"][i] for i in varying_axes(step.inputs[0])}
    return set(long_axes(constant))


def is_affine(step: Step) -> bool:
    """Whether it scales or shifts one varying value by a constant."""
    if step.name not in ("add", "sub", "mul", "div", "neg") or not step.output.is_float:
        return False
    x, *others = step.inputs if step.inputs[0].varies or step.name == "div" else step.inputs[::-1]
    return x.varies and x.shape == step.output.shape and not any(var.varies for var in others)


def works_along_rows(step: Step) -> bool:
    """Whether a normalization may hold it."""
    is_move = step.name in ("broadcast_in_dim", "transpose") or is_reshape(step)
    return is_move or step.name in ELEMENTWISE | REDUCTIONS
