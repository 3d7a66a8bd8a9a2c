"""The options that scales carry, and that a Model records."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxquant._types.qparams import QParams
from jaxquant._types.stored import Stored


@dataclasses.dataclass(frozen=True)
class Options(Stored):
    """The choices of a calibration that hold for the whole function.

    Attributes:
        float_outputs: The results are floats that were never rounded to codes.
        exact_activations: A function matches a named activation only if they agree as closely as
            float32 allows. Otherwise they may differ by 1e-6, which only tiny values would show.
        mask_inputs: An input that is added before a softmax is a mask.
        float_scans: These scans stay whole and run in float. They are numbered in their order.
        target: The runtime that the scales were chosen for, unless that is the default one.
        state: The key of each input that is state, with that of the result which replaces it.
    """

    float_outputs: bool = False
    exact_activations: bool = False
    mask_inputs: bool = False
    float_scans: tuple[int, ...] = ()
    target: str | None = None
    state: tuple[tuple[str, str], ...] = ()

    def stated(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        return {name: value for name, value in self._to_fields().items() if value}


class CalibratedParams(QParams):
    """An entry of scales that carries options which are not the default.

    Every entry holds the options, as a static field and not as leaves. So they survive a copy of
    the dict, the replacement of some entries, and training.
    """

    _static = (*QParams._static, "options")
    options: Options

    def _type_name(self) -> str | None:
        values = [*map(str, self.options.float_scans), self.options.target]
        words = [super()._type_name(), *self.options.stated(), *values]
        return "_".join(filter(None, words))

    def __repr__(self) -> str:
        stated = "".join(f", {name}={value!r}" for name, value in self.options.stated().items())
        return f"{super().__repr__().removesuffix(')')}{stated})"


def with_options(scales: Mapping[str, QParams], options: Options) -> dict[str, QParams]:
    """Returns the scales with these options on every entry."""
    kind, added = (CalibratedParams, {"options": options}) if options.stated() else (QParams, {})
    fields = (*QParams._leaves, *QParams._static)
    return {
        key: kind._unchecked(**{name: getattr(params, name) for name in fields}, **added)
        for key, params in scales.items()
    }


def options_of(scales: Mapping[str, QParams]) -> Options:
    """Returns the options that the scales carry, which must be the same on all entries."""
    found = {x.options: key for key, x in scales.items() if isinstance(x, CalibratedParams)}
    if len(found) > 1:
        keys = " and ".join(map(repr, found.values()))
        raise ValueError(f"scales must come from one calibration, but {keys} have other options")
    return next(iter(found), Options())
