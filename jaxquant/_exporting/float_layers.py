"""Replaces the layers in float that have no operator of their own, before a file is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.expansion import NoOperator, expand
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.loops import Loop, with_loops
from jaxquant._graph.names import unused_name
from jaxquant._graph.passes import rewritten, varying_layers
from jaxquant._graph.target import Target
from jaxquant._tracing.primitives import ELEMENTWISE, RESHAPES
from jaxquant._types.qarray import QArray
from jaxquant.ops.formats.packed import unpacked


def with_simple_floats(layers: Sequence[Layer], target: Target, file: str) -> list[Layer]:
    """Returns layers that compute the same, and that each have a writer. Names stay as they are.

    The layers must have their constants folded. `file` is what an error message calls the format.
    """
    varying = varying_layers(layers)
    in_loops = {x.name for item in with_loops(layers) if isinstance(item, Loop) for x in item.body}
    lacked = ["gelu"] if target.lacks_operator("GELU", "float32") else []
    results: dict[str, list[Layer]] = {}

    def replace(graph: Graph, layer: Layer) -> Layer:
        options, inputs = dict(layer.options), [graph.layers[name] for name in layer.inputs]
        if layer.kind == "float" or (layer.kind in lacked and not layer.holds_codes):
            try:
                found = _expanded(graph, layer, inputs, varying, lacked, layer.name in in_loops)
            except NoOperator as error:
                raise _refusal(layer, error.args[0], file) from None
            results[layer.name] = found
            return _as_copy_of(layer, found[0])
        if layer.kind == "result" and layer.inputs[0] in results:
            return _as_copy_of(layer, results[layer.inputs[0]][options["index"]])
        return _on_floats(graph, layer, *inputs) if "to" in options else layer

    return list(rewritten(layers, replace).values())


def _refusal(layer: Layer, step: str, file: str) -> ValueError:
    lines = dict(layer.options)["function"].lines
    # The layer's program may have the step under another name than the user's function.
    unusual = (name for name in lines if name not in ELEMENTWISE | RESHAPES)
    step = step if step in lines else next(unusual, step)
    place = f" at {lines[step]}" if lines.get(step) else ""
    return ValueError(
        f"{file} cannot hold layer {layer.name!r}: there is no operator for the step "
        f"{step}{place}; write that step another way, or leave it to the caller"
    )


def _floats(graph: Graph, x: Layer) -> Layer:
    return graph.add(f"{x.name}/floats", "dequantize", [x], {}) if x.holds_codes else x


def _reshaped(graph: Graph, x: Layer, shape: Sequence[int]) -> Layer:
    if x.shape == tuple(shape):
        return x
    return graph.add(f"{x.name}/reshaped", "reshape", [x], {}, shape=(-1, *shape[1:]))


def _as_copy_of(layer: Layer, result: Layer) -> Layer:
    """Returns the layer as a cast or a copy of the one that now computes its result."""
    if layer.holds_codes:
        return layer._replace(
            kind="quantize", inputs=(result.name,), options=(), arrays={"to": layer.params}
        )
    options = (("shape", (-1, *layer.shape[1:])),)
    return layer._replace(kind="reshape", inputs=(result.name,), options=options, arrays={})


def _on_floats(graph: Graph, layer: Layer, x: Layer) -> Layer:
    """Returns the float form of a product that scales its integer sums, which no operator does."""
    w = unpacked(layer.arrays["w"])
    bias = np.float32(layer.arrays["bias"]) * np.ravel(x.arrays["to"].scale * w.scale)
    options = tuple(option for option in layer.options if option[0] != "to")
    return layer._replace(
        inputs=(_floats(graph, x).name,), options=options, arrays={"w": w, "bias": bias}
    )


def _expanded(
    graph: Graph,
    layer: Layer,
    inputs: Sequence[Layer],
    varying: Mapping[str, Layer],
    lacked: Sequence[str],
    is_in_loop: bool,
) -> list[Layer]:
    """Adds the layers that compute a float layer, and returns the one for each of its results."""
    first = next(x for x in graph.layers.values() if x.kind == "input")
    batch, options = first.shape[0], dict(layer.options)
    in_float: Any = KINDS[layer.kind].in_float
    function = options.get("function") or (lambda _, xs: in_float(*xs, **options))
    fixed = {i: _real_values(x) for i, x in enumerate(inputs) if x.name not in varying}
    own = [x for x in inputs if x.name in varying]
    shapes: list[tuple[int, ...]] = []

    stored = layer.arrays.get("constants", ()), fixed

    def of_one_example(traced: Any, xs: list[jax.Array]) -> list[jax.Array]:
        # Patterns must know the values of indices, and so those are not traced as weights are.
        constants = jax.tree.map(
            lambda a, known: a if jnp.issubdtype(a.dtype, jnp.floating) else np.asarray(known),
            traced,
            stored,
        )
        rows = (x.reshape(-1, *like.shape[1:]) for x, like in zip(xs, own, strict=True))
        tensors = [constants[1][i] if i in fixed else next(rows) for i in range(len(inputs))]
        ys = jax.tree.leaves(getattr(function, "inline", function)(constants[0], tensors))
        shapes[:] = [(batch * y.shape[0], *y.shape[1:]) for y in ys]
        return [y if len(y) == 1 else y[None] for y in ys]

    # A tensor in which an example has several rows gets an axis for the examples.
    given = [
        _reshaped(
            graph,
            _floats(graph, x),
            x.shape if x.shape[0] == batch else (batch, x.shape[0] // batch, *x.shape[1:]),
        )
        for x in own
    ]
    inner, outputs = expand(
        of_one_example, stored, given, graph.target.name, lacked_kinds=lacked, unrolls=is_in_loop
    )
    made = {x.name: outer for x, outer in zip(inner, given, strict=False)}
    for x in inner[len(given) :]:
        name = unused_name(f"{layer.name}/{x.name}", graph.layers)
        renamed = x._replace(name=name, inputs=tuple(made[source].name for source in x.inputs))
        made[x.name] = graph.layers[name] = renamed
    return [
        _reshaped(graph, made[name], shape) for name, shape in zip(outputs, shapes, strict=True)
    ]


def _real_values(constant: Layer) -> Any:
    values = constant.arrays["values"]
    return QArray(values, constant.arrays["to"]).dequantize() if constant.holds_codes else values
