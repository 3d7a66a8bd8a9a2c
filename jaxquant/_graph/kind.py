"""Kind: the one record of what the library knows about a kind of layer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from jaxquant._types.qparams import QParams, Shape

# How wide an input's codes may be, compared with the result's codes.
Width = Literal["same", "at most", "any"]


class Usage(NamedTuple):
    """The options and shapes with which a graph uses a layer."""

    options: dict[str, Any]
    shape: Shape
    input_shapes: Sequence[Shape]
    inputs_vary: Sequence[bool]  # whether each input depends on the model's inputs


class Quantization(NamedTuple):
    """The quantization parameters of a layer's inputs, result and weights."""

    inputs: Sequence[Any]
    result: Any
    weights: QParams | None
    bias: Any = None  # as int32, in quantization steps of input scale times weight scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """Describes what all layers of one kind compute.

    The name, and the names of a kind's arrays and options, are a stored format.

    Attributes:
        name: What `layer.kind` holds.
        in_integers: Its integer form, unless the target has its own. It takes the target, the
            inputs, and by keyword the layer's arrays and options. The array `to` holds the
            parameters of the result. Several results come as a tuple.
        keeps_examples_apart: Says whether a layer with this Usage treats each example on its own.
        has_planned_form: Whether `in_integers` takes `in_plan=True`, and may then give equations
            that only a prepared call can run.
        input_widths: The allowed width of each input. The last entry covers any further inputs.
        in_float: Its float form. It takes floats, and by keyword the float constants and all
            options but `activation`.
        float_layer: What a layer computes on floats, if that takes more than `in_float` does, such
            as quantized weights. It takes the layer's arrays and all options but `activation`.
        has_one_form: Whether `in_integers` also serves tensors that hold no codes.
        integer_arrays: Makes its arrays other than `to`, from the float constants, the options and
            a Quantization.
        result_params: "own" if the result needs a scale from calibration, "kept" if it has the
            parameters of the input, or else the range of real numbers that devices fix for it.
        has_weights: Whether the constants `w` and `bias` need a scale too.
    """

    name: str
    in_integers: Callable[..., Any]
    keeps_examples_apart: Callable[[Usage], bool]
    input_widths: tuple[Width, ...]
    has_planned_form: bool = False
    in_float: Callable[..., Any] | None = None
    float_layer: Callable[..., Any] | None = None
    has_one_form: bool = False
    integer_arrays: Callable[[dict[str, Any], dict[str, Any], Quantization], Any] = lambda *_: {}
    result_params: Literal["own", "kept"] | tuple[float, float] = "own"
    has_weights: bool = False

    @property
    def keeps_params(self) -> bool:
        return self.result_params == "kept"

    @property
    def has_float_form(self) -> bool:
        return self.in_float is not None and not self.has_one_form

    @property
    def fixed_range(self) -> tuple[float, float] | None:
        return self.result_params if isinstance(self.result_params, tuple) else None


def on_any_target(operator: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    """Makes the integer form of an operator that does not take the target."""
    return lambda target, *inputs, **arguments: operator(*inputs, **fixed, **arguments)


def always(usage: Usage) -> bool:
    """Returns True, for a kind that keeps examples apart however it is used."""
    return True


def unless_broadcast(usage: Usage) -> bool:
    """Returns whether each varying input has the result's axis 0, and each constant lacks it."""
    rank = len(usage.shape)
    return rank > 0 and all(
        len(shape) == rank and shape[0] == usage.shape[0]
        if varies
        else len(shape) < rank or shape[0] == 1
        for shape, varies in zip(usage.input_shapes, usage.inputs_vary, strict=True)
    )
