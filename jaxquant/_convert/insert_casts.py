"""The third pass, which puts a cast before each input that lacks the type that its reader takes."""

import dataclasses
import itertools
from typing import Any

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.scales import Choice, derived_name
from jaxquant._convert.state import states_of
from jaxquant._convert.typed import Holds, TensorType, TypedNode
from jaxquant._graph.kind import Width


def insert_casts(graph: NodeGraph) -> NodeGraph:
    """Returns the graph with the quantize, dequantize and requantize nodes that its types need."""
    names = {node.name for node in graph.nodes}
    nodes: dict[str, TypedNode] = {}

    def cast(kind: str, x: TypedNode, name: str, to: TensorType, **fields: Any) -> TypedNode:
        made = TypedNode(kind, [x], x.shape, {}, name=name, has_scale=False, type=to, **fields)
        return nodes.setdefault(name, made)

    def cast_to_hold(x: TypedNode, holds: Holds | None) -> TypedNode:
        if holds is None or {holds, x.type.holds} != {"codes", "floats"}:
            return x
        kind = "quantize" if holds == "codes" else "dequantize"
        name, choice = derived_name(x, holds, names), Choice(narrow=x.choice.narrow)
        return cast(kind, x, name, x.type._replace(holds=holds), choice=choice)

    def cast_to_width(x: TypedNode, rule: Width, bits: int) -> TypedNode:
        if not x.gives_codes or rule == "any" or x.type.bits == bits:
            return x
        if bits == 8:
            name, choice = derived_name(x, "narrow", names), x.choice.narrow or Choice()
            return cast("requantize", x, name, TensorType("codes", 8), choice=choice)
        if rule == "at most":
            return x
        return cast("requantize", x, derived_name(x, "wide", names), TensorType("codes", 16))

    for node in graph.nodes:
        inputs: list[TypedNode] = []
        carries = 2 * node.options["carries"] if node.kind == "loop" else 0
        for index, (source, holds) in enumerate(zip(node.inputs, node.takes, strict=True)):
            x = cast_to_hold(nodes[source.name], holds)
            if index < carries and holds == "codes":  # It is the next value of the carry before it.
                name, to = derived_name(inputs[-1], "next", names), inputs[-1].type
                x = cast("requantize", x, name, to, shares_params_with=inputs[-1].name)
            inputs.append(x)
        if node.gives_codes and not node.in_float:
            widths = node.record.input_widths
            pairs = zip(inputs, itertools.chain(widths, itertools.repeat(widths[-1])), strict=False)
            inputs = [cast_to_width(x, rule, node.type.bits) for x, rule in pairs]
        nodes[node.name] = dataclasses.replace(node, inputs=inputs)
    outputs_hold: Holds | None = None if graph.options.float_outputs else "codes"
    states = {x.result: nodes[x.input.name] for x in states_of(graph)}
    outputs = [
        cast_to_hold(nodes[y.name], states[index].type.holds if index in states else outputs_hold)
        for index, y in enumerate(graph.outputs)
    ]
    for index, state in states.items():
        if state.gives_codes and not _shares_params(outputs[index].origin, state):
            name = derived_name(state, "next", names)
            outputs[index] = cast(
                "requantize", outputs[index], name, state.type, shares_params_with=state.name
            )
    return graph._replace(nodes=list(nodes.values()), outputs=outputs)


def _shares_params(origin: TypedNode, state: TypedNode) -> bool:
    """Returns whether a state's next value has the state's parameters, and shares them if it can.

    `origin` computes that value. With shared parameters the state is rounded only once in a time
    step, however training moves the scales.
    """
    is_free = origin.kind not in ("input", "carry") and not origin.shares_params_with
    has_own = origin.choice.result and (origin.choice.in_float or not origin.record.fixed_range)
    if is_free and has_own and origin.type.bits == state.type.bits:
        origin.shares_params_with = state.name
    return origin is state or origin.shares_params_with == state.name
