"""The layer of a node. `simulate`, `convert` and the check in `calibrate` all take it from here."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxquant._convert.nodes import Form, Node, walk
from jaxquant._convert.plan import Plan, Tensors
from jaxquant._convert.scales import Scales, quantizations
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.layer import compute, with_params
from jaxquant._primitives.checks import staged
from jaxquant._primitives.quantize import quantize


def kind_and_options(form: Form) -> tuple[str, dict[str, Any]]:
    if form.runs_in_float:
        return "float", {"function": form}
    options = {name: value for name, value in form.options if name != "function"}
    gives_sums = form.has_integer_weights and not form.gives_codes
    return form.kind, options | ({"to": "float32"} if gives_sums else {})


def integer_arrays(form: Form, constants: dict[str, Any], params: Quantization) -> dict[str, Any]:
    """The arrays of a node's layer, from its float `constants` and its settled parameters."""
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
    form: Form, arrays: dict[str, Any], params: Quantization, xs: Sequence[jax.Array]
) -> tuple[jax.Array, ...]:
    """An input takes its own floats."""
    if form.kind == "input":
        return (quantize(xs[0], arrays["to"]).values if form.gives_codes else xs[0],)
    kind, options = kind_and_options(form)
    operands = list(zip(xs, params.inputs, strict=True))
    return compute(arrays, operands, kind=kind, options=tuple(options.items()), target=form.target)


def run_in_integers(
    plan: Plan, arrays: Sequence[Any], scales: Scales, inputs: Tensors
) -> Iterator[tuple[Node, Any]]:
    """Gives what each layer of the converted model would, one layer at a time."""
    params, constants = quantizations(plan, scales), plan.constants(arrays)

    def run(node: Node, xs: list[jax.Array]) -> Any:
        given = [inputs[node.name]] if node.kind == "input" else xs
        return _run(constants[node.name], params[node.name], given, form=node.form)

    for node, results in walk(plan.nodes, run):
        yield node, with_params(results[0], params[node.name].result)


@staged("form")
def _run(constants: Any, params: Quantization, xs: Any, *, form: Form) -> tuple[jax.Array, ...]:
    return run_layer(form, quantize_layer(constants, params, form=form), params, xs)
