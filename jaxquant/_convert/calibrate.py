"""Parameters for a whole function, from batches of its input."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant._convert.choosing import Choice, successors
from jaxquant._convert.never import carriers_of_never, hidden_masks, touched_by
from jaxquant._convert.nodes import Node, Reading
from jaxquant._convert.plan import Plan, Tensors, analyse, refuse_floats, unmatched
from jaxquant._convert.ranges import Range
from jaxquant._convert.recipe import Recipe, UnmatchedOverride, by_layer
from jaxquant._convert.rounding import last_nodes
from jaxquant._convert.scales import FLOAT_OUTPUTS, READINGS, is_measured
from jaxquant._convert.smoothing import dense_readers
from jaxquant._convert.verdict import Sample
from jaxquant._graph.kinds.softmax import LEAST_NEVER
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
        progress: Whether to show a progress bar on standard error, if that is a terminal.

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
    # With None, tqdm shows its bar only on a terminal, and so fills no log.
    is_hidden = None if as_flag("progress", progress) else True
    for index, batch in enumerate(tqdm(batches, "calibrating", unit="batch", disable=is_hidden)):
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


class _Watch:
    """The ranges of one calibration."""

    def __init__(self, call: Call, recipe: Recipe, strict: bool) -> None:
        self._call, self._recipe, self._strict = call._replace(x=None), recipe, strict
        self._arrays, self._is_verified = list(map(jnp.asarray, call.arrays)), False
        self._start(call.x, Reading())
        if any(map(_may_be_added_mask, jax.tree.leaves(call.x))):
            reading = self._reading._replace(mask_inputs=True)
            if _count_masks(self._analyse(call.x, reading)) > _count_masks(self._plan):
                self._start(call.x, reading)
        if strict:
            refuse_floats(unmatched(self._plan))

    def _start(self, x: Any, reading: Reading) -> None:
        self._reading = reading
        self._adopt(x)
        try:
            self._recipes, self._in_float = by_layer(self._recipe, self._plan.nodes)
        except UnmatchedOverride as error:
            # A recipe that names layers which only the first release made gets those layers.
            if not reading.first_kinds:
                with contextlib.suppress(ValueError):
                    return self._start(x, reading._replace(first_kinds=True))
            raise ValueError(str(error)) from None
        self._ranges = {
            node.name: Range(self._recipes[node.name], node.kind in ("constant", "embedding"))
            for node in filter(is_measured, self._plan.nodes)
        }
        for carry, after in successors(self._plan):  # so that a loop does not round its state twice
            if after.record.result_params == "own" and after.name in self._ranges:
                self._ranges[carry.name] = self._ranges[after.name]
        for node in self._plan.nodes:
            if node.kind == "embedding":
                self._ranges[node.name].update(self._constants[node.name]["table"])
            elif "value" in node.options and node.inputs[0].kind == "requantize":
                self._ranges[node.inputs[0].name].update(
                    np.array([node.options["value"]], np.float32)
                )
        self._smoothed = {node.name for node in dense_readers(self._plan, self._recipes)}
        self._channels: dict[str, np.ndarray] = {}
        self._sample = Sample(self._plan)

    def _analyse(self, x: Any, reading: Reading) -> Plan:
        return analyse(trace_example(self._call._replace(x=x)), x, reading)

    def _adopt(self, x: Any) -> None:
        """Makes the plan for the shape of `x`."""
        self._plan = self._analyse(x, self._reading)
        self._constants = self._plan.constants(self._arrays)
        self._example = self._example_of(x)

    def _example_of(self, x: Any) -> Any:
        return jax.tree.map(lambda leaf: (leaf.shape[self._plan.is_batched :], leaf.dtype), x)

    def observe(self, x: Any, index: int) -> None:
        if self._example_of(x) != self._example:
            self._follow_new_shape(x, index)
        kept = self._measure(x, index)
        if (
            not (self._is_verified or self._reading.exact_activations)
            and self._has_too_much_slack()
        ):
            self._start(x, self._reading._replace(exact_activations=True))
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
            if node.name in self._smoothed:
                rows = np.asarray(tensor).reshape(-1, node.shape[-1])
                rows = np.concatenate([rows, self._channels.get(node.name, rows[:0])])
                self._channels[node.name] = np.stack([rows.min(0), rows.max(0)])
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
        masked = touched_by(self._carriers_of_never(), self._plan)
        if self._strict:
            refuse_floats(masked, ", since they meet the huge values of a mask")
        flags = [key for key in READINGS if getattr(self._reading, key)]
        flags += [FLOAT_OUTPUTS] * (self._recipe.outputs == "float")
        given = {flag: QParams(1) for flag in flags}
        choice = Choice(
            self._plan, self._arrays, self._recipes, self._ranges, self._channels, given
        )
        return choice.complete(self._in_float | {node.name for node in masked})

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


def _may_be_added_mask(x: jax.Array) -> bool:
    values = np.asarray(x)
    return jnp.issubdtype(x.dtype, jnp.floating) and (
        not values.any() or values.min() <= -LEAST_NEVER
    )


def _count_masks(plan: Plan) -> int:
    return sum(node.mask is not None for node in plan.nodes)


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
