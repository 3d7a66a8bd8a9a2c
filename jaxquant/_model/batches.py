"""Whether a graph takes any number of examples as it stands."""

from collections.abc import Sequence

from jaxquant._model.layer import Layer

_BROADCASTING = ("add", "subtract", "multiply", "prelu", "matmul")


def varying_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Those that depend on an input."""
    found: dict[str, Layer] = {}
    for layer in layers:
        if layer.kind == "input" or any(name in found for name in layer.inputs):
            found[layer.name] = layer
    return found


def is_resizable(layers: Sequence[Layer]) -> bool:
    """True if examples lie one after another on axis 0 of each tensor, and never meet."""
    varying, shapes = varying_layers(layers), {layer.name: layer.shape for layer in layers}
    batches = {layer.shape[:1] for layer in layers if layer.kind == "input"}
    if len(batches) != 1 or not all(layer.shape for layer in varying.values()):
        return False
    ((batch,),) = batches

    def keeps_examples_apart(layer: Layer) -> bool:
        options, rank = dict(layer.options), len(layer.shape)
        if layer.kind in _BROADCASTING:
            return rank > 2 * (layer.kind == "matmul") and all(
                len(shapes[name]) == rank and shapes[name][0] == layer.shape[0]
                if name in varying
                else len(shapes[name]) < rank or shapes[name][0] == 1
                for name in layer.inputs
            )
        match layer.kind:
            case "softmax" | "dense":
                return rank > 1
            case "mean" | "sum" | "max":
                return 0 not in options["axis"]
            case "concatenate":
                return options["axis"] != 0 and all(name in varying for name in layer.inputs)
            case "transpose":
                return options["axes"][0] == 0
            case "pad":
                return options["widths"][0] == (0, 0)
            case "slice":
                return options["bounds"][0] == (None, None, 1)
            case "lstm":
                return not options["time_major"]
        return True

    return all(
        layer.shape[0] % batch == 0 and keeps_examples_apart(layer) for layer in varying.values()
    )
