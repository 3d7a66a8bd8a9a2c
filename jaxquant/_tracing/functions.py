"""Traces `fn(weights, x)`, whose weights may be any pytree."""

import collections
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxquant._tracing.program import Equation, Var, flatten
from jaxquant._types.arguments import as_floats, as_numbers

Function = Callable[..., Any]


class Program(NamedTuple):
    """A traced function."""

    weights: list[Var]  # the arrays among the weights, followed by `extras`
    extras: list[Var]  # the arrays among the further arguments
    inputs: list[Var]
    eqns: list[Equation]
    results: list[Var]
    structure: Any  # of the function's result
    boxed: frozenset[str]  # the paths of the weights that are the `value` of a box, as in Flax NNX


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def arrays_of(weights: Any) -> list[Any]:
    """Returns the array leaves. Others, like an Equinox module's functions, are static."""
    return list(filter(is_array, jax.tree.leaves(weights)))


def with_arrays(weights: Any, arrays: Sequence[Any]) -> Any:
    replacements = iter(arrays)
    return jax.tree.map(lambda leaf: next(replacements) if is_array(leaf) else leaf, weights)


def as_input(name: str, x: Any) -> Any:
    """Converts `x` to a pytree of JAX arrays. Nested lists of numbers become one float array."""

    def is_leaf(node: Any) -> bool:
        leaves = jax.tree.leaves(node) if isinstance(node, list) else None
        return leaves is not None and not any(hasattr(leaf, "dtype") for leaf in leaves)

    def as_array(leaf: Any) -> jax.Array:
        if not is_array(leaf):
            return as_floats(name, leaf)
        return jnp.asarray(leaf if leaf.dtype == bool else as_numbers(name, leaf))

    if not jax.tree.leaves(x):
        raise TypeError(f"{name} must be an array or a pytree of arrays, got {x!r}")
    return jax.tree.map(as_array, x, is_leaf=is_leaf)


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


class Call(NamedTuple):
    """A function and its arguments, for the call `fn(weights, x, *args, **kwargs)`."""

    fn: Function
    weights: Any
    x: Any
    extras: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})  # args and kwargs

    @property
    def arrays(self) -> list[Any]:
        """Returns the arrays of the weights and further arguments, as in `Program.weights`."""
        return arrays_of((self.weights, self.extras))

    @property
    def batch(self) -> int | None:
        """Returns the size of axis 0 if all arrays of `x` agree on it, or else None."""
        sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(self.x)}
        return sizes.pop()[0] if len(sizes) == 1 and sizes != {()} else None

    def run(self, arrays: Sequence[Any], x: Any) -> Any:
        weights, (args, kwargs) = with_arrays((self.weights, self.extras), arrays)
        return self.fn(weights, x, *args, **kwargs)


def trace(call: Call, batch: int | None = None, resizes_extras: bool = False) -> Program:
    """Traces the call. With `batch`, each array of `x` is given that size on axis 0.

    With `resizes_extras`, so is each further argument whose axis 0 has the same size as in `x`.
    """

    def placeholder(array: Any, is_resized: bool) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(array)
        is_resized &= batch is not None and aval.shape[:1] == (call.batch,)
        shape = (batch, *aval.shape[1:]) if is_resized else aval.shape
        return jax.ShapeDtypeStruct(shape, aval.dtype)

    leaves = jax.tree.leaves_with_path(call.weights)
    paths = [path_name(path) for path, leaf in leaves if is_array(leaf)]
    arrays = [placeholder(a, resizes_extras and i >= len(paths)) for i, a in enumerate(call.arrays)]
    jaxpr, result = jax.make_jaxpr(lambda *given: call.run(*given), return_shape=True)(
        arrays, jax.tree.map(lambda leaf: placeholder(leaf, True), call.x)
    )
    arguments = [
        Var(aval.shape, aval.dtype, varies=index >= len(arrays), weight=path)
        for index, (aval, path) in enumerate(itertools.zip_longest(jaxpr.in_avals, paths))
    ]
    eqns, results = flatten(jaxpr, arguments)
    weights, inputs = arguments[: len(arrays)], arguments[len(arrays) :]
    structure: Any = jax.tree.structure(result)
    return Program(weights, weights[len(paths) :], inputs, eqns, results, structure, _boxed(leaves))


def _boxed(leaves: Sequence[tuple[Any, Any]]) -> frozenset[str]:
    """Returns the paths of the leaves that are the only attribute of a wrapper, named `value`."""
    siblings = collections.Counter(path[:-1] for path, _ in leaves)
    alone = (path for path, _ in leaves if path and siblings[path[:-1]] == 1)
    return frozenset(path_name(path) for path in alone if path[-1] == GetAttrKey("value"))


def trace_if_batched(call: Call, batch: int, resizes_extras: bool) -> Program | None:
    """Traces for a batch size, or returns None if `x` has no common axis 0 or `fn` refuses it."""
    if call.batch is None:
        return None
    # JAX, einops, assertions and Flax refuse a shape with these. Any other is a fault of `fn`.
    refusals = (TypeError, ValueError, IndexError, ArithmeticError, AssertionError, RuntimeError)
    flax_error = getattr(sys.modules.get("flax.errors"), "FlaxError", TypeError)
    try:
        return trace(call, batch, resizes_extras)
    except (*refusals, flax_error):
        return None
