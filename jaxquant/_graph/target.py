"""The record that describes a runtime. Each file of `jaxquant/_targets` defines one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxquant._graph.kinds import KINDS
from jaxquant._graph.limits import Limit, limit_of
from jaxquant._types.arguments import as_choice
from jaxquant._types.qarray import QArray

DEFAULT_TARGET = "reference"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """Says how a runtime differs from what the kinds of layer and the .tflite format define.

    Attributes:
        name: What users give as `target`, and what a stored layer records.
        operators: Its own integer forms, by the name of the kind.
        options_of: Returns further options that those forms need of a new layer. It takes the kind,
            the input layers, and by keyword `is_from_file` and `computes_shape`.
        limit_of: Returns the limit on a layer's scales, which `calibrate` obeys for every target.
        check_layer: Raises ValueError if it cannot run a layer on these input layers.
        splits_silu: Whether conversion makes SiLU a sigmoid and a product, and not a table.
        takes_uint8: Whether it computes on uint8. If not, conversion casts such inputs to int8.
        lacks_operator: Whether it lacks the named .tflite operator for data of the named dtype.
        max_ranks: The greatest rank of each operator that takes fewer axes than the format allows.
        max_joined: The greatest number of inputs of a CONCATENATION.
        computes_shapes: Whether a file may compute a shape from that of its input.
        resizes_transposed_conv: Whether an 8-bit TRANSPOSE_CONV adapts to the batch size by itself.
        clamps_transposed_conv: Whether TRANSPOSE_CONV applies its fused activation.
        requantizes_in_relu6: Whether RELU6 requantizes. If not, it only clamps the codes.
    """

    name: str
    operators: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    options_of: Callable[..., dict[str, Any]] = lambda *_, **__: {}
    limit_of: Callable[..., Limit | None] = limit_of
    check_layer: Callable[[Any, Sequence[Any]], None] = lambda *_: None
    splits_silu: bool = False
    takes_uint8: bool = True
    lacks_operator: Callable[[str, str], bool] = lambda *_: False
    max_ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    max_joined: int | None = None
    computes_shapes: bool = True
    resizes_transposed_conv: bool = False
    clamps_transposed_conv: bool = True
    requantizes_in_relu6: bool = True

    def compute(self, kind: str, /, *inputs: Any, **arguments: Any) -> Any:
        """Computes a layer. A kind that keeps its input's parameters also takes plain arrays."""
        record = KINDS[kind]
        if record.keeps_params and record.in_float and not isinstance(inputs[0], QArray):
            return record.in_float(*inputs, **arguments)
        return self.operators.get(kind, record.in_integers)(self, *inputs, **arguments)


TARGETS: dict[str, Target] = {}


def as_target(name: Any) -> Target:
    return TARGETS[as_choice("target", name, list(TARGETS))]
