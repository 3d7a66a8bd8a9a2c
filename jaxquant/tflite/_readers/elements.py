"""Operators that have no weights: arithmetic, activations, pools and reductions."""

import functools
from collections.abc import Callable

import numpy as np

from jaxquant._exporting.formulas import FORMULAS, table_of
from jaxquant._graph.kinds.activations import RELU6
from jaxquant._graph.layer import Layer
from jaxquant._types.arguments import as_axis, cast
from jaxquant.tflite._operator import OperatorReader, any_batch, check_shape
from jaxquant.tflite._schema import CLIP_BOUNDS, OPERATORS, RESIZES
from jaxquant.tflite._tensors import BYTES, params_of, require_type, values_of


def axes_of(op: OperatorReader, rank: int) -> tuple[int, ...]:
    return tuple(sorted({as_axis("axis", axis, rank) for axis in op.integers(1).ravel()}))


def _arithmetic(kind: str, op: OperatorReader) -> None:
    a, b = op.real_input(0), op.real_input(1)
    if op.option("potScaleInt16", False) and a.dtype == "int16":
        scales = [tensor.scale[0] for tensor in (op.tensor(0), op.tensor(1), op.output)]
        if (abs(np.log2(scales) - np.round(np.log2(scales))) < 1e-3).all():
            raise ValueError("its potScaleInt16 must be off, since its scales are powers of two")
    op.add_layer(kind, [a, b], activation=op.activation)


def _binary(kind: str, op: OperatorReader, **options: bool) -> None:
    op.add_layer(kind, [op.real_input(0), op.real_input(1)], **options)


def _select(op: OperatorReader) -> None:
    require_type(op.tensor(0), "bool")
    op.add_layer("select", [op.layer(0), op.real_input(1), op.real_input(2)])


def _unary(kind: str, op: OperatorReader, **fields: str) -> None:
    if kind in ("gelu", "log_softmax", "hard_swish"):
        require_type(op.output, "int8", "uint8", "float32")
    options = {name: op.option(field, False) for name, field in fields.items()}
    op.add_layer(kind, [op.real_input(0)], **options)


def _clip(bounds: tuple[float, float], op: OperatorReader) -> None:
    x, options = op.real_input(0), {"min": bounds[0], "max": bounds[1]}
    if bounds != RELU6 or not x.holds_codes or op.graph.target.requantizes_in_relu6:
        return op.add_layer("clip", [x], **options)
    # This runtime only clamps the codes, whatever the parameters of the result.
    clamped = op.graph.add(f"{op.output.name}/clamped", "clip", [x], {"to": x.params}, **options)
    op.add_layer("reshape", [clamped], shape=any_batch(x.shape))


def _pool(kind: str, op: OperatorReader) -> None:
    window = op.option("filterHeight"), op.option("filterWidth")
    op.add_layer(kind, [op.images()], window=window, **op.sliding)


def _reduce(kind: str, op: OperatorReader) -> None:
    x = op.real_input(0)
    op.add_layer(kind, [x], axis=axes_of(op, len(x.shape)), keepdims=op.option("keepDims", False))


def _resize(method: str, op: OperatorReader) -> None:
    x, size = op.images(), tuple(op.integers(1).ravel().tolist())
    check_shape(op.output.name, (x.shape[0], *size, x.shape[3]))
    op.add_layer(
        "resize",
        [x],
        size=size,
        method=method,
        align_corners=op.option("alignCorners", False),
        half_pixel_centers=op.option("halfPixelCenters", False),
    )


def _table(op: OperatorReader) -> None:
    x, table = op.layer(0), values_of(op.tensor(2), op.output.type)
    params_of(op.output)
    _add_table(op, x, table)


def _formula(name: str, op: OperatorReader) -> None:
    nudge = _floats(op, len(op.operator.inputs) - 1).item()
    table = table_of(name, params_of(op.tensor(0)), params_of(op.output, *BYTES), nudge)
    _add_table(op, op.layer(0), table)


def _add_table(op: OperatorReader, x: Layer, table: np.ndarray) -> None:
    by_bits = np.roll(table, np.iinfo(x.dtype).min)
    op.add_layer("table", [x], {"table": cast(by_bits, table.dtype)})


def _floats(op: OperatorReader, place: int, size: int = 1) -> np.ndarray:
    values = values_of(op.tensor(place), "float32")
    if values.shape != (size,) or not np.isfinite(values).all():
        raise ValueError(f"tensor {op.tensor(place).name!r} must be {size} finite floats")
    return values


def _codes_of_any_width(op: OperatorReader) -> list:
    params_of(op.tensor(0))
    params_of(op.output)
    return [op.layer(0)]


def _norm(kind: str, op: OperatorReader) -> None:
    inputs = _codes_of_any_width(op)
    inner, outer = (_floats(op, place).item() for place in (2, 3))
    gain, offset = (cast(_floats(op, place, inputs[0].shape[-1]), np.float32) for place in (4, 5))
    op.add_layer(
        kind, inputs, {"gain": gain, "offset": offset}, inner_epsilon=inner, outer_epsilon=outer
    )


def _group_norm(op: OperatorReader) -> None:
    inner, outer = (_floats(op, place).item() for place in (3, 4))
    gain, offset = (values_of(op.tensor(place), "float32") for place in (5, 6))
    arrays = {"gain": cast(gain.ravel(), np.float32), "offset": cast(offset.ravel(), np.float32)}
    options = {"inner_epsilon": inner, "outer_epsilon": outer, "groups": len(gain)}
    op.add_layer("group_norm", _codes_of_any_width(op), arrays, **options)


def _l2_normalization(op: OperatorReader) -> None:
    require_type(op.output, "float32")
    op.choice("fusedActivationFunction", [None], 0)
    size = (x := op.real_input(0)).shape[-1]
    arrays = {
        "gain": cast(np.array(size**-0.5), np.float32),
        "offset": cast(np.zeros(()), np.float32),
    }
    op.add_layer("rms_norm", [x], arrays, inner_epsilon=1e-12 / size, outer_epsilon=0.0)


def _masked_softmax(op: OperatorReader) -> None:
    require_type(op.tensor(2), "float32")
    op.add_layer("softmax", [*_codes_of_any_width(op), op.layer(2)], beta=_floats(op, 1).item())


# The readers of the operators that `fuse_idioms` makes.
_FUSED: dict[str, Callable[[OperatorReader], None]] = {
    **{kind: functools.partial(_norm, kind) for kind in ("layer_norm", "rms_norm")},
    "softmax": _masked_softmax,
    "log_softmax": lambda op: op.add_layer(
        "log_softmax", _codes_of_any_width(op), beta=_floats(op, 1).item()
    ),
    "table": _table,
    "group_norm": _group_norm,
    **{name: functools.partial(_formula, name) for name in FORMULAS},
}
_BY_KIND: dict[str, Callable[[OperatorReader], None]] = {
    **{
        kind: functools.partial(_arithmetic, kind)
        for kind in ("add", "subtract", "multiply", "divide")
    },
    **{kind: functools.partial(_binary, kind) for kind in ("prelu", "squared_difference")},
    **{kind: functools.partial(_binary, kind, of_codes=True) for kind in ("maximum", "minimum")},
    **{
        kind: functools.partial(_unary, kind)
        for kind in ("sigmoid", "tanh", "hard_swish", "rsqrt", "log_softmax")
    },
    **{kind: functools.partial(_pool, kind) for kind in ("max_pool", "avg_pool")},
    **{kind: functools.partial(_reduce, kind) for kind in ("mean", "sum", "max", "min")},
    "softmax": functools.partial(_unary, "softmax", beta="beta"),
    "leaky_relu": functools.partial(_unary, "leaky_relu", negative_slope="alpha"),
    "gelu": functools.partial(_unary, "gelu", approximate="approximate"),
}
READERS = {
    **{OPERATORS[kind][0]: reader for kind, reader in _BY_KIND.items()},
    **{name: functools.partial(_clip, bounds) for name, bounds in CLIP_BOUNDS.items()},
    **{name: functools.partial(_resize, method) for method, (name, _) in RESIZES.items()},
    "L2_NORMALIZATION": _l2_normalization,
    OPERATORS["select"][0]: _select,
    **_FUSED,
}
