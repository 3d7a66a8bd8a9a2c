"""Parameters for a whole function, from batches of its input."""

import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._calibration.observers import HistogramObserver, MinMaxObserver
from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan, analyse
from jaxquant._convert.recipe import Recipe, by_layer
from jaxquant._convert.scales import keys_of
from jaxquant._tracing.functions import Function, arrays_of, as_input, check_function, with_arrays
from jaxquant._types.arguments import as_flag, require_instance
from jaxquant._types.qparams import QParams


def calibrate(
    fn: Function,
    weights: Any,
    batches: Iterable[Any],
    *,
    recipe: Recipe | None = None,
    strict: bool = False,
    progress: bool = True,
) -> dict[str, QParams]:
    """Runs `fn` on each batch, and chooses the parameters of every layer.

    Args:
        fn: A pure function `fn(weights, x)` that treats each example along axis 0 on its own.
        weights: Any pytree, such as a Flax or Equinox model. Its paths name the layers.
        batches: Values of `x`, from any iterable. Their sizes may differ, and none is kept.
        recipe: The types and methods; by default those that LiteRT deploys.
        strict: Whether a step that has no integer layer is an error, or runs in float.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The parameters of each layer's result under its name, and of its weights under
        "name/weights". A layer that runs in float has only "name/float", for its result.
    """
    check_function(fn)
    recipe, strict = Recipe() if recipe is None else recipe, as_flag("strict", strict)
    require_instance("recipe", recipe, Recipe)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be an iterable of inputs, got {type(batches).__name__}")
    watch = None
    for index, batch in enumerate(_shown(batches) if as_flag("progress", progress) else batches):
        x = as_input(f"batch {index}", batch)
        if all(leaf.size for leaf in jax.tree.leaves(x)):
            watch = watch or _Watch(fn, weights, x, recipe, strict)
            watch.observe(x, index)
    if watch is None:
        raise ValueError("batches must hold at least one batch with an example in it, got none")
    return watch.scales()


def _shown(batches: Iterable[Any]) -> Iterator[Any]:
    total = operator.length_hint(batches)
    try:
        for count, batch in enumerate(batches, 1):
            yield batch
            if total < 100 or count % (total // 100) == 0 or count == total:
                bar = f"[{'#' * (30 * count // total):<30}] " if count <= total else ""
                done = f"{count}/{total}" if count <= total else count
                print(f"\rcalibrating {bar}{done} batches", end="", file=sys.stderr, flush=True)
    finally:
        print(file=sys.stderr)


class _Watch:
    """The observers of one calibration."""

    def __init__(self, fn: Function, weights: Any, x: Any, recipe: Recipe, strict: bool) -> None:
        self._fn, self._weights, self._is_verified = fn, weights, False
        chosen = self._adopt(x)
        if strict:
            self._plan.refuse_floats()
        check_finite_weights(self._plan, self._constants)
        self._recipes, in_float = by_layer(recipe, [node.name for node in chosen])
        self._keys = {node.name: keys_of(node, node.name in in_float) for node in chosen}
        self._observers: dict[str, Any] = {
            node.name: MinMaxObserver()
            if self._recipes[node.name].method == "minmax" or node.kind == "constant"
            else HistogramObserver()
            for node in chosen
            if self._keys[node.name]
        }

    def _adopt(self, x: Any) -> list[Node]:
        """Makes the plan for the shape of `x`, and gives the nodes that a recipe can speak of."""
        self._plan = plan = analyse(self._fn, self._weights, x)
        self._constants = jax.jit(plan.constants)(arrays_of(self._weights))
        self._example, self._step = self._example_of(x), jax.jit(functools.partial(_step, plan))
        return [node for node in plan.nodes if node.is_real and not node.record.keeps_params]

    def _example_of(self, x: Any) -> Any:
        return jax.tree.map(lambda leaf: (leaf.shape[self._plan.is_batched :], leaf.dtype), x)

    def observe(self, x: Any, index: int) -> None:
        if self._example_of(x) != self._example:
            self._follow_new_shape(x, index)
        self._observers, are_finite, result = self._step(self._observers, self._constants, x)
        are_finite = jax.device_get(are_finite)
        for node in self._plan.nodes:
            if not are_finite.get(node.name, True):
                raise ValueError(
                    f"calibration needs finite values, but batch {index} has NaN or infinity "
                    f"in {node.name!r}"
                )
        if not self._is_verified and self._plan.is_batched:
            if len(jax.tree.leaves(x)[0]) == 1:
                x = jax.tree.map(lambda a: jnp.concatenate([a, jnp.flip(a)]), x)
                result = self._step(self._observers, self._constants, x)[-1]
            _verify(self._fn, self._weights, x, result)
            self._is_verified = True

    def _follow_new_shape(self, x: Any, index: int) -> None:
        if differing := self._keys.keys() ^ {node.name for node in self._adopt(x)}:
            raise ValueError(
                f"every batch must give fn the same layers, but batch {index} differs from the "
                f"first in {', '.join(sorted(differing))}"
            )

    def scales(self) -> dict[str, QParams]:
        found = jax.jit(self._choose)(self._observers, self._constants)
        return {key: found[key] for keys in self._keys.values() for key in keys}

    def _choose(self, observers: dict[str, Any], constants: dict[str, Any]) -> dict[str, QParams]:
        found = {}
        for name, observer in observers.items():
            recipe, (of_result, *of_weights) = self._recipes[name], self._keys[name]
            options: dict[str, Any] = {"method": recipe.method, "percentile": recipe.percentile}
            is_simple = isinstance(observer, MinMaxObserver)
            found[of_result] = observer.choose_params(
                recipe.activations, **{} if is_simple else options
            )
            for key in of_weights:
                options |= {
                    "method": recipe.weight_method,
                    "axis": -1 if recipe.per_channel else None,
                }
                found[key] = choose_params(constants[name]["w"], recipe.weights, **options)
        return found


def _step(plan: Plan, observers: dict[str, Any], constants: dict[str, Any], x: Any) -> Any:
    tensors = plan.run_in_float(constants, x)
    return (
        {name: observer.update(tensors[name]) for name, observer in observers.items()},
        {name: jnp.isfinite(tensors[name]).all() for name in observers},
        plan.result(tensors),
    )


def check_finite_weights(plan: Plan, constants: dict[str, Any]) -> None:
    for node in plan.nodes:
        arrays = [a for key, a in constants[node.name].items() if key != "constants"]
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError(f"weights must be finite, but layer {node.name!r} has NaN or infinity")


def _verify(fn: Function, weights: Any, x: Any, found: Any) -> None:
    """The layers come from one example, so they are wrong for a function that mixes examples."""

    def of_arrays(arrays: Sequence[Any], x: Any) -> Any:
        return fn(with_arrays(weights, arrays), x)

    expected = jax.jit(of_arrays)(arrays_of(weights), x)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(theirs.dtype, jnp.floating):
            a, b = np.asarray(ours, np.float64).ravel(), np.asarray(theirs, np.float64).ravel()
            # Wide enough for a function that computes in bfloat16.
            if a.shape != b.shape or np.linalg.norm(a - b) > 0.05 * np.linalg.norm(b) + 1e-6:
                raise ValueError(
                    "fn must treat each example along axis 0 of x on its own, but an example's "
                    "result depends on the rest of its batch; put batch normalization and dropout "
                    "in inference mode, and wrap a function of one example in jax.vmap"
                )
