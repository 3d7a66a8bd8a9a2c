"""Splits a graph into stretches of native layers, and the layers between them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxquant._graph.batches import in_chunks
from jaxquant._graph.layer import Layer, advance
from jaxquant._graph.passes import varying_layers, without_unused
from jaxquant._graph.plan.native_layers import RESHAPE, Form, NativeLayers
from jaxquant._graph.plan.stretch import Stretch
from jaxquant._runtime import backend as backends
from jaxquant._runtime.sharding import explicit_mesh

# XLA holds a plan's weights several times over, as text too. Layers past so many bytes of them run
# on their own: they are large enough to lose little by that.
_MAX_PLANNED_BYTES = 2**27
_MOVES = (RESHAPE, "move", "join_channels", "slice_channels")


def can_plan(xs: Sequence[jax.Array]) -> bool:
    is_static = all(isinstance(size, int) for x in xs for size in x.shape)
    is_whole = explicit_mesh(map(jax.typeof, xs)) is None
    return backends.requested() != backends.JNP and is_static and is_whole


def evaluate_by_plans(
    layers: Sequence[Layer],
    names: Sequence[str],
    xs: list[jax.Array],
    is_resizable: bool,
) -> list[jax.Array]:
    """The tensors of these names, from those of the inputs."""
    needed = without_unused(layers, names, lambda layer: layer.name)
    by_name, varying = {layer.name: layer for layer in needed}, varying_layers(needed)
    inputs = [layer.name for layer in needed if layer.kind == "input"]
    batch = by_name[inputs[0]].shape[0] if is_resizable else 1
    shapes = {
        n: (*(size // batch for size in x.shape[:1]), *x.shape[1:]) for n, x in varying.items()
    }
    native = NativeLayers(by_name, shapes)
    runs = _runs(native, [layer for layer in varying.values() if layer.kind != "input"])

    last_use = {
        name: index for index, (run, _) in enumerate(runs) for x in run for name in x.inputs
    }
    last_use |= dict.fromkeys(names, len(runs))
    fixed = [layer for layer in needed if layer.name not in varying]

    def run_all(xs: list[jax.Array]) -> list[jax.Array]:
        results = advance(fixed, by_name, {n: (x,) for n, x in zip(inputs, xs, strict=True)})
        for index, (run, forms) in enumerate(runs):
            if not forms:
                advance(run, by_name, results)
                continue
            taken = list({n: None for x in run for n in x.inputs if n in results and n in varying})
            given = [layer.name for layer in run if last_use[layer.name] > index]
            one_by_one = functools.partial(_one_by_one, fixed + run, by_name, taken, given)
            if is_resizable and len(runs) == 1:
                one_by_one = functools.partial(in_chunks, one_by_one, layers)
            examples = xs[0].shape[0] if is_resizable else 1
            stretch = Stretch(native, forms, taken, given, examples, one_by_one)
            ys = stretch.run([results[name][0] for name in taken])
            results.update((name, (y,)) for name, y in zip(given, ys, strict=True))
        return [results[name][0] for name in names]

    # A plan keeps its own tensors in the cache, however large the batch.
    is_one_plan = len(runs) == 1 and runs[0][1]
    return in_chunks(run_all, layers, xs) if is_resizable and not is_one_plan else run_all(xs)


def _runs(
    native: NativeLayers, layers: Sequence[Layer]
) -> list[tuple[list[Layer], list[tuple[Layer, Form]]]]:
    """Neighbouring layers, with their forms if they are worth a plan."""
    room, found = _MAX_PLANNED_BYTES, []
    for layer in layers:
        form = native.form_of(layer) if layer.nbytes <= room else None
        room -= layer.nbytes if form else 0
        found.append((layer, form))
    runs = []
    for _, group in itertools.groupby(found, lambda pair: pair[1] is None):
        pairs = list(group)
        forms = [(layer, form) for layer, form in pairs if form]
        # XLA can fuse what only moves into its neighbours.
        computes = any(call.name not in _MOVES for _, form in forms for call in form.calls)
        runs.append(([layer for layer, _ in pairs], forms if computes else []))
    return runs


def _one_by_one(
    run: Sequence[Layer],
    by_name: Mapping[str, Layer],
    taken: Sequence[str],
    given: Sequence[str],
    xs: list[jax.Array],
) -> list[Any]:
    results = advance(run, by_name, {name: (x,) for name, x in zip(taken, xs, strict=True)})
    return [results[name][0] for name in given]
