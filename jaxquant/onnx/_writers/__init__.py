"""A function for each kind of layer, which writes its operators.

Each takes the file, the layer, its input layers, and by keyword the layer's options.
"""

from collections.abc import Callable

from jaxquant.onnx._writers import activations, elements, movement, plain, products, sequences

WRITERS: dict[str, Callable[..., None]] = {
    **activations.WRITERS,
    **elements.WRITERS,
    **movement.WRITERS,
    **products.WRITERS,
    **sequences.WRITERS,
    "plain": plain.write_plain,
}
