"""A float function and its scales to a Model."""

from typing import Any

import jax

from jaxquant._convert.calibrate import check_finite_weights
from jaxquant._convert.fitting import fitted
from jaxquant._convert.integer_layers import kind_and_options, quantize_layer
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Scales, check_scales, quantizations
from jaxquant._graph.exported import export_function
from jaxquant._graph.kind import REFERENCE, XNNPACK, as_target
from jaxquant._graph.layer import Graph
from jaxquant._graph.model import Model
from jaxquant._graph.signature import ResultKeys
from jaxquant._tracing.examples import trace_example
from jaxquant._tracing.functions import Call, Function, as_input
from jaxquant._types.arguments import as_flag, is_concrete
from jaxquant.ops._packing import pack


def convert(
    fn: Function,
    scales: Scales,
    weights: Any,
    example_x: Any,
    *,
    strict: bool = False,
    target: str = REFERENCE,
) -> Model:
    """The integer model of `fn`, whose dequantized result is exactly that of `simulate`.

    Args:
        fn: As `calibrate` took it.
        scales: What `calibrate` gave, perhaps trained since.
        weights: The float weights, perhaps trained since.
        example_x: An input, of which only shapes and dtypes count. The model takes any batch size,
            and a saved file starts out with this one.
        strict: Whether a step that has no integer layer is an error, or runs in float.
        target: The runtime whose integers it computes: "reference" for LiteRT's reference kernels,
            "xnnpack" for its default interpreter, or "micro" for TensorFlow Lite Micro.
    """
    scales, x = check_scales(scales), as_input("example_x", example_x)
    if not all(leaf.size for leaf in jax.tree.leaves(x)):
        raise ValueError(
            f"example_x must not be empty, got shape {jax.tree.map(jax.numpy.shape, x)}"
        )
    call, target = Call(fn, weights, x), as_target(target)
    plan, scales = fitted(trace_example(call), x, scales, as_flag("strict", strict), target)
    constants, by_node = plan.constants(call.arrays), quantizations(plan, scales)
    if all(map(is_concrete, jax.tree.leaves(constants))):
        check_finite_weights(plan, constants)
    graph, tensors = Graph(target), jax.eval_shape(plan.tensors, x)
    for node in plan.nodes:
        if node.kind == "input":
            # With parameters, a call takes integers for codes. That would be wrong for ids.
            params: Any = node.pixels or (None if node.is_exact else scales.get(node.name))
            dtype = params.qtype.dtype if node.gives_codes else node.dtype
            options = {"takes_floats": False} if node.pixels else {}
            graph.add_input(node.name, tensors[node.name].shape, dtype, params, **options)
        else:
            try:
                arrays = quantize_layer(constants[node.name], by_node[node.name], form=node.form)
                _add_layer(graph, node, arrays)
            except ValueError as error:
                raise ValueError(f"layer {node.name!r}: {error}") from None
    outputs = [graph.layers[node.name] for node in plan.outputs]
    inputs = [node.name for node in plan.nodes if node.kind == "input"]
    return Model._of(graph, outputs, ResultKeys.of(plan.structure, inputs))


def _add_layer(graph: Graph, node: Node, arrays: dict[str, Any]) -> None:
    inputs = [graph.layers[source.name] for source in node.inputs]
    if node.kind == "result":
        graph.add_result(node.name, inputs[0], node.options["index"], None)
        return
    kind, options = kind_and_options(node.form)
    if "w" in arrays and kind != "conv_transpose":  # which arranges its own
        arrays["w"] = pack(arrays["w"], options.get("groups", 1))
    if (kind, graph.target) == ("matmul", XNNPACK) and is_concrete(
        zero_point := inputs[1].arrays["to"].zero_point
    ):
        options["suits_xnnpack"] = bool(zero_point.round() == 0)
    if kind == "float":
        examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs]
        shared = tuple(index for index, x in enumerate(node.inputs) if x.kind == "constant")
        options = {
            "function": export_function(node.name, node.form, arrays["constants"], examples, shared)
        }
    graph.add(node.name, kind, inputs, arrays, **options)
