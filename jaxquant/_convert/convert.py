"""Converts a float function and its scales to a Model."""

from typing import Any

import jax

from jaxquant._convert.adjustments import factors_of_tensors
from jaxquant._convert.lower import lower
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Scales, check_scales, target_of
from jaxquant._convert.state import (
    explaining_state,
    kept_results,
    states_of,
    turn_inputs_into_state,
)
from jaxquant._graph.model import Model
from jaxquant._graph.signature import Signature
from jaxquant._legacy.scales import matched_to_scales
from jaxquant._recipe.options import options_of
from jaxquant._tracing.examples import trace_example
from jaxquant._tracing.functions import Call, Function, as_input
from jaxquant._types.arguments import as_flag, is_concrete


def convert(
    fn: Function,
    scales: Scales,
    weights: Any,
    example_x: Any,
    *,
    strict: bool = False,
    target: str | None = None,
) -> Model:
    """Returns the quantized model of `fn`, whose dequantized result is exactly that of `simulate`.

    Args:
        fn: The function that `calibrate` took.
        scales: What `calibrate` gave, perhaps trained since.
        weights: The float weights, perhaps trained since.
        example_x: An input, of which only shapes and dtypes count. The model takes any batch size,
            and a saved file starts out with this one.
        strict: Whether an operator that has no integer layer is an error, or runs in float.
        target: The runtime whose integers it computes: "reference" for LiteRT's reference kernels,
            "xnnpack" for its default interpreter, "micro" for TensorFlow Lite Micro, or
            "onnxruntime". By default it is the one that `calibrate` was given.
    """
    scales, x = check_scales(scales), as_input("example_x", example_x)
    if not all(leaf.size for leaf in jax.tree.leaves(x)):
        raise ValueError(
            f"example_x must not be empty, got shape {jax.tree.map(jax.numpy.shape, x)}"
        )
    call, target = Call(fn, weights, x), target_of(scales, target)
    with explaining_state("example_x", dict(options_of(scales).state)):
        example = trace_example(call)
    matched = matched_to_scales(example, x, scales, as_flag("strict", strict))
    graph = typed_graph(matched.graph, matched.choices, target)
    layers = lower(graph, call.arrays, x, target)
    successors = {x.input.name: graph.outputs[x.result].name for x in states_of(graph)}
    turn_inputs_into_state(layers, successors)
    inputs = [name for name, x in layers.layers.items() if x.kind == "input"]
    kept = kept_results(graph)
    is_known = all(map(is_concrete, jax.tree.leaves(scales)))
    factors = factors_of_tensors(matched.graph, matched.choices) if is_known else {}
    listed = tuple((name, tuple(vector.ravel().tolist())) for name, vector in factors.items())
    signature = Signature.of(graph.structure, kept, inputs, matched.options, listed)
    return Model._of(layers, [layers.layers[graph.outputs[i].name] for i in kept], signature)
