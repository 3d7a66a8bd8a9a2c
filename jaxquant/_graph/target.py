"""The record that describes a runtime. Each file of `jaxquant/_targets` defines one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import lax

from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._graph.limits import Limit, limit_of
from jaxquant._graph.speeds import XNNPACK_SPEEDS, Speeds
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
            the input layers, and by keyword `is_from_file`, `computes_shape` and `has_int4`.
        limit_of: Returns the limit on a layer's scales, which `calibrate` obeys for every target.
        check_layer: Raises ValueError if it cannot run a layer on these input layers.
        splits_silu: Whether conversion makes SiLU a sigmoid and a product, and not a table.
        takes_uint8: Whether it computes on uint8. If not, conversion casts such inputs to int8.
        max_pair_sum: The greatest magnitude of the sum of two neighbouring weights' codes that its
            fastest products take, if they have such a limit. `calibrate` then keeps to it.
        runs_tflite: Whether it runs .tflite files.
        lacks_operator: Whether it lacks the named .tflite operator for data of the named dtype.
        max_ranks: The greatest rank of each operator that takes fewer axes than the format allows.
        takes_int4: Whether it runs the named operator as well with weights of the type INT4. It
            also takes the dtype of the operator's result, and the weights in the file's order.
        may_use_cmsis_nn: Whether a file must avoid what the kernels of CMSIS-NN get wrong.
        max_joined: The greatest number of inputs of a CONCATENATION.
        computes_shapes: Whether a file may compute a shape from that of its input.
        resizes_transposed_conv: Whether an 8-bit TRANSPOSE_CONV adapts to the batch size by itself.
        clamps_transposed_conv: Whether TRANSPOSE_CONV applies its fused activation.
        narrows_transposed_bias: Whether a 16-bit TRANSPOSE_CONV may have a bias of int32.
        requantizes_in_relu6: Whether RELU6 requantizes. If not, it only clamps the codes.
        has_dynamic_range: Whether products of floats take quantized weights. If not, they leave
            their inputs unrounded, and a file holds their weights as floats.
        dynamic_rows: How a converted dense layer quantizes its rows: "asymmetric" or "symmetric".
        chooses_dynamic_range: Whether such products are asymmetric whatever a file says, and a
            pointwise convolution quantizes each pixel on its own.
        tables_by_floats: Whether a few float operators run faster than a look-up in a table.
        speeds: How fast it runs each form of a layer, which guides the search of `calibrate`.
    """

    name: str
    operators: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    options_of: Callable[..., dict[str, Any]] = lambda *_, **__: {}
    limit_of: Callable[..., Limit | None] = limit_of
    check_layer: Callable[[Any, Sequence[Any]], None] = lambda *_: None
    splits_silu: bool = False
    takes_uint8: bool = True
    max_pair_sum: int | None = None
    runs_tflite: bool = True
    lacks_operator: Callable[[str, str], bool] = lambda *_: False
    max_ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    takes_int4: Callable[[str, str, QArray], bool] = lambda *_: False
    may_use_cmsis_nn: bool = False
    max_joined: int | None = None
    computes_shapes: bool = True
    resizes_transposed_conv: bool = False
    clamps_transposed_conv: bool = True
    narrows_transposed_bias: bool = True
    requantizes_in_relu6: bool = True
    has_dynamic_range: bool = True
    dynamic_rows: str = "asymmetric"
    chooses_dynamic_range: bool = False
    tables_by_floats: bool = True
    speeds: Speeds = XNNPACK_SPEEDS

    def compute(self, kind: str, /, *inputs: Any, **arguments: Any) -> Any:
        """Computes a layer, in the float form of its kind if it neither reads nor gives codes."""
        record = KINDS[kind]
        if not record.has_float_form or isinstance(inputs[0], QArray) or "to" in arguments:
            return self.operators.get(kind, record.in_integers)(self, *inputs, **arguments)
        bounds, run = arguments.pop("activation", None), record.float_layer or record.in_float
        assert run is not None
        if record.keeps_params:
            return clamp(run(*inputs, **arguments), bounds)
        # The barriers make XLA compile it alike in every program.
        result = run(*lax.optimization_barrier(inputs), **arguments)
        return lax.optimization_barrier(clamp(result, bounds))


TARGETS: dict[str, Target] = {}


def as_target(name: Any) -> Target:
    return TARGETS[as_choice("target", name, list(TARGETS))]
