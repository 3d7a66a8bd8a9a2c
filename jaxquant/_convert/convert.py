"""A float function and its scales to a Model."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxquant._convert.calibrate import check_finite_weights
from jaxquant._convert.integer_layers import integer_arrays, kind_and_options
from jaxquant._convert.plan import analyse
from jaxquant._convert.scales import Scales, check_fit, check_scales
from jaxquant._graph.exported import export_function
from jaxquant._graph.layer import Graph
from jaxquant._graph.model import Model
from jaxquant._graph.signature import ResultKeys
from jaxquant._tracing.functions import Function, arrays_of, as_input
from jaxquant._types.arguments import as_flag, is_concrete
from jaxquant.ops._packing import pack


def convert(
    fn: Function, scales: Scales, weights: Any, example_x: Any, *, strict: bool = False
) -> Model:
    """The integer model of `fn`, whose dequantized result is exactly that of `simulate`.

    Args:
        fn: As `calibrate` took it.
        scales: What `calibrate` gave, perhaps trained since.
        weights: The float weights, perhaps trained since.
        example_x: An input, of which only shapes and dtypes count. The model takes any batch size,
            and a saved file starts out with this one.
        strict: Whether a step that has no integer layer is an error, or runs in float.
    """
    scales, x = check_scales(scales), as_input("example_x", example_x)
    if not all(leaf.size for leaf in jax.tree.leaves(x)):
        raise ValueError(
            f"example_x must not be empty, got shape {jax.tree.map(jax.numpy.shape, x)}"
        )
    plan = analyse(fn, weights, x)
    if as_flag("strict", strict):
        plan.refuse_floats()
    check_fit(plan, scales)

    @jax.jit
    def quantized(arrays: Sequence[Any], scales: Scales) -> tuple[Any, dict[str, Any]]:
        constants, found = plan.constants(arrays), dict[str, Any]()
        for node in plan.nodes:
            inputs = [found[source.name].get("to") for source in node.inputs]
            found[node.name] = integer_arrays(node, constants[node.name], scales, inputs)
        return constants, found

    constants, by_node = quantized(arrays_of(weights), scales)
    if all(map(is_concrete, jax.tree.leaves(constants))):
        check_finite_weights(plan, constants)
    graph, tensors = Graph(), jax.eval_shape(plan.tensors, x)
    for node in plan.nodes:
        arrays, (kind, options) = by_node[node.name], kind_and_options(node, scales)
        if kind == "input":
            dtype = arrays["to"].qtype.dtype if node.is_real else node.dtype
            graph.add_input(node.name, tensors[node.name].shape, dtype, arrays.get("to"))
            continue
        if "w" in arrays:
            arrays["w"] = pack(arrays["w"], options.get("groups", 1))
        if kind == "float":
            examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs]
            function = export_function(
                node.name, options["function"], arrays["constants"], examples
            )
            options = {"function": function}
        inputs = [graph.layers[source.name] for source in node.inputs]
        try:
            graph.add(node.name, kind, inputs, arrays, **options)
        except ValueError as error:
            raise ValueError(f"layer {node.name!r}: {error}") from None
    outputs = [graph.layers[node.name] for node in plan.outputs]
    return Model._of(graph, outputs, ResultKeys.of(plan.structure))
