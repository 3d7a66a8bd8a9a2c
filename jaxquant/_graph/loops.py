"""Finds and runs loops, among layers or among the nodes that become layers.

A loop's body is whatever depends on a `carry` or a `step`, up to its layer of the kind `loop`.
Outside the loop, a tensor of the body has all its time steps along axis 1.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

HEADS = ("carry", "step")
FRAME = (*HEADS, "loop", "collect")
LayerResults = dict[str, Any]  # the tuple of each layer's results, by the layer's name


def _name_of(source: Any) -> str:
    """Returns the name of an input, which a node holds as a node, and a layer as a name."""
    return getattr(source, "name", source)


def sources_of(item: Any) -> list[str]:
    return list(map(_name_of, item.inputs))


def carries_of(end: Any) -> list[tuple[Any, Any]]:
    """Returns each carry with its next value, from the inputs of the layer that ends a loop."""
    inputs = end.inputs[: 2 * dict(end.options)["carries"]]
    return list(zip(inputs[::2], inputs[1::2], strict=True))


class Loop(NamedTuple):
    end: Any
    body: list[Any]

    @property
    def inner(self) -> list[Any]:
        """Returns the body without its heads, which are the `carry` and `step` layers."""
        return [item for item in self.body if item.kind not in HEADS]

    def heads(self, kind: str) -> list[Any]:
        return [item for item in self.body if item.kind == kind]

    @property
    def successors(self) -> dict[str, str]:
        """Maps the name of each carry to the name of its next value."""
        return {_name_of(carry): _name_of(after) for carry, after in carries_of(self.end)}

    @property
    def places(self) -> range:
        """Returns the indices of the time steps, in the order in which they run."""
        options = dict(self.end.options)
        return range(options["length"])[:: -1 if options["reverse"] else 1]


def with_loops(items: Iterable[Any]) -> list[Any]:
    """Returns the items in order, with each loop's body gathered in a Loop just before its end."""
    inside: dict[str, Any] = {}
    found = []
    for item in items:
        if item.kind == "loop":
            needed = set(sources_of(item))
            for name in reversed(inside):
                if name in needed:
                    needed.update(sources_of(inside[name]))
            needed &= inside.keys()
            for name, unused in inside.items():
                if not needed.isdisjoint(sources_of(unused)):
                    needed.add(name)
            body = [inside.pop(name) for name in list(inside) if name in needed]
            found += [Loop(item, body), item]
        elif item.kind in HEADS or any(name in inside for name in sources_of(item)):
            inside[item.name] = item
        else:
            found.append(item)
    return found


def run_loop(
    loop: Loop,
    results: LayerResults,
    run_inner: Callable[[LayerResults], LayerResults],
    wanted: Container[str] | None = None,
    is_eager: bool = False,
) -> LayerResults:
    """Runs a loop, and returns its body's results, or the `wanted` ones, over all time steps.

    Args:
        results: The results of the layers before the loop, and the initial value of each carry.
        run_inner: Computes the results of one time step, from `results` and that step's heads.
        is_eager: Whether to loop in Python, which compiles nothing anew, instead of scanning.
    """
    successors = loop.successors
    names = [item.name for item in loop.body if wanted is None or item.name in wanted]
    carried = {name: results[name][0] for name in successors}
    sequences = {head.name: results[sources_of(head)[0]][0] for head in loop.heads("step")}

    def step(carried: LayerResults, slices: LayerResults) -> tuple[LayerResults, LayerResults]:
        found = run_inner(results | {name: (x,) for name, x in (carried | slices).items()})
        next_carried = {name: found[after][0] for name, after in successors.items()}
        return next_carried, {name: found[name] for name in names}

    if not is_eager:
        by_step = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), sequences)
        stacks = jax.lax.scan(step, carried, by_step, len(loop.places), loop.places.step < 0)[1]
        return jax.tree.map(lambda y: jnp.moveaxis(y, 0, 1) if y.ndim > 1 else y, stacks)
    steps: dict[int, LayerResults] = {}
    on_host = jax.tree.map(np.asarray, sequences)
    for place in loop.places:
        carried, steps[place] = step(carried, jax.tree.map(lambda x, at=place: x[:, at], on_host))
    in_order = (steps[place] for place in sorted(loop.places))
    return jax.tree.map(lambda *ys: jnp.asarray(np.stack(ys, 1)), *in_order)
