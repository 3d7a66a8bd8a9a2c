"""The one analysis that calibrate, simulate, convert and report share."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._model.analysis.nodes import Layout, Node, Nodes, plain_layout
from jaxquant._model.analysis.precise import bind_precisely
from jaxquant._model.analysis.program import Var, evaluate, flatten
from jaxquant._model.analysis.rules import apply_rules
from jaxquant._model.layer import unused_name
from jaxquant._types.arguments import as_floats, as_numbers

Function = Callable[[Any, Any], Any]


class Plan(NamedTuple):
    """The layers of `fn(weights, x)`, with the weights still to be filled in."""

    nodes: list[Node]  # inputs first
    outputs: list[Node]
    weights: list[Var]
    structure: Any  # of the function's result
    is_batched: bool  # if not, all of x is one example

    def constants(self, arrays: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Each node's float arrays, from the arrays among the weights."""
        values = dict(zip(self.weights, map(jnp.asarray, arrays), strict=True))

        def read(var: Var) -> jax.Array:
            return jnp.asarray(evaluate(var, values, bind_precisely))

        return {node.name: node.constants(read) if node.constants else {} for node in self.nodes}

    def tensors(self, x: Any) -> dict[str, jax.Array]:
        """The inputs by name."""
        return {
            node.name: (leaf if self.is_batched else leaf[None]).astype(node.dtype)
            for node, leaf in zip(self.nodes, jax.tree.leaves(x), strict=False)
        }

    def result(self, tensors: dict[str, jax.Array]) -> Any:
        """In the structure that the function gives."""
        leaves = [tensors[node.name] for node in self.outputs]
        return self.structure.unflatten(leaves if self.is_batched else [y[0] for y in leaves])

    def refuse_floats(self) -> None:
        if names := [node.name for node in self.nodes if node.kind == "float"]:
            raise ValueError(
                f"with strict=True every step of fn must have an integer layer, but these would "
                f"run in float: {', '.join(names)}"
            )


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def arrays_of(weights: Any) -> list[Any]:
    """Other leaves, such as the functions and flags in an Equinox module, are static."""
    return list(filter(is_array, jax.tree.leaves(weights)))


def with_arrays(weights: Any, arrays: Sequence[Any]) -> Any:
    replacements = iter(arrays)
    return jax.tree.map(lambda leaf: next(replacements) if is_array(leaf) else leaf, weights)


def as_input(name: str, x: Any) -> Any:
    """An array, or a pytree of arrays. Nested lists of numbers are one array of floats."""

    def is_leaf(node: Any) -> bool:
        return isinstance(node, list) and not any(map(is_array, jax.tree.leaves(node)))

    def as_array(leaf: Any) -> jax.Array:
        if not is_array(leaf):
            return as_floats(name, leaf)
        return jnp.asarray(leaf if leaf.dtype == bool else as_numbers(name, leaf))

    if not jax.tree.leaves(x):
        raise TypeError(f"{name} must be an array or a pytree of arrays, got {x!r}")
    return jax.tree.map(as_array, x, is_leaf=is_leaf)


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function of (weights, x), got {type(fn).__name__}")


def _described(array: Any, batch: int | None = None) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(
        aval.shape if batch is None else (batch, *aval.shape[1:]), aval.dtype
    )


def _trace(fn: Function, weights: Any, x: Any, batch: int | None) -> tuple[Any, Any]:
    def of_arrays(arrays: Sequence[Any], x: Any) -> Any:
        return fn(with_arrays(weights, arrays), x)

    inputs = jax.tree.map(functools.partial(_described, batch=batch), x)
    arrays = list(map(_described, arrays_of(weights)))
    return jax.make_jaxpr(of_arrays, return_shape=True)(arrays, inputs)


def _trace_one_example(fn: Function, weights: Any, x: Any) -> tuple[Any, Any, list[Layout]] | None:
    """Also gives each result's layout. None if the shapes show no batch on axis 0."""
    if len({leaf.shape[:1] for leaf in jax.tree.leaves(x)} | {()}) != 2:
        return None
    try:
        (one, result), (two, _) = (_trace(fn, weights, x, batch) for batch in (1, 2))
    except Exception:  # whatever fn raises for a shape that it was not written for
        return None
    layouts = []
    for single, double in zip(one.out_avals, two.out_avals, strict=True):
        layout = plain_layout(range(single.ndim))
        if single.ndim and double.shape == (2 * single.shape[0], *single.shape[1:]):
            layouts.append(layout[1:])
        elif double.shape == (2, *single.shape):
            layouts.append(layout)
        else:
            return None
    return one, result, layouts


def analyse(fn: Function, weights: Any, x: Any) -> Plan:
    check_function(fn)
    if traced := _trace_one_example(fn, weights, x):
        jaxpr, result, layouts = traced
    else:
        jaxpr, result = _trace(fn, weights, x, None)
        layouts = [plain_layout(range(aval.ndim)) for aval in jaxpr.out_avals]

    paths = [path for path, leaf in jax.tree.leaves_with_path(weights) if is_array(leaf)]
    arguments = [Var(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    for var, path in zip(arguments, paths, strict=False):
        var.weight = _path_name(path)
    nodes = Nodes()
    for var, (path, _) in zip(arguments[len(paths) :], jax.tree.leaves_with_path(x), strict=True):
        var.varies = True
        node = nodes.give(var, plain_layout(range(len(var.shape)))[bool(traced) :], "input", [])
        node.name = _path_name((jax.tree_util.DictKey("input"), *path))
        node.dtype = np.float32 if var.is_float else var.dtype

    steps, results = flatten(jaxpr, arguments)
    if not results or not all(var.varies and var.size for var in results):
        raise ValueError(f"fn must give arrays that depend on x and are not empty, got {result}")
    apply_rules(nodes, steps)
    outputs = list(map(nodes.arrange, results, layouts))
    return Plan(
        _named(_needed(nodes.all, outputs)),
        outputs,
        arguments[: len(paths)],
        jax.tree.structure(result),
        bool(traced),
    )


def _path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def _needed(nodes: list[Node], outputs: list[Node]) -> list[Node]:
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed or node.kind == "input"]


def _named(nodes: list[Node]) -> list[Node]:
    """A name that ends in "#" gets a number, and so does the kind of a node without one."""
    counts: collections.Counter[str] = collections.Counter()
    taken: set[str] = set()
    for node in nodes:
        stem = node.name or f"{node.kind}_#"
        wish = stem[:-1] + str(counts[stem]) if stem.endswith("#") else stem
        counts[stem] += 1
        node.name = unused_name(wish, taken)
        taken |= {node.name, f"{node.name}/weights", f"{node.name}/float"}
    return nodes
