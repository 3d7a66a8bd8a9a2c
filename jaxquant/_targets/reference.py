"""The target for LiteRT's reference kernels, whose arithmetic the kinds of layer define."""

import math
import warnings
from collections.abc import Sequence

from jaxquant._graph.layer import Layer
from jaxquant._graph.limits import LEAST_SOFTMAX_STEP
from jaxquant._graph.target import DEFAULT_TARGET, TARGETS, Target
from jaxquant._types.qarray import QArray

_LONGEST_SOFTMAX = 511


def check_softmax(layer: Layer, inputs: Sequence[Layer]) -> None:
    """Refuses, or warns of, an 8-bit softmax on which the reference kernel aborts the process."""
    if layer.kind != "softmax" or len(inputs) > 1 or layer.dtype == "int16":
        return
    step = float(inputs[0].arrays["to"].scale) * dict(layer.options)["beta"]
    if step <= LEAST_SOFTMAX_STEP:
        raise ValueError(
            f"its logits' scale must be above 2**-26, got {step:.3g}; raise it, as calibrate does"
        )
    if layer.shape[-1] > _LONGEST_SOFTMAX:
        warnings.warn(
            f"the softmax {layer.name!r} has rows of {layer.shape[-1]}, and the kernel of the "
            f"target {layer.target!r} aborts the process if over {_LONGEST_SOFTMAX} logits of a "
            "row are nearly equal; leave the softmax to the caller, give it 16 bits, or use "
            'target="xnnpack"',
            stacklevel=6,
        )


def _takes_int4(operator: str, dtype: str, w: QArray) -> bool:
    """Returns whether the operator's kernel accepts INT4 weights and reads them correctly."""
    if operator == "EMBEDDING_LOOKUP":
        return math.prod(w.shape[1:]) % 2 == 0
    if operator == "DEPTHWISE_CONV_2D":
        return dtype == "int8"
    return operator in ("FULLY_CONNECTED", "CONV_2D", "DEQUANTIZE")


TARGETS[DEFAULT_TARGET] = Target(
    name=DEFAULT_TARGET, check_layer=check_softmax, takes_int4=_takes_int4
)
