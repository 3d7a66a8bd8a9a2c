"""The variables in which a streaming model keeps its state."""

import dataclasses
from typing import Any

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.passes import varying_layers
from jaxquant._types.arguments import cast
from jaxquant.tflite._file import Tensor
from jaxquant.tflite._operator import OperatorReader, any_batch, check_shape
from jaxquant.tflite._tensors import CODES, PLAIN, has_codes, params_if_any, values_of


@dataclasses.dataclass
class _Variable:
    container: str
    name: str
    first: Tensor | None = None
    state: Layer | None = None  # what it holds when a call starts
    current: Layer | None = None


def _variable_named_by(op: OperatorReader, options: dict[str, Any]) -> _Variable:
    container, name = (
        (options.get(key) or b"").decode(errors="replace") for key in ("container", "sharedName")
    )
    return op.made.setdefault(("variable", container, name), _Variable(container, name))


def _variable(op: OperatorReader) -> _Variable:
    op.tensor(0)
    if not isinstance(found := op.made.get(op.operator.inputs[0]), _Variable):
        raise ValueError("its first input must come from VAR_HANDLE")
    return found


def _call_once(op: OperatorReader) -> None:
    assert op.file.start is not None
    handles = {}
    for name, inputs, outputs, _, options in op.file.start.operators:
        if name == "VAR_HANDLE":
            handles[outputs] = _variable_named_by(op, options)
        elif name == "ASSIGN_VARIABLE" and len(inputs) == 2 and inputs[:1] in handles:
            handles[inputs[:1]].first = op.file.start.tensors[inputs[1]]
        else:
            raise ValueError(f"the graph that it calls may only set variables, but has {name}")


def _handle(op: OperatorReader) -> None:
    op.made[op.operator.outputs[0]] = _variable_named_by(op, op.operator.options)


def _read(op: OperatorReader) -> None:
    variable, output = _variable(op), op.output
    if variable.current is None:
        if variable.first is None:
            raise ValueError(f"the variable {variable.name!r} must have a first value")
        check_shape(variable.name, variable.first.shape)
        values = values_of(variable.first, *CODES, *PLAIN)
        arrays = {
            "values": cast(values, values.dtype),
            "to": params_if_any(output),
        }
        variable.state = variable.current = op.graph.add(
            variable.name or "state", "state", [], arrays, next=None
        )
    x = variable.current
    if (x.dtype, x.holds_codes) != (output.type, has_codes(output)):
        raise ValueError(f"its output must be {x.dtype} like the variable, got {output.type}")
    op.add_layer("reshape", [x], shape=any_batch(x.shape))


def _assign(op: OperatorReader) -> None:
    _variable(op).current = op.layer(1)


def name_successors(graph: Graph, made: dict[Any, Any]) -> None:
    """Gives each state layer the name of its next value, once all operators have been read."""
    varying = varying_layers(graph.layers.values())
    for variable in made.values():
        if (
            isinstance(variable, _Variable)
            and (state := variable.state)
            and (after := variable.current)
        ):
            is_alike = (after.shape, after.dtype) == (state.shape, state.dtype)
            if not is_alike or after.name not in varying:
                raise ValueError(
                    f"the variable {variable.name!r} must be given a computed {state.dtype} of "
                    f"shape {state.shape}, got {after}"
                )
            graph.layers[state.name] = state._replace(options=(("next", after.name),))


def used_variables(made: dict[Any, Any]) -> tuple[tuple[str, str, str], ...]:
    """Returns the state layer's name, the container and the name of each used variable."""
    used = (x for x in made.values() if isinstance(x, _Variable) and x.current)
    return tuple(
        dict.fromkeys((x.state.name if x.state else "", x.container, x.name) for x in used)
    )


READERS = {
    "CALL_ONCE": _call_once,
    "VAR_HANDLE": _handle,
    "READ_VARIABLE": _read,
    "ASSIGN_VARIABLE": _assign,
}
