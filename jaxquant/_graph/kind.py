"""Kind: the one record of what the library knows about a kind of layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxquant._types.arguments import as_choice
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape

# LiteRT's reference kernels, its default interpreter, and TensorFlow Lite Micro.
REFERENCE, XNNPACK, MICRO = TARGETS = "reference", "xnnpack", "micro"
# How the width of an input's codes must stand to that of the result's.
Width = Literal["same", "at most", "any"]


class Usage(NamedTuple):
    """How a graph uses a layer."""

    options: dict[str, Any]
    shape: Shape
    input_shapes: Sequence[Shape]
    inputs_vary: Sequence[bool]  # with the model's inputs


class Quantization(NamedTuple):
    """The parameters that are chosen for a layer."""

    inputs: Sequence[Any]
    result: Any
    weights: QParams | None
    bias: Any = None  # as int32, in steps that follow from these


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """No field has a default, so that nothing is ever assumed of a new kind.

    The name, and the names of a kind's arrays and options, are a stored format.

    Attributes:
        name: What `layer.kind` holds.
        in_integers: For each target, what it computes. It takes the inputs, and by keyword the
            layer's arrays and options. The array `to` holds the parameters of the result. Several
            results come as a tuple.
        in_float: What it means. It takes floats, and by keyword the float constants and the
            options but `activation`. None if conversion never makes this kind.
        integer_arrays: From the float constants, the options and a Quantization, to its arrays
            other than `to`.
        result_params: "own" if the result needs a scale from calibration, "kept" if it has the
            parameters of the input, or else the range of real numbers that devices fix for it.
        has_weights: Whether the constants `w` and `bias` need a scale too.
        input_widths: One for each input. The last serves for any further ones.
        keeps_examples_apart: Whether, so used, it treats each index along axis 0 on its own.
    """

    name: str
    in_integers: Mapping[str, Callable[..., Any]]
    in_float: Callable[..., Any] | None
    integer_arrays: Callable[[dict[str, Any], dict[str, Any], Quantization], dict[str, Any]]
    result_params: Literal["own", "kept"] | tuple[float, float]
    has_weights: bool
    input_widths: tuple[Width, ...]
    keeps_examples_apart: Callable[[Usage], bool]

    @property
    def keeps_params(self) -> bool:
        return self.result_params == "kept"

    def compute(self, target: str, /, *inputs: Any, **arguments: Any) -> Any:
        """A kind that keeps parameters also takes a tensor that has none."""
        if self.keeps_params and self.in_float and not isinstance(inputs[0], QArray):
            return self.in_float(*inputs, **arguments)
        return self.in_integers[target](*inputs, **arguments)


def as_target(target: Any) -> str:
    return as_choice("target", target, TARGETS)


def on_targets(operator: Callable[..., Any], **others: Callable[..., Any]) -> dict[str, Any]:
    """`operator` for each target but those that are named."""
    return dict.fromkeys(TARGETS, operator) | others


def by_target(operator: Callable[..., Any]) -> dict[str, Any]:
    """For an operator that takes the target first."""
    return {target: functools.partial(operator, target) for target in TARGETS}


def rounding_by(mode: str, operator: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(operator, rounding=mode)


def ignoring_to(operator: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator whose codes do not depend on the parameters of its result."""
    return lambda *inputs, to, **options: operator(*inputs, **options)


def no_arrays(*_: Any) -> dict[str, Any]:
    return {}


def always(usage: Usage) -> bool:
    return True


def unless_broadcast(usage: Usage) -> bool:
    """Each varying input must have the result's axis 0, and each constant must lack it."""
    rank = len(usage.shape)
    return rank > 0 and all(
        len(shape) == rank and shape[0] == usage.shape[0]
        if varies
        else len(shape) < rank or shape[0] == 1
        for shape, varies in zip(usage.input_shapes, usage.inputs_vary, strict=True)
    )
