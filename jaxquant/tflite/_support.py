"""What each runtime cannot run. `save` refuses that."""

import warnings
from collections.abc import Sequence

from jaxquant._graph.kind import MICRO, XNNPACK
from jaxquant._graph.layer import Layer
from jaxquant._graph.limits import LEAST_SOFTMAX_STEP, limit_of
from jaxquant._primitives.checks import check_params
from jaxquant.tflite._flatbuffer import Tensor

# The most axes that the kernels take.
_MAX_RANK = 6
_MAX_RANKS = dict.fromkeys(("PAD", "PADV2", "STRIDED_SLICE", "BATCH_MATMUL", "SELECT_V2"), 5)
_MAX_RANKS |= {"MAXIMUM": 5, "MINIMUM": 5, "DIV": 5, "PRELU": 4, "FLOOR_DIV": 4}
_MAX_RANKS |= dict.fromkeys(
    ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), 4
)
_MAX_RANKS |= {"LOGICAL_AND": 4, "LOGICAL_OR": 4}
_MICRO_RANKS = _MAX_RANKS | {"STRIDED_SLICE": 4, "TRANSPOSE": 5, "BROADCAST_TO": 5, "MIRROR_PAD": 5}
# The operators that Micro lacks for each type of their data.
_NOT_IN_MICRO = {
    "int16": {
        "GATHER",
        "GATHER_ND",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "RESIZE_BILINEAR",
        "MIRROR_PAD",
        "DIV",
        "PRELU",
    },
    "int32": {"ABS", "NEG", "FLOOR_DIV", "GATHER", "GATHER_ND", "TRANSPOSE", "ARG_MAX", "ARG_MIN"},
    "bool": {"TRANSPOSE", "PAD", "PADV2", "PACK", "UNPACK"},
}
_UINT8_IN_MICRO = {"QUANTIZE", "DEQUANTIZE", "RESHAPE"}
_LONGEST_SOFTMAX = 511
_ELSEWHERE = 'convert it with target="reference" or "xnnpack"'


def check_operator(target: str, name: str, tensors: Sequence[Tensor]) -> None:
    """Takes its inputs and then its outputs."""
    limit = (_MICRO_RANKS if target == MICRO else _MAX_RANKS).get(name, _MAX_RANK)
    if (rank := max((len(tensor.shape) for tensor in tensors), default=0)) > limit:
        raise ValueError(f"it must have at most {limit} axes, got {rank}; merge some before it")
    if target != MICRO or not tensors:
        return
    dtype = tensors[2 if name == "TRANSPOSE_CONV" else 0].dtype
    if name in _NOT_IN_MICRO.get(dtype, ()) or (dtype == "uint8" and name not in _UINT8_IN_MICRO):
        remedy = {"int16": "give it 8 bits by an override", "uint8": "use int8"}.get(
            dtype, "leave it to the caller"
        )
        raise ValueError(
            f"TensorFlow Lite Micro has no {name} for {dtype}; {remedy}, or {_ELSEWHERE}"
        )
    if tensors[-1].dtype == "int64":
        raise ValueError(f"TensorFlow Lite Micro has no {name} that gives int64; {_ELSEWHERE}")


def check_layer(layer: Layer, inputs: Sequence[Layer]) -> None:
    options = dict(layer.options)
    if layer.kind == "float":
        raise ValueError("it runs in float; docs/layers.md lists the steps that have a layer")
    if "to" in options:
        raise ValueError(
            'it gives floats, where the format\'s operator gives codes; use Recipe(outputs="codes")'
        )
    if (params := layer.params) is None or not layer.holds_codes:
        return
    check_params("its parameters", params)
    if params.qtype.bits not in (8, 16) or params.qtype.narrow:
        raise ValueError(
            f"its codes must span int8, uint8 or int16, got {params.qtype}; use activations=8 or 16"
        )
    coded = [x.params for x in inputs if x.holds_codes]
    limit = limit_of(layer.kind, coded, layer.arrays.get("w"), params)
    if limit and layer.target in limit.targets and limit.step >= limit.ratio * float(params.scale):
        raise ValueError(
            f"its scale must be above {limit.step / limit.ratio:.3g} for the target "
            f"{layer.target!r}, got {float(params.scale):.3g}; raise it, as calibrate does"
        )
    if (
        layer.kind in ("max_pool", "pad", "resize")
        and layer.target == XNNPACK
        and not layer.has_params_of(inputs[0])
    ):
        raise ValueError('XNNPACK needs it to keep its input\'s parameters; use target="reference"')
    step = float(coded[0].scale) if coded and coded[0] else 0
    if layer.kind in ("sigmoid", "tanh", "silu") and layer.dtype == "int16" and step >= 16 / 3:
        raise ValueError(f"its input's scale must be below 16/3, got {step:.3g}; clamp the input")
    if (
        layer.kind == "softmax"
        and len(inputs) == 1
        and layer.dtype != "int16"
        and layer.target != XNNPACK
    ):
        _check_softmax(layer, step * options["beta"])


def _check_softmax(layer: Layer, step: float) -> None:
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
