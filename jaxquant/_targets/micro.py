"""The target for TensorFlow Lite Micro, whose reference kernels differ in places from LiteRT's."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import on_any_target
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.lstm import lstm
from jaxquant._graph.kinds.products import dense
from jaxquant._graph.speeds import Precision, Speeds
from jaxquant._graph.target import TARGETS, Target
from jaxquant._primitives.arithmetic import centre, rescale, saturate, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._targets.reference import check_softmax
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QType
from jaxquant.ops._elementwise.file_operators import define_rsqrt
from jaxquant.ops._shared.fixed_point import exp_of_negative, shift_right, two_over_one_plus
from jaxquant.ops._shared.formulas import as_table

# Micro lacks the operators in `_MISSING` for all dtypes, and those in `_MISSING_FOR` for one.
_MISSING = {"GELU", "REDUCE_ANY", "RELU_N1_TO_1", "RELU_0_TO_1", "EMBEDDING_LOOKUP"}
_MISSING |= {"ATAN2", "POW", "REDUCE_PROD", "SIGN", "TOPK_V2"}
_REDUCTIONS = {"SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN"}
_GATHERS, _ARG_MAX_MIN = {"GATHER", "GATHER_ND"}, {"ARG_MAX", "ARG_MIN"}
_MISSING_FOR = {
    "int16": {
        *_GATHERS,
        "REDUCE_MAX",
        "REDUCE_MIN",
        "RESIZE_BILINEAR",
        "MIRROR_PAD",
        "DIV",
        "PRELU",
    },
    "int32": {
        *_GATHERS,
        *_ARG_MAX_MIN,
        *_REDUCTIONS,
        "ABS",
        "NEG",
        "FLOOR_DIV",
        "TRANSPOSE",
        "SELECT_V2",
    },
    "bool": {"TRANSPOSE", "PAD", "PADV2", "PACK", "UNPACK", "SELECT_V2"},
}


def _lacks_operator(name: str, dtype: str) -> bool:
    if dtype == "uint8":
        return name not in ("QUANTIZE", "DEQUANTIZE", "RESHAPE")
    return dtype == "int64" or name in _MISSING or name in _MISSING_FOR.get(dtype, ())


def _takes_int4(operator: str, dtype: str, w: QArray) -> bool:
    is_taken = (
        w.scale.size == 1
        if operator == "FULLY_CONNECTED"
        else operator in ("CONV_2D", "DEPTHWISE_CONV_2D")
    )
    return is_taken and dtype == "int8"


def _has_16_bits(kind: str, options: Mapping[str, Any]) -> bool:
    is_mirrored = options.get("mode", "constant") != "constant"
    is_missing = kind in ("table", "gelu", "hard_swish", "gather", "max", "min")
    return not (is_missing or is_mirrored or options.get("method") == "bilinear")


# These are guesses for a microcontroller, in units of one product of bytes.
_TIMES = {Precision.INT8: 1.0, Precision.INT16: 2.0, Precision.FLOAT: 10.0}


def _define_gate(*operands: jax.Array, qtype: QType, is_tanh: bool) -> jax.Array:
    """Computes an 8-bit sigmoid or tanh in fixed point, from an input with 27 fraction bits."""
    codes, input_scale, input_zero_point, _, zero_point = operands
    x = centre(codes, input_zero_point).astype(np.int64)
    multiplier = input_scale.astype(np.float64) * 2**27
    radius = 15 << 32 >> (jnp.frexp(multiplier)[1].astype(np.int64) + 5).clip(0, 63)
    a = rescale(jnp.where(abs(x) < radius, x, 0), *split_multiplier(multiplier), "double")
    doubled = two_over_one_plus(exp_of_negative(-abs(a), 5 if is_tanh else 4))
    if is_tanh:
        steps, ends = shift_right(jnp.sign(a) * saturate(4 * (doubled - 2**29)), 24), (-128, 128)
    else:
        upper = saturate(2 * doubled)
        share = jnp.where(a == 0, 2**30, jnp.where(a > 0, upper, 2**31 - 1 - upper))
        steps, ends = shift_right(share, 23), (0, 256)
    steps = jnp.where(x <= -radius, ends[0], jnp.where(x >= radius, ends[1], steps))
    return to_codes(steps, zero_point, qtype)


def _gate(kind: str, target: Target, x: QArray, *, to: QParams) -> QArray:
    if x.qtype.bits > 8:
        return KINDS[kind].in_integers(target, x, to=to)
    return as_table(_define_gate, x, to=to, is_tanh=kind == "tanh")


def _lstm(target: Target, *inputs: QArray, cell: ops.QLSTM, **options: Any) -> Any:
    parts = cell.peephole, cell.norm_weights, cell.projection
    if len(cell.bias) != 4 or any(part is not None for part in parts):
        raise ValueError(f"Micro takes only an LSTM of four plain gates, got {cell}")
    return lstm(*inputs, cell=cell._replace(hidden=cell.output), interpolates=True, **options)


TARGETS["micro"] = Target(
    name="micro",
    operators={
        "dense": on_any_target(dense, rounding="double"),
        "sigmoid": functools.partial(_gate, "sigmoid"),
        "tanh": functools.partial(_gate, "tanh"),
        "softmax": functools.partial(KINDS["softmax"].in_integers, is_float32=True),
        "lstm": _lstm,
        "rsqrt": on_any_target(functools.partial(as_table, define_rsqrt)),
    },
    check_layer=check_softmax,
    splits_silu=True,
    takes_uint8=False,
    lacks_operator=_lacks_operator,
    max_ranks={"STRIDED_SLICE": 4, "TRANSPOSE": 5, "BROADCAST_TO": 5, "MIRROR_PAD": 5},
    takes_int4=_takes_int4,
    may_use_cmsis_nn=True,
    max_joined=10,
    computes_shapes=False,
    clamps_transposed_conv=False,
    narrows_transposed_bias=False,
    requantizes_in_relu6=False,
    has_dynamic_range=False,
    tables_by_floats=False,
    speeds=Speeds(_TIMES, _TIMES, {}, has_16_bits=_has_16_bits),
)
