"""Replaces the layers that the kernels of CMSIS-NN refuse or get wrong, by others with equal codes.

Real Cortex-M devices run those kernels in place of Micro's reference ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.passes import rewritten
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops.formats.packed import unpacked
from jaxquant.tflite._stepwise_lstm import POINTWISE, lstm_by_steps


def _weights(layer: Layer) -> QArray:
    return unpacked(layer.arrays["w"])


def _has_int32_bias(layer: Layer) -> bool:
    return "bias" in layer.arrays and ("has_int32_sums", True) in layer.options


def _needs_conv(layer: Layer) -> bool:
    """Returns whether CMSIS-NN can run this dense layer only as a 1×1 convolution.

    Its dense kernel takes per-channel scales only for 8-bit activations with 8-bit weights.
    """
    w = _weights(layer)
    is_unusual = layer.dtype == "int16" or (w.qtype.bits <= 4 and layer.dtype == "int8")
    return is_unusual and w.qtype.symmetric and (w.scale.size > 1 or _has_int32_bias(layer))


def _dense_as_conv(graph: Graph, layer: Layer, x: Layer) -> Layer:
    w, options = _weights(layer), dict(layer.options)
    if layer.dtype == "int16" and x.dtype != "int16":
        wide = QParams(x.arrays["to"].scale, 0, QSYMM16)
        x = graph.add(f"{x.name}/wide", "requantize", [x], {"to": wide})
    rows = math.prod(x.shape[1:]) // w.shape[0] if math.prod(x.shape[1:]) % w.shape[0] == 0 else 1
    images = graph.add(
        f"{layer.name}/images", "reshape", [x], {"to": x.params}, shape=(-1, 1, rows, w.shape[0])
    )
    arrays = layer.arrays | {"w": jax.tree.map(lambda leaf: leaf[None, None], w)}
    sums = {"has_int32_sums": True} if _has_int32_bias(layer) else {}
    result = graph.add(
        f"{layer.name}/conv",
        "conv",
        [images],
        arrays,
        activation=options["activation"],
        **POINTWISE,
        **sums,
    )
    return _replaced(layer, "reshape", [result], shape=(-1, *layer.shape[1:]))


def _groups_apart(graph: Graph, layer: Layer, x: Layer) -> Layer:
    """Returns a grouped convolution as the concatenation of one convolution for each group."""
    w, options, parts = _weights(layer), dict(layer.options), []
    depth, columns = w.shape[2], w.shape[3] // options["groups"]
    for group in range(options["groups"]):
        bounds = (*[(None, None, 1)] * 3, (group * depth, (group + 1) * depth, 1))
        own = graph.add(
            f"{layer.name}/input",
            "slice",
            [x],
            {"to": x.params},
            bounds=bounds,
            shape=(-1, *x.shape[1:3], depth),
        )
        kept = np.arange(group * columns, (group + 1) * columns)
        arrays = jax.tree.map(
            lambda leaf, kept=kept: leaf[..., kept] if leaf.shape[-1:] == w.shape[-1:] else leaf,
            layer.arrays | {"w": w},
        )
        parts.append(
            graph.add(f"{layer.name}/group", "conv", [own], arrays, **options | {"groups": 1})
        )
    return _replaced(layer, "concatenate", parts, axis=3)


def _has_wide_groups(layer: Layer) -> bool:
    options = dict(layer.options)
    is_depthwise = layer.arrays["w"].shape[2] == 1 and not options.get("has_int32_sums")
    return layer.dtype == "int16" and options["groups"] > 1 and not is_depthwise


def _check_computed_weights(layer: Layer, w: Layer) -> None:
    if _has_int32_bias(layer) or w.dtype != "int8":
        raise ValueError(
            f"a .tflite file cannot hold layer {layer.name!r}: on a microcontroller, a 16-bit "
            "dense layer with computed weights must have int8 weights and an int64 bias, got "
            f"{'an int32 bias' if w.dtype == 'int8' else f'{w.dtype} weights'}"
        )


def _replaced(layer: Layer, kind: str, inputs: Sequence[Layer], **options: Any) -> Layer:
    """Returns a layer of another kind, which keeps this one's name, shape and parameters."""
    names = tuple(x.name for x in inputs)
    return layer._replace(
        kind=kind, inputs=names, options=tuple(options.items()), arrays={"to": layer.params}
    )


def for_cmsis_nn(layers: Sequence[Layer], fused_lstm: bool) -> dict[str, Layer]:
    """Returns layers that compute the same under the same names, in order."""

    def replace(graph: Graph, layer: Layer) -> Layer:
        inputs = [graph.layers[name] for name in layer.inputs]
        if layer.kind == "lstm" and not fused_lstm:
            return _replaced(
                layer, "reshape", [lstm_by_steps(graph, layer, *inputs)], shape=layer.shape
            )
        if layer.kind == "dense" and layer.holds_codes and _needs_conv(layer):
            return _dense_as_conv(graph, layer, *inputs)
        if layer.kind == "conv" and layer.holds_codes and _has_wide_groups(layer):
            return _groups_apart(graph, layer, *inputs)
        if layer.kind == "computed_dense" and layer.dtype == "int16":
            _check_computed_weights(layer, inputs[1])
        return layer

    return rewritten(layers, replace)
