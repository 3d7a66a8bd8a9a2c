"""Refuses the operators and layers that the target's runtime cannot run."""

from collections.abc import Sequence

from jaxquant._graph.layer import Layer
from jaxquant._graph.target import TARGETS, Target
from jaxquant._primitives.checks import check_params
from jaxquant.tflite._flatbuffer import Tensor

# The greatest rank that the kernels take, in general and for particular operators.
_MAX_RANK = 6
_MAX_RANKS = dict.fromkeys(("PAD", "PADV2", "STRIDED_SLICE", "BATCH_MATMUL", "SELECT_V2"), 5)
_MAX_RANKS |= {"MAXIMUM": 5, "MINIMUM": 5, "DIV": 5, "PRELU": 4, "FLOOR_DIV": 4}
_MAX_RANKS |= dict.fromkeys(
    ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), 4
)
_MAX_RANKS |= {"POW": 4, "LOGICAL_AND": 4, "LOGICAL_OR": 4}
# The position of the operand whose type selects the kernel. For other operators it is the first.
_PLACE_OF_DATA = {"TRANSPOSE_CONV": 2, "SELECT_V2": 1, "EMBEDDING_LOOKUP": 1}
_REMEDIES = {
    "int16": "give it 8 bits by an override, calibrate for this target",
    "uint8": "use int8",
}


def check_operator(target: Target, name: str, tensors: Sequence[Tensor]) -> None:
    """Refuses an operator that the target lacks. `tensors` are its inputs and then its outputs."""
    limit = target.max_ranks.get(name) or _MAX_RANKS.get(name, _MAX_RANK)
    if (rank := max((len(tensor.shape) for tensor in tensors), default=0)) > limit:
        raise ValueError(f"it must have at most {limit} axes, got {rank}; merge some before it")
    dtypes = [tensor.dtype for tensor in tensors[_PLACE_OF_DATA.get(name, 0) :]]
    for dtype in dtypes[:1] + [dtype for dtype in dtypes[-1:] if dtype == "int64"]:
        if target.lacks_operator(name, dtype):
            others = [
                f'"{x.name}"'
                for x in TARGETS.values()
                if x.runs_tflite and not x.lacks_operator(name, dtype)
            ]
            raise ValueError(
                f"the target {target.name!r} has no {name} for {dtype}; "
                f"{_REMEDIES.get(dtype, 'leave it to the caller')}, or convert it with "
                f"target={' or '.join(others)}"
            )


def check_layer(target: Target, layer: Layer, inputs: Sequence[Layer]) -> None:
    """Refuses a layer whose type of codes or whose scales the target cannot take."""
    if (params := layer.params) is None or not layer.holds_codes:
        return
    check_params("its parameters", params)
    if params.qtype.bits not in (8, 16) or params.qtype.narrow:
        raise ValueError(
            f"its codes must span int8, uint8 or int16, got {params.qtype}; use activations=8 or 16"
        )
    coded = [x.params for x in inputs if x.holds_codes]
    limit = target.limit_of(layer.kind, coded, layer.arrays.get("w"), params)
    if limit and limit.step >= limit.ratio * float(params.scale):
        raise ValueError(
            f"its scale must be above {limit.step / limit.ratio:.3g} for the target "
            f"{layer.target!r}, got {float(params.scale):.3g}; raise it, as calibrate does"
        )
    step = float(coded[0].scale) if coded and coded[0] else 0
    if layer.kind in ("sigmoid", "tanh", "silu") and layer.dtype == "int16" and step >= 16 / 3:
        raise ValueError(f"its input's scale must be below 16/3, got {step:.3g}; clamp the input")
    target.check_layer(layer, inputs)
