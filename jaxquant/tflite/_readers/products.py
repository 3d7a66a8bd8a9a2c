"""Operators with weights, and the product of two activations."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxquant import ops
from jaxquant._exporting.transposes import last_axes_swapped
from jaxquant._graph.kinds.products import is_pointwise
from jaxquant._graph.layer import Layer
from jaxquant._graph.passes import fold_padding
from jaxquant._types.arguments import cast
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM8
from jaxquant.ops._products.layer import max_depth
from jaxquant.ops._products.wide_primitive import WideBias
from jaxquant.ops.formats.quad_panels import QUAD_PANELS
from jaxquant.tflite._operator import OperatorReader, check_shape
from jaxquant.tflite._schema import PADDINGS, names_of, transposed_padding
from jaxquant.tflite._tensors import params_of, quantized_constant, values_of, weights_of


def _weights(op: OperatorReader, order: tuple[int, ...]) -> QArray:
    w = weights_of(
        op.tensor(1), order, *(["uint8"] if op.output.type == "uint8" else ["int8", "int4"])
    )
    may_have_zero_point = w.ndim == 2 and op.output.type == "int8"
    if w.qtype.signed and not w.qtype.symmetric and not may_have_zero_point:
        raise ValueError(f"its int8 weights must have the zero point 0, got {w.params}")
    # A file does not say whether the code -128 is left out, which allows a few more products a sum.
    is_too_deep = math.prod(w.shape[:-1]) > max_depth(QASYMM8_SIGNED, QSYMM8)
    if is_too_deep and w.qtype == QSYMM8 and np.min(w.values) > QSYMM8.qmin:
        return w._replace(qtype=dataclasses.replace(QSYMM8, narrow=True))
    return w


def _packed(op: OperatorReader, w: Any, options: dict[str, Any], groups: int = 1) -> Any:
    """Packs the weights of a product of integers. The steps of an unrolled loop share theirs."""
    if op.output.type == "float32" and ("dynamic" not in options or op.tensor(1).blocks):
        return w
    key = op.operator.name, op.operator.inputs[1], groups, w.shape, op.option("adjY", False)
    if key not in op.made:
        op.made[key] = ops.pack(w, groups, format=QUAD_PANELS)
    return op.made[key]


def _bias(op: OperatorReader, place: int, columns: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arrays and options for the bias, whose type sets the width of 16-bit sums."""
    name, is_wide = op.operator.name, op.output.type == "int16"
    stated = names_of("TensorType").get(op.option("quantizedBiasType", 0))
    if op.has(place):
        bias = values_of(op.tensor(place), "int32", *["int64"] if is_wide else []).ravel()
    elif is_wide and stated == "INT32":
        bias = np.zeros(columns, np.int32)
    else:
        has_int32_sums = is_wide and name == "FULLY_CONNECTED" and stated != "INT64"
        return {}, {"has_int32_sums": True} if has_int32_sums else {}
    if bias.dtype == np.int32:
        has_choice = is_wide and name != "DEPTHWISE_CONV_2D"
        has_choice &= name != "TRANSPOSE_CONV" or op.graph.target.narrows_transposed_bias
        return {"bias": cast(bias, np.int32)}, {"has_int32_sums": True} if has_choice else {}
    low, high = WideBias.of(bias)
    return {"bias": low, "bias_high": high if np.asarray(high).any() else None}, {}


def _float_weights(op: OperatorReader, order: tuple[int, ...]) -> tuple[Any, str | None]:
    """Returns the weights of a product of floats, and how it quantizes its input, if it does."""
    tensor, target = op.tensor(1), op.graph.target
    if len(tensor.shape) != len(order) or 0 in tensor.shape:
        raise ValueError(f"weights {tensor.name!r} must have {len(order)} axes, got {tensor.shape}")
    if "float" in (stored := tensor.source or tensor).type:
        return cast(values_of(tensor, "float32").transpose(order), np.float32), None
    w = jax.tree.map(
        lambda x: cast(np.transpose(np.asarray(x), order), x.dtype), quantized_constant(stored)
    )
    if tensor.source or not target.has_dynamic_range:
        return w, None
    if (
        not w.qtype.symmetric
        or w.qtype.bits > 8
        or (w.scale.size != w.scale.shape[-1] and not tensor.blocks)
    ):
        raise ValueError(
            f"its weights must be symmetric, with scales by output channel, got {w.params}"
        )
    if len(order) == 2:
        is_asymmetric = op.option("asymmetricQuantizeInputs", False)
    else:  # The reference kernel of CONV_2D decides by whether the scales differ.
        is_asymmetric = op.operator.name != "CONV_2D" or np.ptp(np.asarray(w.scale)) > 0
    return w, "asymmetric" if is_asymmetric or target.chooses_dynamic_range else "symmetric"


def _constants(
    op: OperatorReader, order: tuple[int, ...], bias_place: int = 2
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Returns the weights with their axes in `order`, the other arrays, and their options."""
    if op.output.type != "float32":
        return (w := _weights(op, order)), *_bias(op, bias_place, w.shape[-1])
    w, dynamic = _float_weights(op, order)
    bias = (
        values_of(op.tensor(bias_place), "float32") if op.has(bias_place) else np.zeros(w.shape[-1])
    )
    if bias.size != w.shape[-1]:
        raise ValueError(f"its bias must have {w.shape[-1]} elements, got shape {bias.shape}")
    return w, {"bias": cast(bias.ravel(), np.float32)}, {"dynamic": dynamic} if dynamic else {}


def _conv(order: tuple[int, ...], op: OperatorReader) -> None:
    x, (w, arrays, stated) = op.images(), _constants(op, order)
    options: dict[str, Any] = op.sliding | {
        "dilation": (op.option("dilationHFactor"), op.option("dilationWFactor")),
        "groups": max(x.shape[-1] // w.shape[-2], 1),
    }
    if (
        stated.get("dynamic")
        and op.graph.target.chooses_dynamic_range
        and is_pointwise(w.shape, options)
    ):
        arrays["w"] = _packed(op, w[0, 0], stated)
        return op.add_layer(
            "dense", [x], arrays, flattens=False, activation=op.activation, **stated
        )
    x, options = fold_padding(op.graph, x, w.shape[:2], options)
    op.add_layer(
        "conv", [x], {"w": _packed(op, w, stated, options["groups"]), **arrays}, **options, **stated
    )


def _conv_transpose(op: OperatorReader) -> None:
    x, (w, arrays, stated), options = op.images(2), _constants(op, (1, 2, 3, 0), 3), op.sliding
    is_given = op.operator.inputs[0] in op.file.inputs
    shape = op.output.shape if is_given else op.integers(0).ravel().tolist()
    check_shape(op.output.name, (*shape, *options["strides"]))
    if len(shape) != 4 or max(options["strides"]) > 64:
        raise ValueError(
            f"it must give NHWC, with strides up to 64, got {shape} and {options['strides']}"
        )
    sizes = x.shape[1:3], shape[1:3], w.shape[:2], options["strides"]
    is_same = options["padding"] == PADDINGS[0]
    options["padding"] = tuple(
        transposed_padding(*axis, is_same) for axis in zip(*sizes, strict=True)
    )
    flipped = jax.tree.map(lambda leaf: cast(np.asarray(leaf)[::-1, ::-1], leaf.dtype), w)
    options["computes_shape"] = not op.tensor(0).data.size
    op.add_layer(
        "conv_transpose",
        [x],
        {"w": flipped, **arrays},
        dilation=(1, 1),
        groups=1,
        **options,
        **stated,
    )


def _computed_dense(op: OperatorReader) -> None:
    """Reads a FULLY_CONNECTED whose weights are the result of another operator, as in attention."""
    x, w, flattens = op.real_input(0), _second_operand(op), not op.option("keepNumDims", False)
    if len(w.shape) != 2:
        raise ValueError(f"its weights must have 2 axes, got shape {w.shape}")
    if x.holds_codes:
        arrays, stated = _bias(op, 2, w.shape[0])
        return op.add_layer(
            "computed_dense", [x, w], arrays, flattens=flattens, activation=op.activation, **stated
        )
    if flattens:
        x = op.graph.add(f"{x.name}/rows", "reshape", [x], {}, shape=(-1, w.shape[1]))
    product = op.graph.add(f"{op.output.name}/product", "matmul", [x, _swapped(op, w)], {})
    zero = {"values": cast(np.zeros(1), np.float32)}
    bias = (
        op.real_input(2)
        if op.has(2)
        else op.graph.add(f"{op.output.name}/bias", "constant", [], zero)
    )
    op.add_layer("add", [product, bias], activation=op.activation)


def _second_operand(op: OperatorReader) -> Layer:
    """Returns a matmul's right operand, which may have 8 bits if the left one has 16."""
    if (op.output.type, op.tensor(1).type) != ("int16", "int8"):
        return op.real_input(1)
    params_of(op.tensor(1))
    return op.layer(1)


def _dense(op: OperatorReader) -> None:
    op.choice("weightsFormat", ["default"], 0)
    if not op.tensor(1).data.size:
        return _computed_dense(op)
    x, (w, arrays, stated), stored = op.real_input(0), _constants(op, (1, 0)), op.tensor(1)
    if stored.scale.size > 1 and stored.axis != 0:
        raise ValueError(f"its weights must have their scales along axis 0, got axis {stored.axis}")
    options = {"flattens": not op.option("keepNumDims", False), "activation": op.activation}
    op.add_layer("dense", [x], {"w": _packed(op, w, stated), **arrays}, **options, **stated)


def _matmul(op: OperatorReader) -> None:
    is_matrix = op.tensor(1).data.size and len(op.tensor(1).shape) == 2
    if is_matrix and (op.output.type == "float32" or op.tensor(1).scale.size > 1):
        return _matmul_by_weights(op)
    a, b = op.real_input(0), _second_operand(op)
    op.add_layer("matmul", [_transposed(op, a, "adjX"), _transposed(op, b, "adjY")])


def _transposed(op: OperatorReader, x: Layer, option: str) -> Layer:
    return _swapped(op, x) if op.option(option, False) else x


def _swapped(op: OperatorReader, x: Layer) -> Layer:
    axes = last_axes_swapped(len(x.shape))
    to = x.params if x.holds_codes else None
    return op.graph.add(f"{x.name}/transposed", "transpose", [x], {"to": to}, axes=axes)


def _matmul_by_weights(op: OperatorReader) -> None:
    order, stored = (1, 0) if op.option("adjY", False) else (0, 1), op.tensor(1)
    if op.output.type != "float32" and stored.axis != order[-1]:
        raise ValueError(
            f"its weights must have their scales along axis {order[-1]}, got axis {stored.axis}"
        )
    w, arrays, stated = _constants(op, order)
    x, arrays["w"] = _transposed(op, op.real_input(0), "adjX"), _packed(op, w, stated)
    op.add_layer("dense", [x], arrays, flattens=False, activation=None, **stated)


READERS = {
    "CONV_2D": functools.partial(_conv, (1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": functools.partial(_conv, (1, 2, 0, 3)),
    "TRANSPOSE_CONV": _conv_transpose,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matmul,
}
