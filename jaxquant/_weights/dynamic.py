"""`dynamic`, which runs an unchanged function on packed weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._tracing.functions import check_function, path_name
from jaxquant._types.stored import is_stored
from jaxquant._weights.interpreter import run
from jaxquant._weights.packed_view import view_of
from jaxquant._weights.views import decoded
from jaxquant.ops.formats.packed import PackedWeights, check_packed

_COMPUTED = object()  # marks a result that the interpreter computes
_decode = jax.jit(lambda w: decoded(view_of(w)))


def dynamic(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a version of `fn` that accepts packed weights where `fn` expects arrays.

    A product with such a weight quantizes its activations and runs the kernel of `ops.matmul`. A
    look-up decodes only its rows, and any other use the whole weight. The result is not jitted.

    Args:
        fn: Any function that JAX can trace. Its arguments that are not arrays stay as they are.

    Example:
        >>> def fn(weights, x):
        ...     return x @ weights["w"].T
        >>> x = jnp.array([127.0, 1.0])
        >>> small = quantize_weights(fn, {"w": 127 * jnp.eye(3, 2)}, x)
        >>> dynamic(fn)(small, x).tolist()
        [16129.0, 127.0, 0.0]
    """
    check_function(fn)

    @functools.wraps(fn, updated=())
    def on_packed_weights(*args: Any, **kwargs: Any) -> Any:
        # Our other types, such as a Model, know what to do with the packed weights that they hold.
        paths, structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=is_stored)
        if not any(isinstance(leaf, PackedWeights) for _, leaf in paths):
            return fn(*args, **kwargs)
        arguments, placeholders = {}, {}
        for index, (path, leaf) in enumerate(paths):
            if isinstance(leaf, PackedWeights):
                check_packed(f"the argument {path_name(path[1:])}", leaf)
                arguments[index], placeholders[index] = view_of(leaf), _decode.eval_shape(leaf)
            elif is_traced(leaf):
                arguments[index] = placeholders[index] = leaf

        def call(leaves: list[Any]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return fn(*args, **kwargs)

        return interpret(call, [leaf for _, leaf in paths], placeholders, [*arguments.values()])

    return on_packed_weights


def is_traced(leaf: Any) -> bool:
    """Returns whether a leaf is traced as an array. Any other leaf is static."""
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return is_numeric or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def interpret(
    call: Callable[[list[Any]], Any],
    leaves: Sequence[Any],
    placeholders: dict[int, Any],
    arguments: Sequence[Any],
) -> Any:
    """Traces `call(leaves)` with `placeholders` at their indices, and runs it on `arguments`."""
    results: list[Any] = []
    structure: Any = None

    def traced(*arrays: jax.Array) -> list[jax.Array]:
        nonlocal results, structure
        replaced = dict(enumerate(leaves)) | dict(zip(placeholders, arrays, strict=True))
        results, structure = jax.tree.flatten(call(list(replaced.values())))
        computed = [result for result in results if isinstance(result, jax.Array)]
        results = [_COMPUTED if isinstance(result, jax.Array) else result for result in results]
        return computed

    computed = iter(run(jax.make_jaxpr(traced)(*placeholders.values()), arguments))
    return jax.tree.unflatten(structure, [next(computed) if r is _COMPUTED else r for r in results])
