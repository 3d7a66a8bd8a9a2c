"""A function for each kind of layer, which writes its operators or says why it cannot.

Each takes the file, the layer, its input layers, and by keyword the layer's options.
"""

from collections.abc import Callable

from jaxquant.tflite._lstm import write_lstm
from jaxquant.tflite._writers import elements, movement, plain, products, state

WRITERS: dict[str, Callable[..., None]] = {
    **elements.WRITERS,
    **movement.WRITERS,
    **products.WRITERS,
    "collect": state.write_collect,
    "plain": plain.write_plain,
    "lstm": write_lstm,
}
