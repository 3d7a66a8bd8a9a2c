"""Parameters for a whole function, from batches of its input."""

import operator
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._convert.never import carriers_of_never, hidden_masks, touched_by
from jaxquant._convert.nodes import Node, Reading
from jaxquant._convert.plan import Plan, Tensors, analyse, refuse_floats, unmatched
from jaxquant._convert.ranges import Range
from jaxquant._convert.recipe import Recipe, by_layer
from jaxquant._convert.rounding import last_nodes
from jaxquant._convert.scales import (
    EXACT_ACTIVATIONS,
    FLOAT_OUTPUTS,
    float_key,
    is_measured,
    keys_of,
    quantizations,
    weights_key,
)
from jaxquant._convert.verdict import Sample
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._tracing.examples import mixing_error, trace_example
from jaxquant._tracing.functions import Call, Function, as_input, check_function
from jaxquant._types.arguments import as_flag, require_instance
from jaxquant._types.qparams import QParams

# A function may differ from the activation that it is taken for by this share of its range.
_MAX_SLACK = 1e-4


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
        batches: Values of `x`, from any iterable. Their sizes may differ. Only a copy of the
            first few examples is kept.
        recipe: The types and methods; by default those that LiteRT deploys.
        strict: Whether a step that has no integer layer is an error, or runs in float.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The parameters of each layer's result under its name, and of its weights under
        "name/weights". A layer that runs in float has only "name/float", for its result.

    Warns:
        UserWarning: If, on the first examples, a result or a channel of it is below 10 dB.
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
            watch = watch or _Watch(Call(fn, weights, x), recipe, strict)
            watch.observe(x, index)
    if watch is None:
        raise ValueError("batches must hold at least one batch with an example in it, got none")
    scales = watch.scales()
    for complaint in watch.complaints(scales):
        warnings.warn(f"quantized with these scales, {complaint}", stacklevel=2)
    return scales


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
    """The ranges of one calibration."""

    def __init__(self, call: Call, recipe: Recipe, strict: bool) -> None:
        self._call, self._recipe, self._strict = call._replace(x=None), recipe, strict
        self._arrays, self._is_verified = list(map(jnp.asarray, call.arrays)), False
        self._start(call.x, "usual")

    def _start(self, x: Any, reading: Reading) -> None:
        self._reading = reading
        self._adopt(x)
        if self._strict:
            refuse_floats(unmatched(self._plan))
        self._recipes, self._in_float = by_layer(self._recipe, self._plan.nodes)
        self._ranges = {
            node.name: Range(self._recipes[node.name], node.kind == "constant")
            for node in filter(is_measured, self._plan.nodes)
        }
        self._sample = Sample(self._plan, self._constants)

    def _adopt(self, x: Any) -> None:
        """Makes the plan for the shape of `x`."""
        self._plan = analyse(trace_example(self._call._replace(x=x)), x, self._reading)
        self._constants = self._plan.constants(self._plan.reader(self._arrays))
        self._example = self._example_of(x)

    def _example_of(self, x: Any) -> Any:
        return jax.tree.map(lambda leaf: (leaf.shape[self._plan.is_batched :], leaf.dtype), x)

    def observe(self, x: Any, index: int) -> None:
        if self._example_of(x) != self._example:
            self._follow_new_shape(x, index)
        kept = self._measure(x, index)
        if not self._is_verified and self._reading == "usual" and self._has_too_much_slack():
            self._start(x, "exact")
            kept = self._measure(x, index)
        if self._plan is self._sample.plan:
            self._sample.add(kept)
        if not self._is_verified and self._plan.is_batched:
            self._verify(x, kept)
        self._is_verified = True

    def _measure(self, x: Any, index: int) -> Tensors:
        """Gives the tensors of the results and of the sample."""
        kept, first_infinite = {}, None
        for node, tensor in self._plan.run_in_float(self._constants, self._plan.tensors(x)):
            if node in self._sample.nodes or node in self._plan.outputs:
                kept[node.name] = tensor
            if node.name not in self._ranges:
                continue
            low, high = self._ranges[node.name].update(tensor)
            if not np.isfinite(high - low):
                first_infinite = first_infinite or node
                # A mask may be infinite, but an overflow is no mask.
                is_end = node.kind == "input" or node.is_product or node in last_nodes(self._plan)
                if np.isnan(high) or (high == np.inf and is_end):
                    check_finite_weights(self._plan, self._constants)
                    raise ValueError(
                        f"calibration needs finite values, but batch {index} has NaN or infinity "
                        f"in {first_infinite.name!r}"
                    )
        return kept

    def _has_too_much_slack(self) -> bool:
        loose = (node for node in self._plan.nodes if node.slack)
        return any(node.slack > _MAX_SLACK * self._ranges[node.name].width for node in loose)

    def _follow_new_shape(self, x: Any, index: int) -> None:
        self._adopt(x)
        names = {node.name for node in filter(is_measured, self._plan.nodes)}
        if differing := self._ranges.keys() ^ names:
            raise ValueError(
                f"every batch must give fn the same layers, but batch {index} differs from the "
                f"first in {', '.join(sorted(differing))}"
            )

    def _verify(self, x: Any, found: Tensors) -> None:
        """Catches what no axis shows: a result that depends on the size or order of its batch."""
        plan = self._plan
        if len(jax.tree.leaves(x)[0]) == 1:
            x = jax.tree.map(lambda a: jnp.concatenate([a, jnp.flip(a)]), x)
            run = plan.run_in_float(self._constants, plan.tensors(x))
            found = {node.name: tensor for node, tensor in run if node in plan.outputs}
        results = jax.jit(lambda *given: self._call.run(*given))(self._arrays, x)
        for node, expected in zip(plan.outputs, jax.tree.leaves(results), strict=True):
            if node.is_real and not _is_near(np.asarray(found[node.name]), np.asarray(expected)):
                raise mixing_error(f", as the result {node.name!r} shows")

    def scales(self) -> dict[str, QParams]:
        plan, found = self._plan, {}
        masked = touched_by(self._carriers_of_never(), plan)
        if self._strict:
            refuse_floats(masked, ", since they meet the huge values of a mask")
        marks = {float_key(n) for n in plan.nodes if n in masked or n.name in self._in_float}
        for node in plan.nodes:
            for key in keys_of(node, marks):
                recipe = self._recipes[node.name]
                if key != weights_key(node):
                    found[key] = self._ranges[node.name].choose_params(node.kind != "input")
                    continue
                found[key] = choose_params(
                    self._constants[node.name]["w"],
                    recipe.weights,
                    method=recipe.weight_method,
                    percentile=recipe.percentile,
                    axis=-1 if recipe.per_channel else None,
                )
        for node, params in zip(plan.nodes, quantizations(plan, found).values(), strict=True):
            if params.weights is not None:
                found[weights_key(node)] = _fit_for_zeros(self._constants[node.name]["w"], params)
        flags = [FLOAT_OUTPUTS] * (self._recipe.outputs == "float")
        flags += [EXACT_ACTIVATIONS] * (self._reading == "exact")
        return found | {flag: QParams(1) for flag in flags}

    def _carriers_of_never(self) -> set[Node]:
        holders = {name for name, seen in self._ranges.items() if seen.least_never}
        widths = {name: seen.width for name, seen in self._ranges.items()}
        hidden = hidden_masks(self._plan, self._constants, widths)
        return carriers_of_never(self._plan, holders | hidden)

    def complaints(self, scales: dict[str, QParams]) -> list[str]:
        found = self._sample.complaints(scales, self._arrays)
        carriers = self._carriers_of_never() if FLOAT_OUTPUTS not in scales else set()
        return found + [
            f"the huge values of a mask in the result {node.name!r} are clipped to the range of "
            'the rest. Try Recipe(outputs="float")'
            for node in self._plan.outputs
            if node in carriers
        ]


@jax.jit
def _fit_for_zeros(w: jax.Array, params: Quantization) -> Any:
    return settle(w, jnp.zeros(w.shape[-1], np.float32), params)[0].weights


def _is_near(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected := expected.astype(np.float64))
    ours, theirs = found[is_finite], expected[is_finite]
    # Wide enough for a function that computes in bfloat16.
    return np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs) + 1e-6


def check_finite_weights(plan: Plan, constants: dict[str, Any]) -> None:
    """A bias or a constant may be infinite, as a mask is, unless its layer takes codes."""
    for node in plan.nodes:
        for key, array in constants[node.name].items():
            if key != "constants":
                must_be_finite = key == "w" or (key == "bias" and not node.runs_in_float)
                if (~np.isfinite(array) if must_be_finite else np.isnan(array)).any():
                    raise ValueError(
                        f"weights must be finite, but layer {node.name!r} has NaN or infinity"
                    )
