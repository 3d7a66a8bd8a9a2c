"""Packs a matrix of integer codes in groups, which is what all the layouts hold."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxquant._checkpoints.bit_fields import split_bits
from jaxquant._checkpoints.loading import BlockFormat, read_matrices
from jaxquant._types.qtype import QType
from jaxquant.huggingface._files import Tensor
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE, Coding
from jaxquant.ops.formats.coded_panels import coded_depth
from jaxquant.ops.formats.parameter_lines import Parameters

FLOATS = "float16", "bfloat16", "float32"


class Module:
    """The tensors of one quantized layer. It remembers which of them a layout has taken."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.prefix, self._tensors, self.taken = prefix, tensors, list[Tensor]()

    def has(self, part: str) -> bool:
        return self.prefix + part in self._tensors

    def take(self, part: str, dtypes: tuple[str, ...], *shapes: tuple[int | None, ...]) -> Tensor:
        """Returns a tensor, which must have one of the shapes. None stands for any size."""
        if (tensor := self._tensors.get(name := self.prefix + part)) is None:
            raise ValueError(f"the tensor {name!r} is missing")
        fits = 0 not in tensor.shape and any(
            len(shape) == len(tensor.shape)
            and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
            for shape in shapes
        )
        if not fits or tensor.dtype.name not in dtypes:
            shape = ", ".join("any" if n is None else str(n) for n in shapes[0])
            raise ValueError(
                f"by its quantization_config, the tensor {name!r} must be {' or '.join(dtypes)} of "
                f"shape ({shape}), got {tensor.dtype} of shape {tensor.shape}"
            )
        self.taken.append(tensor)
        return tensor


def signed_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Splits int32 on the last axis into fields of `bits` bits, less half of their range."""
    fields = split_bits(np.ascontiguousarray(words).view(np.uint8), bits)
    return (fields - (1 << bits - 1)).view(np.int8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedMatrix:
    """A matrix of the shape (out, in). Each weight is its group's `scale * (code - zero point)`."""

    shape: tuple[int, int]
    bits: int
    group_size: int  # It is `in` if each output channel is one group.
    codes: Callable[[int, int], np.ndarray]  # A range of the output channels, as signed (in, out).
    parameters: Callable[[], tuple[np.ndarray, Any]]  # Scales and zero points, as (groups, out).
    is_symmetric: bool  # whether the configuration says that there are no zero points
    groups: Tensor | None  # It gives the group of each input channel.
    is_reordered: bool = False  # whether the configuration says that input channels are permuted

    def __post_init__(self) -> None:
        if self.group_size < self.shape[1] and self.group_size % (BLOCK_MULTIPLE // 2):
            raise ValueError(f"group_size must be -1 or a multiple of 16, got {self.group_size}")

    def read(self) -> Any:
        """Returns the packed weights. The layers of one configuration can be stacked."""
        depth, size, order = self.shape[1], self.group_size, self._order()
        step = size if size % BLOCK_MULTIPLE == 0 else BLOCK_MULTIPLE // 2
        block_size = step if size < depth else None
        padded, (scale, zero_point) = coded_depth(depth, block_size), self.parameters()
        zero_point = np.broadcast_to(np.int8(zero_point), scale.shape)
        is_symmetric = self.is_symmetric and not zero_point.any()
        groups = np.minimum(np.arange(0, padded, block_size or padded) // size, len(scale) - 1)

        def read(start: int, stop: int) -> tuple[np.ndarray, Parameters]:
            codes = self.codes(start, stop)[slice(depth) if order is None else order]
            own = None if is_symmetric else zero_point[groups, start:stop]
            return np.pad(codes, [(0, padded - depth), (0, 0)]), Parameters(
                scale[groups, start:stop], own
            )

        format = BlockFormat(
            QType(self.bits, symmetric=is_symmetric), Coding(self.bits), block_size
        )
        return read_matrices(self.shape, format, read, order)

    def _order(self) -> np.ndarray | None:
        """Returns the input channels group by group, or None if they already lie so."""
        expected = np.arange(self.shape[1]) // self.group_size
        groups = expected if self.groups is None else self.groups.read()
        if (groups == -1).all():  # compressed-tensors marks unused indices so.
            groups = expected
        if not np.array_equal(np.sort(groups), expected):
            raise ValueError(f"its g_idx must put {self.group_size} input channels into each group")
        is_in_order = np.array_equal(groups, expected) and not (
            self.is_reordered and expected[-1] > 0
        )
        return None if is_in_order else np.argsort(groups, kind="stable")


def option(config: dict[str, Any], name: str, choices: Any, default: Any = None) -> Any:
    """Returns an entry of a configuration, which must be among `choices` in either letter case."""
    value = default if config.get(name) is None else config[name]
    if (value := value.lower() if isinstance(value, str) else value) not in list(choices):
        raise ValueError(
            f"in its quantization_config, {name} must be one of {', '.join(map(repr, choices))}, "
            f"got {value!r}"
        )
    return value


def group_size_of(config: dict[str, Any], depth: int) -> int:
    size = config.get("group_size", -1)
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise ValueError(
            f"in its quantization_config, group_size must be -1 or positive, got {size!r}"
        )
    return depth if size == -1 else min(size, depth)


def refuse_entries(config: dict[str, Any], *names: str) -> None:
    """Refuses the options with which a model computes more than products with its weights."""
    for name in filter(config.get, names):
        raise ValueError(
            f"its quantization_config must have no {name}, which changes the model's function"
        )


def by_scheme(
    module: Module,
    schemes: Sequence[dict[str, Any]],
    find: Callable[[Module, dict[str, Any]], GroupedMatrix],
) -> GroupedMatrix:
    """Returns the matrix for the first scheme that its tensors fit.

    The shapes decide, since a configuration names layers by their classes or by regular
    expressions.
    """
    found: list[GroupedMatrix] = []
    problem = ValueError(f"no scheme in its quantization_config quantizes {module.prefix[:-1]!r}")
    for scheme in schemes:
        try:
            found.append(find(module, scheme))
        except ValueError as error:
            problem = error
    if not found:
        raise problem
    sizes = sorted({matrix.group_size for matrix in found})
    if len(sizes) > 1 and found[0].groups is not None:
        size = np.unique_counts(found[0].groups.read()).counts.max()
        return next((matrix for matrix in found if matrix.group_size == size), found[0])
    if len(sizes) > 1:
        raise ValueError(
            f"the tensors of {module.prefix[:-1]!r} fit groups of {sizes[0]} and of {sizes[1]} "
            "alike"
        )
    return found[0]
