"""Traces a function for one example, after checking that this trace stands for any batch."""

from typing import NamedTuple

from jaxquant._tracing.batch_axis import mixing_equation
from jaxquant._tracing.functions import Call, Program, check_function, trace, trace_if_batched
from jaxquant._tracing.noise import draws_for_each_example, with_noise
from jaxquant._tracing.program import Var


class Example(NamedTuple):
    """A function that is traced for one example."""

    program: Program
    is_batched: bool  # if not, all of x is one example
    keeps_axis: list[bool]  # for each result, whether it has an axis 0 that holds this one example
    noise: list[Var]  # the random tensors that it draws for each example in training


def mixing_error(cause: str) -> ValueError:
    return ValueError(
        "fn must treat each example along axis 0 of x on its own, but an example's result depends "
        f"on the rest of its batch{cause}; put batch normalization and dropout in inference mode, "
        "and wrap a function of one example in jax.vmap"
    )


def trace_example(call: Call, is_training: bool = False) -> Example:
    """Traces `fn` for one example. Only in training may it draw random numbers for each one."""
    check_function(call.fn)
    one, two, keeps_axis = _trace_batches(call) or (trace(call), None, [])
    if not one.results or not all(var.varies and var.size for var in one.results):
        shapes = [var.shape for var in one.results]
        raise ValueError(f"fn must give arrays that depend on x and are not empty, got {shapes}")
    if two and not is_training and draws_for_each_example(one, two):
        raise mixing_error(", since fn draws random numbers for each place in it")
    program, noise = with_noise(call, one, two) if is_training else (one, [])
    return Example(program, bool(two), keeps_axis or [False] * len(one.results), noise)


def _trace_batches(call: Call) -> tuple[Program, Program, list[bool]] | None:
    """Returns traces for one and two examples and `keeps_axis`, or None if axis 0 is no batch."""
    has_rows = any(a.shape[:1] == (call.batch,) for a in call._replace(weights=()).arrays)
    for resizes_extras in [True, False] if has_rows else [False]:
        one = trace_if_batched(call, 1, resizes_extras)
        two = one and trace_if_batched(call, 2, resizes_extras)
        if one is None or two is None or len(one.results) != len(two.results):
            continue
        pairs = [(a.shape, b.shape) for a, b in zip(one.results, two.results, strict=True)]
        keeps_axis = [a != () and b == (2 * a[0], *a[1:]) for a, b in pairs]
        has_batch = [kept or b == (2, *a) for kept, (a, b) in zip(keeps_axis, pairs, strict=True)]
        if not any(has_batch):
            continue
        three = trace_if_batched(call, 3, resizes_extras)
        if three and (culprit := mixing_equation(two, three)):
            raise mixing_error(f", through the step {culprit}")
        if all(has_batch) and (three or not resizes_extras):
            return one, two, keeps_axis
    return None
