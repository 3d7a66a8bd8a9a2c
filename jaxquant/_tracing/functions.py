"""Traces `fn(weights, x)`, whose weights may be any pytree."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._tracing.program import Step, Var, flatten
from jaxquant._types.arguments import as_floats, as_numbers

Function = Callable[..., Any]


class Program(NamedTuple):
    """A traced function."""

    weights: list[Var]  # the arrays among them
    inputs: list[Var]
    steps: list[Step]
    results: list[Var]
    structure: Any  # of the function's result


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def arrays_of(weights: Any) -> list[Any]:
    """Other leaves, such as the functions and flags in an Equinox module, are static."""
    return list(filter(is_array, jax.tree.leaves(weights)))


def with_arrays(weights: Any, arrays: Sequence[Any]) -> Any:
    replacements = iter(arrays)
    return jax.tree.map(lambda leaf: next(replacements) if is_array(leaf) else leaf, weights)


def as_input(name: str, x: Any) -> Any:
    """An array, or a pytree of arrays. Nested lists of numbers are one array of floats."""

    def is_leaf(node: Any) -> bool:
        return isinstance(node, list) and not any(map(is_array, jax.tree.leaves(node)))

    def as_array(leaf: Any) -> jax.Array:
        if not is_array(leaf):
            return as_floats(name, leaf)
        return jnp.asarray(leaf if leaf.dtype == bool else as_numbers(name, leaf))

    if not jax.tree.leaves(x):
        raise TypeError(f"{name} must be an array or a pytree of arrays, got {x!r}")
    return jax.tree.map(as_array, x, is_leaf=is_leaf)


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function of (weights, x), got {type(fn).__name__}")


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def trace(fn: Function, weights: Any, x: Any, batch: int | None = None) -> Program:
    """With `batch`, each array of `x` is given that size on axis 0."""

    def described(array: Any, batch: int | None = None) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(array)
        return jax.ShapeDtypeStruct(
            aval.shape if batch is None else (batch, *aval.shape[1:]), aval.dtype
        )

    def of_arrays(arrays: Sequence[Any], x: Any) -> Any:
        return fn(with_arrays(weights, arrays), x)

    jaxpr, result = jax.make_jaxpr(of_arrays, return_shape=True)(
        list(map(described, arrays_of(weights))), jax.tree.map(lambda a: described(a, batch), x)
    )
    paths = [path_name(path) for path, leaf in jax.tree.leaves_with_path(weights) if is_array(leaf)]
    arguments = [
        Var(aval.shape, aval.dtype, varies=path is None, weight=path)
        for aval, path in itertools.zip_longest(jaxpr.in_avals, paths)
    ]
    steps, results = flatten(jaxpr, arguments)
    count = len(paths)
    return Program(arguments[:count], arguments[count:], steps, results, jax.tree.structure(result))


def trace_if_batched(fn: Function, weights: Any, x: Any, batch: int) -> Program | None:
    """None if `x` has no common axis 0, or if `fn` refuses that size on it."""
    if len({leaf.shape[:1] for leaf in jax.tree.leaves(x)} | {()}) != 2:
        return None
    # How JAX, einops, assertions and Flax refuse a shape. Any other error is a fault of `fn`.
    refusals = (TypeError, ValueError, IndexError, ArithmeticError, AssertionError, RuntimeError)
    of_flax = getattr(sys.modules.get("flax.errors"), "FlaxError", TypeError)
    try:
        return trace(fn, weights, x, batch)
    except (*refusals, of_flax):
        return None
