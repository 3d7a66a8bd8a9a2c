"""Splits a graph into stretches of native layers, and the layers between them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._graph.batches import in_chunks
from jaxquant._graph.layer import Layer, advance, advance_outside_loops, on_kernels, start_loop
from jaxquant._graph.loops import FRAME, LayerResults, Loop, run_loop, with_loops
from jaxquant._graph.passes import varying_layers, without_unused
from jaxquant._graph.plan.native_layers import RESHAPE, NativeForm, NativeLayers
from jaxquant._graph.plan.stretch import Stretch
from jaxquant._runtime import backend as backends
from jaxquant._runtime.sharding import explicit_mesh
from jaxquant._types.arguments import is_concrete

_COPIES = (RESHAPE, "move", "join_channels", "slice_channels")


def can_plan(xs: Sequence[jax.Array]) -> bool:
    """Returns whether the back end, and these inputs' shapes and sharding, allow native plans."""
    is_static = all(isinstance(size, int) for x in xs for size in x.shape)
    is_whole = explicit_mesh(map(jax.typeof, xs)) is None
    return backends.requested() != backends.JNP and is_static and is_whole


def evaluate_by_plans(
    layers: Sequence[Layer], native: NativeLayers, names: Sequence[str], xs: list[jax.Array]
) -> list[jax.Array]:
    """Computes the tensors of the named layers from the input tensors `xs`, using native plans.

    `layers` are those of `native`, except that arrays which no plan takes may be traced.
    """
    needed = without_unused(layers, names)
    by_name, varying = {layer.name: layer for layer in needed}, varying_layers(needed)
    inputs = [layer.name for layer in needed if layer.kind == "input"]
    fixed = [layer for layer in needed if layer.name not in varying]
    planner, is_resizable = _Planner(native, by_name), native.is_resizable
    runs = planner.runs(_masks_first([x for x in varying.values() if x.kind != "input"]))
    # A plan keeps its own tensors in the cache, however large the batch.
    is_one_plan = len(runs) == 1 and not isinstance(runs[0], Loop) and bool(runs[0].forms)

    def run_all(xs: list[jax.Array]) -> list[jax.Array]:
        results = advance(fixed, by_name, {n: (x,) for n, x in zip(inputs, xs, strict=True)})
        examples, chunked = xs[0].shape[0] if is_resizable else 1, is_resizable and is_one_plan
        results = planner.advance(runs, set(names), examples, chunked, results)
        return [results[name][0] for name in names]

    whole = on_kernels(needed, run_all)
    return in_chunks(whole, layers, xs) if is_resizable and not is_one_plan else whole(xs)


def _masks_first(layers: Sequence[Layer]) -> list[Layer]:
    """Puts first the layers that depend on no codes, such as masks, so they split no stretch."""
    later = {layer.name for layer in layers if layer.holds_codes or layer.kind in FRAME}
    for layer in layers:
        if not later.isdisjoint(layer.inputs):
            later.add(layer.name)
    return sorted(layers, key=lambda layer: layer.name in later)


class _Run(NamedTuple):
    layers: list[Layer]
    forms: list[tuple[Layer, NativeForm]]  # empty unless the layers are worth a plan


class _Planner:
    def __init__(self, native: NativeLayers, by_name: Mapping[str, Layer]) -> None:
        self._native, self._by_name = native, by_name

    def runs(self, layers: Sequence[Layer]) -> list[_Run | Loop]:
        """Groups the layers into loops, runs that a plan computes, and runs that XLA computes."""

        def with_form(layer: Any) -> tuple[Any, NativeForm | None]:
            is_fixed = isinstance(layer, Layer) and all(map(is_concrete, jax.tree.leaves(layer)))
            return layer, self._native.form_of(layer) if is_fixed else None

        runs: list[_Run | Loop] = []
        found = map(with_form, with_loops(layers))
        for (is_loop, _), group in itertools.groupby(
            found, lambda p: (isinstance(p[0], Loop), p[1] is None)
        ):
            pairs = list(group)
            forms = [(self._native.layers[layer.name], form) for layer, form in pairs if form]
            # Layers that only copy elements need no plan, as XLA fuses them into their neighbours.
            computes = any(call.name not in _COPIES for _, form in forms for call in form.calls)
            items = [layer for layer, _ in pairs]
            runs += items if is_loop else [_Run(items, forms if computes else [])]
        return runs

    def advance(
        self,
        runs: list[_Run | Loop],
        wanted: set[str],
        examples: int,
        is_chunked: bool,
        results: LayerResults,
    ) -> LayerResults:
        """Adds the runs' results. With `is_chunked`, a plan's fallback splits a large batch."""
        by_name, varying = self._by_name, self._native.shapes
        last_use = {
            name: index
            for index, run in enumerate(runs)
            for layer in (run.body if isinstance(run, Loop) else run.layers)
            for name in layer.inputs
        } | dict.fromkeys(wanted, len(runs))
        for index, run in enumerate(runs):
            if isinstance(run, Loop):
                later = {layer.name for layer in run.body if last_use.get(layer.name, 0) > index}
                start_loop(run, by_name, results)
                inner = functools.partial(
                    self.advance, self.runs(run.inner), later, examples, False
                )
                results |= run_loop(run, results, inner, later)
            elif not run.forms:
                advance_outside_loops(run.layers, by_name, results)
            else:
                read = {name: None for layer in run.layers for name in layer.inputs}
                inputs = [name for name in read if name in results and name in varying]
                outputs = [x.name for x in run.layers if last_use.get(x.name, 0) > index]
                own = [layer for layer, _ in run.forms]
                one_by_one = functools.partial(_one_by_one, self._native, own, inputs, outputs)
                if is_chunked:
                    everything = list(self._native.layers.values())
                    one_by_one = functools.partial(in_chunks, one_by_one, everything)
                stretch = Stretch(self._native, run.forms, inputs, outputs, examples, one_by_one)
                ys = stretch.run([results[name][0] for name in inputs])
                results.update((name, (y,)) for name, y in zip(outputs, ys, strict=True))
        return results


def _one_by_one(
    native: NativeLayers,
    run: Sequence[Layer],
    inputs: Sequence[str],
    outputs: Sequence[str],
    xs: list[jax.Array],
) -> list[Any]:
    """Computes a stretch layer by layer, without a plan, from its input tensors `xs`."""
    results: LayerResults = {name: (x,) for name, x in zip(inputs, xs, strict=True)}
    advance([*native.constants_of(run), *run], native.layers, results)
    return [results[name][0] for name in outputs]
