"""A function for each supported operator, which turns it into layers."""

from collections.abc import Callable
from typing import Any

from jaxquant.tflite._lstm import read_lstm
from jaxquant.tflite._operator import OperatorReader
from jaxquant.tflite._readers import elements, movement, plain, products, variables
from jaxquant.tflite._schema import OPERATORS
from jaxquant.tflite._tensors import has_codes

Reader = Callable[[OperatorReader], None]

_OF_REALS: dict[str, Any] = {
    **elements.READERS,
    **products.READERS,
    OPERATORS["lstm"][0]: read_lstm,
}
_OF_ANY_TYPE: dict[str, Any] = {**movement.READERS, **plain.CHANGES_OF_TYPE, **variables.READERS}
SUPPORTED = {*_OF_REALS, *_OF_ANY_TYPE, *plain.READERS}


def reader_of(op: OperatorReader) -> Reader:
    """Returns the operator's reader. ADD and the like are plain unless they have codes or clamp."""
    name = op.operator.name
    is_clamped = op.operator.options.get("fusedActivationFunction") and op.output.type == "float32"
    if name in plain.READERS and not (name in _OF_REALS and (is_clamped or has_codes(op.output))):
        return plain.READERS[name]
    return _OF_REALS.get(name) or _OF_ANY_TYPE[name]
