"""A function for each supported operator, which turns it into layers."""

from collections.abc import Callable

from jaxquant.tflite._lstm import read_lstm
from jaxquant.tflite._operator import OperatorReader
from jaxquant.tflite._readers import elements, movement, plain, products, variables
from jaxquant.tflite._schema import OPERATORS
from jaxquant.tflite._tensors import has_codes

_OF_CODES = {**elements.READERS, **products.READERS, OPERATORS["lstm"][0]: read_lstm}
_OF_ANY_TYPE = {**movement.READERS, **plain.CHANGES_OF_TYPE, **variables.READERS}
SUPPORTED = {*_OF_CODES, *_OF_ANY_TYPE, *plain.READERS}
TAKE_FLOATS = {*_OF_ANY_TYPE, *plain.READERS, *elements.FUSED}


def reader_of(op: OperatorReader) -> Callable[[OperatorReader], None]:
    name = op.operator.name
    if name in plain.READERS and not (name in _OF_CODES and has_codes(op.output)):
        return plain.READERS[name]
    return _OF_CODES.get(name) or _OF_ANY_TYPE[name]
