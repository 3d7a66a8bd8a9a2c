"""Recipe: the choices that calibration makes for each layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._calibration.choose import METHODS, as_method
from jaxquant._types.arguments import as_choice, as_flag, as_int
from jaxquant._types.qtype import QSYMM16, QType, as_qtype
from jaxquant._types.stored import Stored
from jaxquant.ops.formats.block_panels import BLOCK_MULTIPLE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Stored):
    """Says how `calibrate` and `quantize_weights` quantize. The default is what LiteRT deploys.

    Args:
        activations: The type of each layer's result, or a width: 8 is QASYMM8_SIGNED, and 16 is
            QSYMM16.
        weights: The type of the weights, or the width of a symmetric one: 8 is -127 to 127.
        per_channel: Whether each output channel's weights have their own scale.
        block_size: How many weights along the contracted axis share a scale: a multiple of 32.
            Only `quantize_weights` takes it.
        method: The method of `choose_params` that chooses the ranges of activations.
        weight_method: The method that chooses the ranges of weights.
        percentile: The percentile that the method "percentile" uses.
        smoothing: For a normalization or a 16-bit layer: the share, from 0 to 1, of the differences
            between its channels that is moved into the weights of the dense layers after it.
        outputs: "codes", or "float" for results that the last layers give as floats, unrounded.
        overrides: Maps a layer's name, a weight's path, or a pattern with `*` to "float", or to a
            dict of the arguments above other than `outputs`. Later entries win.

    Example:
        >>> Recipe(weights=4, overrides={"conv_0": {"weights": 8}, "head*": "float"}).weights
        QType(4, symmetric=True, narrow=True)
    """

    activations: Any = 8
    weights: Any = 8
    per_channel: bool = True
    block_size: int | None = None
    method: str = "minmax"
    weight_method: str = "minmax"
    percentile: float = 99.99
    smoothing: float | None = None
    outputs: str = "codes"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping):
            raise TypeError(f"overrides must be a dict, got {type(self.overrides).__name__}")
        vars(self).update(
            activations=_as_type("activations", self.activations, is_symmetric=False),
            weights=_as_type("weights", self.weights, is_symmetric=True),
            per_channel=as_flag("per_channel", self.per_channel),
            block_size=_as_block_size(self.block_size, self.per_channel),
            method=as_choice("method", self.method, METHODS),
            weight_method=as_choice("weight_method", self.weight_method, METHODS),
            percentile=as_method(self.method, self.percentile)[1],
            smoothing=_as_smoothing(self.smoothing),
            outputs=as_choice("outputs", self.outputs, ("codes", "float")),
            overrides={name: _as_override(name, value) for name, value in self.overrides.items()},
        )
        for value in self.overrides.values():
            dataclasses.replace(self, overrides={}, **(value if value != "float" else {}))


def _as_type(name: str, value: Any, is_symmetric: bool) -> QType:
    is_width = isinstance(value, int | np.integer)
    if not is_symmetric and (value == 16 if is_width else as_qtype(value) == QSYMM16):
        return QSYMM16
    qtype = QType(value, True, is_symmetric, is_symmetric) if is_width else as_qtype(value)
    if qtype.bits > 8:
        other = "" if is_symmetric else ", or be 16 or QSYMM16"
        raise ValueError(f"{name} must have at most 8 bits{other}, got {qtype}")
    return qtype


def _as_smoothing(value: Any) -> float | None:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value <= 1):
        raise ValueError(f"smoothing must be None or a number from 0 to 1, got {value!r}")
    return value if value is None else float(value)


def _as_block_size(value: Any, per_channel: Any) -> int | None:
    if value is None:
        return None
    if (size := as_int("block_size", value)) < 1 or size % BLOCK_MULTIPLE:
        raise ValueError(f"block_size must be None or a multiple of {BLOCK_MULTIPLE}, got {size}")
    if not per_channel:
        raise ValueError(f"block_size must be None with per_channel=False, got {size}")
    return size


def _as_override(name: Any, value: Any) -> Any:
    if isinstance(name, str) and isinstance(value, str) and value.lower() == "float":
        return "float"
    fields = [f.name for f in dataclasses.fields(Recipe) if f.name not in ("overrides", "outputs")]
    if isinstance(name, str) and isinstance(value, Mapping) and value.keys() <= set(fields):
        return dict(value)
    raise TypeError(
        f"an override must map a name to 'float', or to a dict with keys among {fields}, "
        f"got {name!r}: {value!r}"
    )
