"""Idioms: the fixed sequences of operators by which a file holds some kinds of layer.

`save` writes them, and `load` fuses each into one layer again.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._exporting.formulas import FORMULAS, Line, is_number, parsed
from jaxquant.ops._rows.by_floats import MASKED
from jaxquant.tflite._file import File, Operator
from jaxquant.tflite._tensors import BYTES, CODES, values_of

_SCALED = """
    squares = MUL centred centred
    variance = MEAN squares axis
    radicand = ADD variance inner_epsilon
    root = SQRT radicand
    divisor = ADD root outer_epsilon
    standard = DIV centred divisor
    scaled = MUL standard gain
    shifted = ADD scaled offset
"""
_CENTRED = "mean = MEAN reals axis \n centred = SUB reals mean" + _SCALED
_LOGITS = """
    reals = DEQUANTIZE x
    logits = MUL reals beta"""
IDIOMS = {
    "layer_norm": parsed(f"reals = DEQUANTIZE x \n {_CENTRED} y = QUANTIZE shifted"),
    "rms_norm": parsed(f"centred = DEQUANTIZE x {_SCALED} y = QUANTIZE shifted"),
    "group_norm": parsed(
        f"""whole = DEQUANTIZE x
        reals = RESHAPE whole grouped_shape
        {_CENTRED} merged = RESHAPE shifted shape
        y = QUANTIZE merged"""
    ),
    "softmax": parsed(
        _LOGITS
        + """
        finite = MAXIMUM mask fill
        masked = ADD logits finite
        shares = SOFTMAX masked
        y = QUANTIZE shares"""
    ),
    "log_softmax": parsed(
        _LOGITS + "\n logarithms = LOG_SOFTMAX logits \n y = QUANTIZE logarithms"
    ),
    "table": parsed("codes = CAST x \n places = ADD codes first \n y = GATHER table places"),
    **{
        name: parsed(f"a = DEQUANTIZE x \n {text} \n nudged = ADD f nudge \n y = QUANTIZE nudged")
        for name, text in FORMULAS.items()
    },
}
# For each operator of an idiom, the name of its table of options, and its options that are not 0.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name.upper(): (name, {}) for name in ("Add", "Sub", "Mul", "Div", "Gather")},
    "MEAN": ("Reducer", {"keepDims": True}),
    "SOFTMAX": ("Softmax", {"beta": 1.0}),
}


def operands_of(kind: str) -> list[str]:
    """Returns the names of the tensors that an idiom reads but does not compute, in order."""
    results = {line.result for line in IDIOMS[kind]}
    named = (name for line in IDIOMS[kind] for name in line.operands if name not in results)
    return list(dict.fromkeys(named))


def fuse_idioms(file: File) -> list[Operator]:
    """Returns the file's operators, with each idiom as one operator named after its kind."""
    uses = collections.Counter([i for o in file.operators for i in o.inputs] + [*file.outputs])
    joined: list[Operator] = []
    for operator in file.operators:
        joined.append(operator)
        for kind, lines in IDIOMS.items():
            tensors = _matched_tensors(lines, joined[-len(lines) :], uses)
            if tensors and _has_its_constants(file, kind, tensors):
                inputs = tuple(tensors[name] for name in operands_of(kind))
                joined[-len(lines) :] = [operator._replace(name=kind, inputs=inputs, options={})]
    return joined


def _matched_tensors(
    lines: list[Line], operators: list[Operator], uses: Mapping[int, int]
) -> dict[str, int]:
    """Returns the index of the tensor for each name in the lines of an idiom.

    The result is empty if the operators differ from the lines, or if another operator reads one of
    their intermediate results.
    """
    if [operator.name for operator in operators] != [line.operator for line in lines]:
        return {}
    found: dict[str, int] = {}
    for line, operator in zip(lines, operators, strict=True):
        names, indices = [*line.operands, line.result], operator.inputs + operator.outputs
        options = {
            key: value
            for key, value in operator.options.items()
            if value and key != "potScaleInt16"
        }
        if len(names) != len(indices) or options != OPTIONS.get(line.operator, ("", {}))[1]:
            return {}
        if any(
            index < 0 or found.setdefault(n, index) != index
            for n, index in zip(names, indices, strict=True)
        ):
            return {}
    inner = collections.Counter(name for line in lines for name in line.operands)
    return (
        found if all(uses[found[line.result]] == inner[line.result] for line in lines[:-1]) else {}
    )


def _has_its_constants(file: File, kind: str, indices: dict[str, int]) -> bool:
    """Returns whether the matched tensors have the types, shapes and values that `save` writes."""
    tensors = {name: file.tensors[index] for name, index in indices.items()}
    x = tensors["x"]
    if x.type not in (BYTES if kind in FORMULAS else CODES):
        return False

    def holds(name: str, dtype: str, *numbers: float) -> bool:
        if (tensor := tensors.get(name)) is None:
            return True
        return (
            tensor.type == dtype
            and tensor.data.size > 0
            and values_of(tensor, dtype).ravel().tolist() == np.array(numbers, dtype).tolist()
        )

    shapes: dict[str, Any] = dict.fromkeys(
        ("beta", "inner_epsilon", "outer_epsilon", "nudge"), (1,)
    )
    shapes["table"] = (256 ** np.dtype(x.type).itemsize,)
    channels, is_grouped = x.shape[-1:] or (1,), kind == "group_norm"
    if is_grouped:
        channels = tensors["gain"].shape
        if len(channels) != 2 or not x.shape or math.prod(channels) != x.shape[-1]:
            return False
    shapes |= dict.fromkeys(("gain", "offset"), channels)
    return (
        holds("axis", "int32", *((1, 3) if is_grouped else (-1,)))
        and holds("grouped_shape", "int32", -1, math.prod(x.shape[1:-1]), *channels)
        and holds("shape", "int32", -1, *x.shape[1:])
        and holds("first", "int32", -np.iinfo(x.type).min)
        and holds("fill", "float32", MASKED)
        and all(holds(name, "float32", float(name)) for name in tensors if is_number(name))
        and all(
            t.shape == shapes[name] and t.data.size for name, t in tensors.items() if name in shapes
        )
    )
