"""Recipe: the choices that calibration makes for each layer."""

import dataclasses
import enum
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._calibration.choose import METHODS, as_method
from jaxquant._types.arguments import as_choice, as_flag, as_int, as_real
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM16, QType, as_qtype
from jaxquant._types.stored import Stored
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE
from jaxquant.ops.formats.coded_panels import GRIDS

DYNAMIC = "dynamic"
_OF_WHOLE_FUNCTIONS = "overrides", "outputs", "min_snr", "max_bits", "state"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Stored):
    """Says how `calibrate` and `quantize_weights` quantize.

    Args:
        activations: The type of each layer's result, or a width: 8 is QASYMM8_SIGNED, and 16 is
            QSYMM16. With "dynamic", tensors are floats, and a product quantizes its input in each
            call. With None, `calibrate` starts from 8 bits and searches for what reaches `min_snr`.
        weights: The type of the weights, or the width of a symmetric one: 8 is -127 to 127. For
            `quantize_weights`, it may also be GGUF's "Q4_0", "Q4_1" or "Q8_0", with blocks of 32.
        per_channel: Whether each output channel's weights have their own scale.
        block_size: How many weights along the contracted axis share a scale: a multiple of 32.
            `calibrate` takes it only with `weights=4` and dynamic activations.
        max_bits: For `quantize_weights` with batches: the bits that a weight may take on average.
            What `weights` leaves of them goes to the matrices that gain most from 8 bits.
        method: The method of `choose_params` that chooses the ranges of activations.
        weight_method: The method that chooses the ranges of weights.
        percentile: The percentile that the method "percentile" uses.
        smoothing: For a normalization or a 16-bit layer: the share, from 0 to 1, of the differences
            between its channels that is moved into the weights of the dense layers after it.
        outputs: "codes", or "float" for results that the last layers give as floats, unrounded.
        min_snr: The signal-to-noise ratio, in decibels, that each result should reach.
        state: For a streaming model, maps the key of an input to that of the result which is its
            value in the next call. The batches are then consecutive time steps.
        overrides: Maps a layer's name, a weight's path, or a pattern with `*` to "float", or to a
            dict of the arguments above other than `max_bits`, `outputs`, `min_snr` and `state`.
            Later entries win.

    Example:
        >>> Recipe(weights=4, overrides={"conv_0": {"weights": 8}, "head*": "float"}).weights
        QType(4, symmetric=True, narrow=True)
    """

    activations: Any = None
    weights: Any = 8
    per_channel: bool = True
    block_size: int | None = None
    max_bits: float | None = None
    method: str = "minmax"
    weight_method: str = "minmax"
    percentile: float = 99.99
    smoothing: float | None = None
    outputs: str = "codes"
    min_snr: float = 20.0
    state: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping):
            raise TypeError(f"overrides must be a dict, got {type(self.overrides).__name__}")
        weights = _as_weights(self.weights)
        vars(self).update(
            activations=_as_activations(self.activations),
            weights=weights,
            per_channel=as_flag("per_channel", self.per_channel),
            block_size=_as_block_size(self.block_size, self.per_channel, weights),
            max_bits=_as_max_bits(self.max_bits),
            method=as_choice("method", self.method, METHODS),
            weight_method=as_choice("weight_method", self.weight_method, METHODS),
            percentile=as_method(self.method, self.percentile)[1],
            smoothing=_as_smoothing(self.smoothing),
            outputs=as_choice("outputs", self.outputs, ("codes", "float")),
            min_snr=_as_decibels(self.min_snr),
            state=_as_state(self.state),
            overrides={name: _as_override(name, value) for name, value in self.overrides.items()},
        )
        for value in self.overrides.values():
            dataclasses.replace(self, overrides={}, **(value if value != "float" else {}))

    @property
    def codes_type(self) -> QType:
        """Returns the type of a result wherever it is quantized, which is int8 unless stated."""
        return self.activations if isinstance(self.activations, QType) else QASYMM8_SIGNED

    @property
    def gives_floats(self) -> bool:
        return self.outputs == "float" or self.activations == DYNAMIC

    def as_code(self) -> str:
        """Returns the call that makes this recipe, without the arguments that are the default."""
        default = Recipe()._to_fields()
        stated = (f"{k}={v!r}" for k, v in self._to_fields().items() if v != default[k])
        return f"Recipe({', '.join(stated)})"


def _as_activations(value: Any) -> QType | str | None:
    if isinstance(value, str) and value.lower() == DYNAMIC:
        return DYNAMIC
    try:
        return None if value is None else _as_type("activations", value, is_symmetric=False)
    except (TypeError, ValueError) as error:
        if isinstance(value, int | np.integer | QType):
            raise
        raise type(error)(
            f"activations must be None, a width, a type of at most 8 bits, QSYMM16 or {DYNAMIC!r}, "
            f"got {value!r}"
        ) from None


def _as_weights(value: Any) -> QType | str:
    value = value.name if isinstance(value, enum.Enum) else value  # gguf's types are integers too.
    if not (isinstance(value, str) and re.match(r"(?i)I?Q\d", value)):
        return _as_type("weights", value, is_symmetric=True)
    if value.upper() not in GRIDS:
        names = ", ".join(map(repr, GRIDS))
        raise ValueError(f"among GGUF's types, weights must be one of {names}, got {value!r}")
    return value.upper()


def _as_decibels(value: Any) -> float:
    if not np.isfinite(decibels := as_real("min_snr", value)):
        raise ValueError(f"min_snr must be a finite number of decibels, got {decibels}")
    return decibels


def _as_state(value: Any) -> dict[str, str] | None:
    if value is None:
        return None
    is_mapping = isinstance(value, Mapping)
    if not is_mapping or not all(type(key) in (str, int) for pair in value.items() for key in pair):
        raise TypeError(
            f"state must map the key of an input to the key of a result, as in "
            f"{{'h': 'next_h'}}, got {value!r}"
        )
    return {str(key): str(result) for key, result in value.items()} or None


def _as_max_bits(value: Any) -> float | None:
    if value is not None and not 0 < (value := as_real("max_bits", value)) < np.inf:
        raise ValueError(f"max_bits must be None or a positive, finite number, got {value}")
    return value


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


def _as_block_size(value: Any, per_channel: Any, weights: QType | str) -> int | None:
    if weights in GRIDS:
        if not per_channel or (value is not None and value != BLOCK_MULTIPLE):
            raise ValueError(
                f"weights={weights!r} has blocks of {BLOCK_MULTIPLE} in each channel, got "
                f"block_size={value} and per_channel={per_channel}"
            )
        return BLOCK_MULTIPLE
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
    fields = [f.name for f in dataclasses.fields(Recipe) if f.name not in _OF_WHOLE_FUNCTIONS]
    if isinstance(name, str) and isinstance(value, Mapping) and value.keys() <= set(fields):
        is_grid = "weights" in value and _as_weights(value["weights"]) in GRIDS
        return ({"block_size": BLOCK_MULTIPLE} if is_grid else {}) | dict(value)
    raise TypeError(
        f"an override must map a name to 'float', or to a dict with keys among {fields}, "
        f"got {name!r}: {value!r}"
    )
