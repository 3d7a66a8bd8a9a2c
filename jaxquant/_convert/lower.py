"""The last pass, which lowers each node to a layer for `convert`, `simulate` and `calibrate`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._convert.graph import NodeGraph, Tensors
from jaxquant._convert.nodes import Form, Node, walk, weights_key
from jaxquant._convert.typed import quantizations
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.float_function import stored_function
from jaxquant._graph.kind import Quantization
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import Graph, compute, with_params
from jaxquant._primitives.checks import staged
from jaxquant._primitives.quantize import quantize
from jaxquant._types.arguments import is_concrete
from jaxquant.ops.formats.pack import pack
from jaxquant.ops.formats.quad_panels import QUAD_PANELS


def kind_and_options(form: Form) -> tuple[str, dict[str, Any]]:
    """Returns the kind and the options of the layer that a node of this form becomes."""
    if form.in_float and not form.has_own_float_form:
        return "float", {"function": form}
    options = {name: value for name, value in form.options if name != "function"}
    gives_sums = form.has_integer_weights and not form.gives_codes
    return form.kind, options | ({"to": "float32"} if gives_sums else {})


def integer_arrays(form: Form, constants: dict[str, Any], params: Quantization) -> dict[str, Any]:
    """Returns the arrays of a node's layer, from its float constants and settled parameters."""
    if form.has_own_float_form:
        if params.weights is None:
            return constants
        key = weights_key(form.kind)
        return constants | {key: quantize(constants[key], params.weights)}
    kind, to = KINDS[kind_and_options(form)[0]], params.result if form.gives_codes else None
    arrays = kind.integer_arrays(constants, dict(form.options), params._replace(result=to))
    return arrays if to is None else {"to": to, **arrays}


@staged("form")
def quantize_layer(
    constants: dict[str, Any], params: Quantization, *, form: Form
) -> dict[str, Any]:
    """Returns the arrays of a node's layer. Layers of one form share the compiled code."""
    if form.has_integer_weights:
        params = settle(constants["w"], constants["bias"], params)[0]
    return integer_arrays(form, constants, params)


def run_layer(
    form: Form, arrays: dict[str, Any], params: Quantization, xs: Sequence[jax.Array], target: str
) -> tuple[jax.Array, ...]:
    """Returns the results of a node's layer on `xs`. For an input, `xs` holds its floats."""
    if form.kind == "input":
        return (quantize(xs[0], arrays["to"]).values if form.gives_codes else xs[0],)
    kind, options = kind_and_options(form)
    operands = list(zip(xs, params.inputs, strict=True))
    return compute(arrays, operands, kind=kind, options=tuple(options.items()), target=target)


def layer_runner(graph: NodeGraph, target: str) -> Callable[..., Iterator[tuple[Node, Any]]]:
    """Returns a function that runs the layers of the converted model on the inputs' tensors.

    The graph's nodes must hold their constants. The function yields each node with its tensor.
    Inside a JAX transformation, its `is_eager` must be False.
    """
    params, constants = quantizations(graph), graph.constants(())

    def run_layers(inputs: Tensors, is_eager: bool = True) -> Iterator[tuple[Node, Any]]:
        def run(node: Node, xs: list[jax.Array]) -> Any:
            given = [inputs[node.name]] if node.kind == "input" else xs
            return _run(
                constants[node.name], params[node.name], given, form=node.form, target=target
            )

        for node, results in walk(graph.nodes, run, is_eager):
            yield node, with_params(results[0], params[node.name].result)

    return run_layers


@staged("form", "target")
def _run(constants: Any, params: Quantization, xs: Any, *, form: Form, target: str) -> Any:
    return run_layer(form, quantize_layer(constants, params, form=form), params, xs, target)


def lower(graph: NodeGraph, arrays: Sequence[Any], x: Any, target: str) -> Graph:
    """Returns the layers of a typed graph, for these weights and an example input."""
    constants, params = graph.constants(arrays), quantizations(graph)
    if all(map(is_concrete, jax.tree.leaves(constants))):
        check_finite_weights(graph, constants)
    layers, tensors = Graph(target), jax.eval_shape(graph.tensors, x)
    for node in graph.nodes:
        if node.kind == "input":
            # An input with parameters reads integers as codes, which would be wrong for ids.
            to: Any = None if node.holds_ids else params[node.name].result
            dtype = to.qtype.dtype if node.gives_codes else node.dtype
            options = {"takes_floats": False} if node.pixels else {}
            layers.add_input(node.name, tensors[node.name].shape, dtype, to, **options)
            continue
        try:
            own = quantize_layer(constants[node.name], params[node.name], form=node.form)
            _add_layer(layers, node, own)
        except ValueError as error:
            raise ValueError(f"layer {node.name!r}: {error}") from None
    return layers


def _add_layer(graph: Graph, node: Node, arrays: dict[str, Any]) -> None:
    inputs = [graph.layers[source.name] for source in node.inputs]
    if node.kind == "result":
        graph.add_result(node.name, inputs[0], node.options["index"], None)
        return
    kind, options = kind_and_options(node.form)
    multiplies_codes = node.form.has_integer_weights or "dynamic" in options
    # Weights in blocks are not packed, and a transposed convolution lays out its own.
    has_blocks = kind == "dense" and getattr(arrays["w"], "scale", np.ones(1)).shape[0] > 1
    if multiplies_codes and not has_blocks and kind != "conv_transpose":
        arrays["w"] = pack(arrays["w"], options.get("groups", 1), format=QUAD_PANELS)
    if kind == "float":
        examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs]
        shared = tuple(index for index, x in enumerate(node.inputs) if x.kind == "constant")
        function = stored_function(node.name, node.form, arrays["constants"], examples, shared)
        options["function"] = dataclasses.replace(function, lines=node.lines)
    graph.add(node.name, kind, inputs, arrays, **options | graph.target.options_of(kind, inputs))


def check_finite_weights(graph: NodeGraph, constants: dict[str, Any]) -> None:
    """Checks that no array has NaN, and that weights and integer layers' biases are finite.

    Any other bias or constant may be infinite, as an attention mask is. A selection may choose NaN,
    as a look-up does for an index that is out of range.
    """
    selections = (x for x in graph.nodes if x.options.get("operation") == "where")
    chosen = {x.name for node in selections for x in node.inputs}
    for node in graph.nodes:
        for key, array in constants[node.name].items():
            if key != "constants" and not (key == "values" and node.name in chosen):
                must_be_finite = key == "w" or (key == "bias" and not node.form.in_float)
                if (~np.isfinite(array) if must_be_finite else np.isnan(array)).any():
                    raise ValueError(
                        f"weights must be finite, but layer {node.name!r} has NaN or infinity"
                    )
