"""A Model to a .tflite file."""

import os

import jax

from jaxquant._graph.files import as_path, write_atomically
from jaxquant._graph.layer import Layer
from jaxquant._graph.model import Model
from jaxquant._graph.passes import is_resizable, varying_layers, without_unused
from jaxquant._primitives.checks import check_params
from jaxquant._types.arguments import is_concrete, require_instance
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._writers import WRITERS

# The most axes that LiteRT's kernels take.
_MAX_RANKS = {"pad": 5, "slice": 5, "matmul": 5, "prelu": 4}
_MAX_RANK = 6


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes a file on which LiteRT's reference kernels give the model's very integers.

    The file appears whole or not at all, and an existing one keeps its permissions.

    Raises:
        ValueError: If the format cannot hold a layer, which the message names.
    """
    require_instance("model", model, Model)
    target = as_path(path)
    if not all(map(is_concrete, jax.tree.leaves(model))):
        raise TypeError("model must have concrete weights, got traced ones; save outside jit")
    write_atomically(target, _serialize(model))


def _serialize(model: Model) -> bytes:
    layers = {layer.name: layer for layer in model.layers}
    has_state = any(layer.kind == "lstm" for layer in model.layers)
    takes_any_batch = is_resizable(model.layers) and not has_state
    file = Builder(model.layers, varying_layers(model.layers) if takes_any_batch else ())
    for layer in without_unused(model.layers, model.outputs, lambda layer: layer.name):
        inputs = [layers[name] for name in layer.inputs]
        try:
            _check(layer, inputs)
            if layer.kind not in ("input", "constant"):
                WRITERS[layer.kind](file, layer, *inputs, **dict(layer.options))
        except ValueError as error:
            raise ValueError(f"a .tflite file cannot hold layer {layer.name!r}: {error}") from None
    return file.finish(model.inputs, [layers[name] for name in model.outputs])


def _check(layer: Layer, inputs: list[Layer]) -> None:
    if layer.kind == "float":
        raise ValueError("it runs in float")
    if "to" in dict(layer.options):
        raise ValueError("it gives floats, where the format's operator gives codes")
    if layer.kind not in {"input", "constant", *WRITERS}:
        raise ValueError(f"the format has no operator for its kind, {layer.kind}")
    if (params := layer.params) is not None:
        check_params("its parameters", params)
        if params.qtype.bits != 8 or params.qtype.narrow:
            raise ValueError(f"its codes must span int8 or uint8, got {params.qtype}")
    dtypes = sorted({x.dtype for x in (layer, *inputs)})
    if len(dtypes) > 1 and "quantize" not in layer.kind and layer.kind != "table":
        raise ValueError(f"its inputs and its result must have one type, got {dtypes}")
    if layer.kind == "matmul" and layer.dtype != "int8":
        raise ValueError(f"a product of two activations must be int8, got {layer.dtype}")
    limit = _MAX_RANKS.get(layer.kind, _MAX_RANK)
    if (rank := max(len(x.shape) for x in (layer, *inputs))) > limit:
        raise ValueError(f"it must have at most {limit} axes, got {rank}")
