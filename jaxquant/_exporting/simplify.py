"""Brings the layers of a Model to the few forms that writers of files take."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxquant._exporting.float_layers import with_simple_floats
from jaxquant._exporting.transposes import with_fewer_transposes
from jaxquant._graph.layer import Layer, advance
from jaxquant._graph.model import Model
from jaxquant._graph.passes import varying_layers, without_unused
from jaxquant._graph.signature import DEFAULT_SIGNATURE, input_key
from jaxquant._graph.target import TARGETS
from jaxquant._types.arguments import is_concrete, require_instance


def check_model(model: Any) -> None:
    require_instance("model", model, Model)
    if not all(map(is_concrete, jax.tree.leaves(model))):
        raise TypeError("model must have concrete weights, got traced ones; save outside jit")


def simplified(layers: Sequence[Layer], needed: Sequence[str], file: str) -> dict[str, Layer]:
    """Returns the `needed` layers and those that they depend on, by name and in order.

    Constants are folded, and float layers are replaced by single operators. `file` is what an error
    message calls the format.
    """
    target = TARGETS[layers[0].target]
    folded = _with_constants_folded(without_unused(layers, needed))
    simple = with_fewer_transposes(with_simple_floats(list(folded.values()), target, file))
    return _with_constants_folded(without_unused(simple, needed))


def _with_constants_folded(layers: Sequence[Layer]) -> dict[str, Layer]:
    by_name, varying = {layer.name: layer for layer in layers}, varying_layers(layers)
    fixed = [layer for layer in layers if layer.name not in varying]
    if all(layer.kind == "constant" for layer in fixed):
        return by_name
    for name, (values, *_) in advance(fixed, by_name, {}).items():
        arrays = {"values": values} | (
            {"to": by_name[name].params} if by_name[name].holds_codes else {}
        )
        by_name[name] = by_name[name]._replace(
            kind="constant", inputs=(), options=(), arrays=arrays
        )
    return by_name


def file_keys(model: Model) -> tuple[str, Sequence[str], Sequence[str]]:
    """Returns what a file calls the function, each input and each result."""
    inputs = [input_key(x.name) for x in model.inputs]
    outputs = [f"output_{i}" for i in range(len(model.outputs))]
    return model._signature.file_keys or (DEFAULT_SIGNATURE, inputs, outputs)
