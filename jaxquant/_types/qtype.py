"""QType: which integers a quantized array may hold."""

import dataclasses

import numpy as np
from jax.typing import DTypeLike

from jaxquant._types.arguments import Rule, as_dtype, as_flag, as_int, in_range
from jaxquant._types.stored import Stored


@dataclasses.dataclass(frozen=True, repr=False)
class QType(Stored):
    """A range of integer codes, stored in the smallest 8- or 16-bit dtype that holds it.

    Args:
        bits: The width, from 2 to 16.
        signed: Whether codes run from `-2**(bits - 1)` or from 0.
        symmetric: Whether the zero point is always 0.
        narrow: Whether to drop the lowest code, as in -127..127.
    """

    bits: int
    signed: bool = True
    symmetric: bool = False
    narrow: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", as_int("bits", self.bits))
        if not 2 <= self.bits <= 16:
            raise ValueError(f"bits must be from 2 to 16, got {self.bits}")
        for name in ("signed", "symmetric", "narrow"):
            object.__setattr__(self, name, as_flag(name, getattr(self, name)))
        if self.symmetric and self.qmin > 0:
            raise ValueError(
                "a symmetric type needs the code 0, which signed=False, narrow=True drops"
            )

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'int' if self.signed else 'uint'}{8 if self.bits <= 8 else 16}")

    @property
    def qmin(self) -> int:
        return (-(1 << self.bits - 1) if self.signed else 0) + self.narrow

    @property
    def qmax(self) -> int:
        return (1 << self.bits - self.signed) - 1

    def __repr__(self) -> str:
        for name, qtype in _NAMED.items():
            if qtype == self:
                return name
        flags = [
            f", {field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"QType({self.bits}{''.join(flags)})"


def reach_of(qtype: QType) -> int:
    """Returns the greatest distance that a code of this type can have from its zero point."""
    return max(qtype.qmax, -qtype.qmin) if qtype.symmetric else qtype.qmax - qtype.qmin


def name_of(qtype: QType) -> str:
    """Returns a name such as "int4_symmetric", which checkpoints hold in their keys."""
    flags = [flag for flag in ("symmetric", "narrow") if getattr(qtype, flag)]
    return "_".join([f"{'int' if qtype.signed else 'uint'}{qtype.bits}", *flags])


QASYMM8 = QType(8, signed=False)
QASYMM8_SIGNED = QType(8)
QSYMM8 = QType(8, symmetric=True)
QASYMM16 = QType(16, signed=False)
QSYMM16 = QType(16, symmetric=True)
WEIGHT_TYPE = QType(8, symmetric=True, narrow=True)  # The default recipe gives weights this.

_NAMED = {
    "QASYMM8": QASYMM8,
    "QASYMM8_SIGNED": QASYMM8_SIGNED,
    "QSYMM8": QSYMM8,
    "QASYMM16": QASYMM16,
    "QSYMM16": QSYMM16,
}
_BY_DTYPE = {
    f"{'' if signed else 'u'}int{bits}": QType(bits, signed)
    for bits in (2, 4, 8, 16)
    for signed in (True, False)
}

QTypeLike = QType | DTypeLike


def as_qtype(value: QTypeLike) -> QType:
    """A QType, the name of one, or an integer dtype, which allows any zero point."""
    if isinstance(value, QType):
        return value
    if isinstance(value, str) and value.upper() in _NAMED:
        return _NAMED[value.upper()]
    if (dtype := as_dtype(value)) is not None and dtype.name in _BY_DTYPE:
        return _BY_DTYPE[dtype.name]
    raise TypeError(
        f"qtype must be a QType, one of {', '.join(_NAMED)}, or an integer dtype of at most "
        f"16 bits, got {value!r}"
    )


def zero_point_range(qtype: QType) -> tuple[int, int]:
    return (0, 0) if qtype.symmetric else (qtype.qmin, qtype.qmax)


def zero_point_rule(qtype: QType) -> Rule:
    if qtype.symmetric:
        return in_range("zero_point", 0, 0, f"the symmetric type {qtype}")
    rule = in_range("zero_point", qtype.qmin, qtype.qmax, repr(qtype))
    # A learned zero point stands for its nearest code.
    return rule._replace(holds=lambda zero_point: rule.holds(zero_point.round()))
