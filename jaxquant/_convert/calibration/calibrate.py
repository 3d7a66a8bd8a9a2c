"""Chooses the quantization parameters of a whole function, from batches of its input."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from tqdm import tqdm

from jaxquant._convert.calibration import verdict
from jaxquant._convert.calibration.choosing import Chooser, Observations
from jaxquant._convert.calibration.observing import Observer
from jaxquant._convert.calibration.rollout import Rollout
from jaxquant._convert.calibration.search.search import Search, Trial
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import is_measured, write_scales
from jaxquant._convert.state import explaining_state
from jaxquant._graph.signature import result_names
from jaxquant._graph.target import DEFAULT_TARGET, as_target
from jaxquant._recipe.recipe import Recipe
from jaxquant._tracing.functions import Call, Function, as_input, check_function, trace
from jaxquant._types.arguments import as_flag, require_instance
from jaxquant._types.qparams import QParams


def calibrate(
    fn: Function,
    weights: Any,
    batches: Iterable[Any],
    *,
    recipe: Recipe | None = None,
    target: str = DEFAULT_TARGET,
    strict: bool = False,
    progress: bool = True,
) -> dict[str, QParams]:
    """Runs `fn` on each batch, and chooses the types and parameters of every layer.

    Unless the recipe states a type for the activations, it starts from 8 bits. If that misses the
    recipe's `min_snr`, it searches for the cheapest changes that reach it.

    Args:
        fn: A pure function `fn(weights, x)` that treats each example along axis 0 on its own.
        weights: Any pytree, such as a Flax or Equinox model. Its paths name the layers.
        batches: Values of `x`, from any iterable. Their sizes may differ. Only a sample
            of their examples is kept.
        recipe: The types and methods, and the accuracy to reach.
        target: The runtime to deploy on. The search prefers types that run fast there, and the
            scales make it the default target of `convert` and `simulate`.
        strict: Whether the model must stay in integers. An operation that has no integer layer is
            then an error, and so is a search that fails.
        progress: Whether to say on standard error what a search chose, and to show progress bars
            there if it is a terminal.

    Returns:
        The parameters of each layer's result under its name, and of its weights under
        "name/weights". A layer that runs in float has "name/float" for its result.

    Warns:
        UserWarning: If a stated type, or narrow weights, give a poor result on the sample.
    """
    check_function(fn)
    recipe, strict = Recipe() if recipe is None else recipe, as_flag("strict", strict)
    require_instance("recipe", recipe, Recipe)
    runtime = as_target(target)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be an iterable of inputs, got {type(batches).__name__}")
    observer = None
    # With None, tqdm shows its bar only on a terminal, and so fills no log.
    is_hidden = None if as_flag("progress", progress) else True
    for index, batch in enumerate(tqdm(batches, "calibrating", unit="batch", disable=is_hidden)):
        explaining = _explaining_first_batch(fn, weights, batches, batch)
        with contextlib.nullcontext() if observer else explaining:
            x = as_input(f"batch {index}", batch)
            if not all(leaf.size for leaf in jax.tree.leaves(x)):
                continue
            with explaining_state("the first batch", recipe.state or ()):
                observer = observer or Observer(Call(fn, weights, x), recipe, strict, runtime.name)
        observer.observe(x, index)
    if observer is None:
        raise ValueError("batches must hold at least one batch with an example in it, got none")
    seen, sample = observer.finish()

    # The bar appears with the first model that is tried beside the recipe's own.
    with tqdm(desc="searching", unit=" models", disable=is_hidden, delay=1, leave=False) as bar:

        def search_with(recipe: Recipe) -> Search:
            return Search(Chooser(seen, recipe), sample, runtime, strict, bar.update)

        search = search_with(recipe)
        _refuse_inputs_of_zeros(seen, search.first)
        best = search.run()
        complaints = _clipped_masks(seen, best)
        if isinstance(sample, Rollout):
            complaints += sample.complaints()
        if verdict.is_poor(search, best):
            if strict and recipe.activations is None and search.has_default_weights:
                raise ValueError(
                    f"with strict=True the model must stay in integers, but at best "
                    f"{verdict.fault(search, best)}, where min_snr is {recipe.min_snr:g}; drop "
                    "strict, or state a lower min_snr or a type for the activations"
                )
            complaints.insert(0, verdict.complaint(search, best, search_with))
    if progress and not (search.first.reaches(search.wanted) or search.is_stated):
        print(verdict.summary(search, best), file=sys.stderr)
    for complaint in complaints:
        warnings.warn(f"quantized with these scales, {complaint}", stacklevel=2)
    return write_scales(best.graph, best.choices)


@contextlib.contextmanager
def _explaining_first_batch(fn: Function, weights: Any, batches: Any, batch: Any) -> Iterator[None]:
    """Explains the error if `batches` is a single batch, or if a batch holds labels beside `x`."""

    def fits(x: Any) -> bool:
        with contextlib.suppress(Exception):
            return bool(trace(Call(fn, weights, as_input("x", x))))
        return False

    try:
        yield
    except Exception as error:  # It is the user's function that raises, and so it can be anything.
        if hasattr(batches, "shape") and not fits(batch) and fits(batches):
            raise TypeError(
                f"batches must be an iterable of batches, but it is one batch, of shape "
                f"{tuple(batches.shape)}; put it in a list, as in [x]"
            ) from error
        if not isinstance(batch, Mapping | list | tuple) or not batch or fits(batch):
            raise
        keys = batch if isinstance(batch, Mapping) else [0]
        for key in (key for key in keys if fits(batch[key])):
            raise TypeError(
                f"each batch goes to fn whole, as its argument x, but fn fails on a "
                f"{type(batch).__name__} of {len(batch)} and takes its item {key!r}; pass only "
                f"that, as in (batch[{key!r}] for batch in batches)"
            ) from error
        raise


def _refuse_inputs_of_zeros(seen: Observations, trial: Trial) -> None:
    """Raises ValueError if an input was zero in all batches, yet its range is needed for codes."""
    inputs = (x.name for x in seen.graph.nodes if x.kind == "input" and is_measured(x))
    sources = {name: name for name in inputs if not seen.ranges[name].width}
    for node in typed_graph(trial.graph, trial.choices).nodes if sources else ():
        for x in (x for x in node.operands if x.name in sources and x.is_real):
            if x.gives_codes or node.gives_codes:
                raise ValueError(
                    f"the input {sources[x.name]!r} must show its range in some batch, but was "
                    "all zeros in every one; calibrate on values that it has in use, such as the "
                    "states that fn itself gives"
                )
            sources[node.name] = sources[x.name]


def _clipped_masks(seen: Observations, trial: Trial) -> list[str]:
    """Returns a warning for each quantized result that holds the fill values of a mask."""
    graph = trial.graph
    return [
        f"the huge values of a mask in {name} are clipped to the range of the rest. "
        'Try Recipe(outputs="float")'
        for node, name in zip(graph.outputs, result_names(graph.structure), strict=True)
        if node.name in seen.fills and not graph.options.float_outputs
    ]
