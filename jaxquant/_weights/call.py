"""FlatCall, a function with its arguments as a list of leaves, some of which views replace."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._tracing.functions import path_name
from jaxquant._types.stored import is_stored
from jaxquant._weights.interpreter import run
from jaxquant._weights.views.of_weights import Packed, check_weights, decode, view_of
from jaxquant.ops.formats.quantized_cache import QuantizedCache, check_cache, decoded

_COMPUTED = object()  # marks a result that the interpreter computes


def flatten_weights(weights: Any) -> tuple[list[str], list[Any], Any]:
    """Returns the paths and leaves of a tree, and its structure. Keras variables become arrays."""
    # Our other types, such as a Model, know what to do with the packed weights that they hold.
    paths, structure = jax.tree.flatten_with_path(weights, is_leaf=is_stored)
    leaves = [
        jnp.asarray(leaf) if hasattr(leaf, "__jax_array__") and not is_traced(leaf) else leaf
        for _, leaf in paths
    ]
    return [path_name(path) for path, _ in paths], leaves, structure


def is_traced(leaf: Any) -> bool:
    """Returns whether a leaf is traced as an array. Any other leaf is static."""
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return is_numeric or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class FlatCall:
    """A function and its arguments, which are flattened into leaves. The weights come first."""

    fn: Callable[..., Any]
    leaves: list[Any]
    structure: Any  # of the positional arguments and the keyword arguments
    names: list[str]  # the paths of the first argument's leaves, which are the weights

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
        paths, leaves, structure = flatten_weights((args, kwargs))
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, Packed):
                check_weights(f"the argument {path.partition('/')[2]}", leaf)
            elif isinstance(leaf, QuantizedCache):
                check_cache(f"the argument {path.partition('/')[2]}", leaf)
        names = [path[len("0/0/") :] for path in paths if f"{path}/".startswith("0/0/")]
        return cls(fn, leaves, structure, names)

    @property
    def weights(self) -> list[Any]:
        """Returns the leaves of the first argument."""
        return self.leaves[: len(self.names)]

    @property
    def traced(self) -> dict[int, Any]:
        """Returns the arrays, the packed weights and the quantized caches, by their indices."""
        pairs = enumerate(self.leaves)
        return {
            i: leaf
            for i, leaf in pairs
            if is_traced(leaf) or isinstance(leaf, Packed | QuantizedCache)
        }

    @property
    def signature(self) -> Hashable:
        """Returns a key that is equal for calls that differ only in the values of their arrays."""
        return self.structure, *map(_without_values, self.leaves)

    def with_leaves(self, leaves: Mapping[int, Any]) -> Self:
        return dataclasses.replace(self, leaves=[leaves.get(*x) for x in enumerate(self.leaves)])

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return jax.tree.unflatten(self.structure, self.leaves)

    def in_float(self) -> Any:
        """Calls the function directly on its arguments."""
        args, kwargs = self.arguments()
        return self.fn(*args, **kwargs)

    def trace(self) -> tuple[Any, Callable[[list[Any]], Any]]:
        """Returns the jaxpr of the traced leaves, and the function from its results to `fn`'s."""
        results: list[Any] = []
        structure: Any = None
        given = self.traced

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            nonlocal results, structure
            call = self.with_leaves(dict(zip(given, arrays, strict=True)))
            results, structure = jax.tree.flatten(call.in_float())
            computed = [result for result in results if isinstance(result, jax.Array)]
            results = [_COMPUTED if isinstance(result, jax.Array) else result for result in results]
            return computed

        def rebuild(computed: list[Any]) -> Any:
            rest = iter(computed)
            return structure.unflatten([next(rest) if x is _COMPUTED else x for x in results])

        return jax.make_jaxpr(flat)(*map(_as_floats, given.values())), rebuild

    def operands(self, views: Mapping[int, Any]) -> list[Any]:
        """Returns the traced leaves, with these views and those of the packed weights in place."""
        given = (views.get(index, leaf) for index, leaf in self.traced.items())
        return [view_of(leaf) if isinstance(leaf, Packed) else leaf for leaf in given]

    def run(self, views: Mapping[int, Any]) -> Any:
        """Runs the function without rewriting it, with these views in place of some leaves."""
        jaxpr, rebuild = self.trace()
        return rebuild(run(jaxpr, self.operands(views), rewrites=False))


def _without_values(leaf: Any) -> Hashable:
    """Returns the type of an array or of a cache, and the identity of any other leaf."""
    if is_traced(leaf):
        return jax.typeof(leaf)
    if isinstance(leaf, QuantizedCache):
        return repr(leaf)
    return leaf if isinstance(leaf, Hashable) else id(leaf)


def _as_floats(leaf: Any) -> Any:
    """Returns an array as it is, or the shape and dtype of a quantized leaf's floats."""
    if isinstance(leaf, QuantizedCache):
        return jax.eval_shape(decoded, leaf)
    return decode.eval_shape(leaf) if isinstance(leaf, Packed) else leaf
