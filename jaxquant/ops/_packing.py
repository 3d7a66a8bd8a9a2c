"""Weights that were rearranged ahead of time, in either of two formats."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check
from jaxquant._types.arguments import as_choice, as_int, cast, namespace_of, on_host
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import SCALE_RULE, Shape
from jaxquant._types.qtype import QType, zero_point_rule
from jaxquant.ops import _block_panels as block_panels
from jaxquant.ops import _quad_panels as quad_panels
from jaxquant.ops._block_panels import BLOCK_MULTIPLE, COLUMN, DEPTH, Arrangement, Matrices
from jaxquant.ops._operands import check_bytes, operands_of, require_shared

FORMATS = QUAD_PANELS, BLOCK_PANELS = "quad panels", "block panels"


class PackedWeights(Pytree):
    """What `pack` and `quantize_weights` give in place of weights. A pytree.

    The layout is the same on every processor, so a checkpoint of it can be used anywhere.
    `shape` is that of the weights, less the axes of a stack, which lead every leaf.

    In the `format` "quad panels", `scale` and `zero_point` are vectors, of one entry or of one per
    output channel. In "block panels" they lie in panels too, and `zero_point` may be None.
    """

    _leaves = ("values", "scale", "zero_point")
    _static = ("qtype", "shape", "groups", "format", "block_size", "arrangement", "float_dtype")
    _added: ClassVar[Mapping[str, Any]] = {
        "format": QUAD_PANELS,
        "block_size": None,
        "arrangement": None,
        "float_dtype": "float32",
    }

    values: jax.Array
    scale: jax.Array
    zero_point: Any
    qtype: QType
    shape: tuple[int, ...]
    groups: int
    format: str
    block_size: int | None
    arrangement: Any  # in block panels, which factors of `shape` are depths and which columns
    float_dtype: str  # of the array that these weights stand for

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("PackedWeights come from jaxquant.ops.pack")

    def unpack(self) -> QArray:
        """Gives back the weights that were packed."""
        check_packed("these weights", self)
        unpack = _unpack_quads if self.format == QUAD_PANELS else _unpack_blocks
        values, scale, zero_point = unpack(self)
        return QArray._unchecked(
            values=cast(values.reshape(*stack_of(self), *self.shape), self.qtype.dtype),
            scale=cast(scale, np.float32),
            zero_point=cast(zero_point, np.int32),
            qtype=self.qtype,
        )

    def __repr__(self) -> str:
        blocks = f", format={self.format!r}, block_size={self.block_size}"
        return (
            f"PackedWeights(shape={self.shape}, groups={self.groups}, qtype={self.qtype}"
            f"{blocks * (self.format == BLOCK_PANELS)})"
        )


Weights = QArray | PackedWeights


def pack(w: QArray, groups: int = 1, *, format: str | None = None) -> PackedWeights:
    """Rearranges one layer's weights, which `matmul` and `conv` would otherwise do in each call.

    Args:
        w: A matrix (K, N), or the WIO or HWIO weights of a convolution. A matrix may be quantized
            in blocks along K, of any multiple of 32. For a stack of layers, use `jax.vmap(pack)`.
        groups: The number of groups in the convolution.
        format: "block panels" serve float rows, and hold two 4-bit codes in a byte. They are the
            default for weights in blocks. For others it is "quad panels", with a byte a code.

    Example:
        >>> ops.pack(QArray([[1, 2], [3, 4], [5, 6]], QParams(0.5)))
        PackedWeights(shape=(3, 2), groups=1, qtype=QASYMM8_SIGNED)
    """
    check_bytes("w", w)
    if not 2 <= w.ndim <= 4:
        raise ValueError(f"w must have 2, 3 or 4 dimensions, got shape {w.shape}")
    groups = as_groups(groups, w.shape[-1])
    if format is None:
        has_blocks = w.ndim == 2 and groups == 1 and _count_blocks(w) > 1
        format = BLOCK_PANELS if has_blocks else QUAD_PANELS
    if as_choice("format", format, FORMATS) == QUAD_PANELS:
        return _pack_quads(w, groups)
    if w.ndim != 2 or groups != 1 or 0 in w.shape:
        raise ValueError(
            f"for block panels, w must be a matrix that is not empty, with groups=1, got shape "
            f"{w.shape} and groups={groups}"
        )
    block_size = len(w.values) // _count_blocks(w) if _count_blocks(w) > 1 else None
    if block_size and block_size % BLOCK_MULTIPLE:
        raise ValueError(
            f"w must be quantized per tensor or per output channel, or in blocks of a multiple of "
            f"{BLOCK_MULTIPLE} along axis 0, got blocks of {block_size}"
        )
    leaves = jax.tree.map(lambda leaf: cast(leaf[None], leaf.dtype), block_leaves(w))
    arrangement = (DEPTH, w.shape[0]), (COLUMN, w.shape[1])
    return in_block_panels(leaves, w.qtype, w.shape, arrangement, block_size, "float32")


def stack_of(w: PackedWeights) -> Shape:
    return np.shape(w.values)[:-4]


def as_groups(groups: Any, columns: int) -> int:
    if (groups := as_int("groups", groups)) < 1 or columns % groups:
        raise ValueError(f"groups must divide the {columns} output channels, got {groups}")
    return groups


def _pack_quads(w: QArray, groups: int) -> PackedWeights:
    require_shared("w", w, range(w.ndim - 1), "per tensor or per output channel")
    codes, scale, zero_point = map(on_host, operands_of(w))
    if quad_panels.has_panels(w.shape, groups):
        codes = quad_panels.to_panels(codes, groups)
    else:
        codes = codes.reshape(quad_panels.stored_shape(w.shape, groups))
    return PackedWeights._from_fields(
        values=cast(codes, codes.dtype),
        scale=cast(scale.ravel(), np.float32),
        zero_point=cast(zero_point.ravel(), np.int32),
        qtype=w.qtype,
        shape=w.shape,
        groups=groups,
    )


def _unpack_quads(w: PackedWeights) -> tuple[Any, ...]:
    values, stack = on_host(w.values), stack_of(w)
    if quad_panels.has_panels(w.shape, w.groups):
        depth = math.prod(w.shape[:-1])
        columns = quad_panels.from_panels(values, depth, w.shape[-1])
        values = columns.reshape(*stack, w.shape[-1], depth).swapaxes(-1, -2)
        if not w.qtype.signed:
            values = values.view(np.uint8) ^ np.uint8(128)
    ones = (1,) * (len(w.shape) - 1)
    return values, *(p.reshape(*stack, *ones, p.shape[-1]) for p in (w.scale, w.zero_point))


def _count_blocks(w: QArray) -> int:
    return math.lcm(len(w.scale), len(w.zero_point))


def block_leaves(w: QArray) -> tuple[Any, ...]:
    """The codes, scales and zero points of one matrix, in block panels."""
    xp = namespace_of(w)
    shape = _count_blocks(w), w.shape[1]

    def spread(parameter: Any) -> Any:
        for axis, size in enumerate(shape):
            parameter = xp.repeat(parameter, size // parameter.shape[axis], axis)
        return parameter

    zero_point = spread(xp.asarray(w.zero_point)) - block_panels.code_offset(w.qtype)
    return (
        block_panels.to_lines(xp.asarray(w.values), w.qtype, xp),
        block_panels.to_parameter_panels(spread(xp.asarray(w.scale)), 1, xp),
        block_panels.to_parameter_panels(zero_point.astype(np.int8), 0, xp)
        if block_panels.has_zero_points(w.qtype)
        else None,
    )


def in_block_panels(
    leaves: Any,
    qtype: QType,
    shape: Shape,
    arrangement: Arrangement,
    block_size: int | None,
    float_dtype: str,
) -> PackedWeights:
    return PackedWeights._unchecked(
        **dict(zip(PackedWeights._leaves, leaves, strict=True)),
        qtype=qtype,
        shape=shape,
        groups=block_panels.sizes_of(arrangement)[0],
        format=BLOCK_PANELS,
        block_size=block_size,
        arrangement=arrangement,
        float_dtype=float_dtype,
    )


def _unpack_blocks(w: PackedWeights) -> tuple[Any, ...]:
    xp = namespace_of(w)
    stack, offset = stack_of(w), block_panels.code_offset(w.qtype)
    _, depth, columns = block_panels.sizes_of(w.arrangement)
    order, sizes = block_panels.order_of(w.arrangement), [size for _, size in w.arrangement]

    def arranged(matrices: Any, sizes: list[int]) -> Any:
        factors = matrices[..., :columns].reshape(*stack, *(sizes[i] for i in order))
        return xp.moveaxis(factors, range(-len(order), 0), [len(stack) + i for i in order])

    # A QArray's blocks divide one axis. Where ours do not, it gets smaller ones.
    deep = [i for i, (role, _) in enumerate(w.arrangement) if role == DEPTH]
    is_by_axis, counts, step = sizes == list(w.shape), sizes.copy(), 1
    if is_by_axis and w.block_size:
        step = math.gcd(w.block_size, sizes[deep[-1]])
        counts[deep[-1]] //= step
    elif is_by_axis:
        counts, step = [1 if i in deep else size for i, size in enumerate(sizes)], depth
    blocks = np.arange(0, depth, step) // (w.block_size or depth)

    def parameter(panels: Any) -> Any:
        matrices = block_panels.from_parameter_panels(xp.asarray(panels))[..., blocks, :]
        return arranged(matrices, counts).reshape(*stack, *(counts if is_by_axis else w.shape))

    codes = block_panels.from_lines(xp.asarray(w.values), block_panels.stored_bits(w.qtype), xp)
    scale, zero_point = block_panels.split_parameters(xp.asarray(w.scale), w.zero_point)
    return (
        arranged(codes[..., :depth, :], sizes).astype(np.int16) + offset,
        parameter(scale),
        np.zeros((1,) * (len(stack) + len(w.shape)))
        if zero_point is None
        else parameter(zero_point).astype(np.int32) + offset,
    )


def arrangement_of(w: PackedWeights) -> Arrangement | None:
    """None for the weights of a grouped convolution, which are no matrices."""
    if w.format == BLOCK_PANELS:
        return w.arrangement
    is_matrix = w.groups == 1 and 0 not in w.shape
    return (*((DEPTH, n) for n in w.shape[:-1]), (COLUMN, w.shape[-1])) if is_matrix else None


def as_matrices(w: PackedWeights, arrangement: Arrangement) -> Matrices:
    _, depth, columns = block_panels.sizes_of(arrangement)
    scale, zero_point, bits = w.scale, w.zero_point, block_panels.stored_bits(w.qtype)
    if w.format == QUAD_PANELS:

        def in_panels(vector: Any) -> jax.Array:
            spread = jnp.broadcast_to(vector, (*stack_of(w), columns))
            return block_panels.to_parameter_panels(spread[..., None, :], 1, jnp)

        signed = (zero_point - 128 * (not w.qtype.signed)).astype(np.int8)
        scale, bits = in_panels(scale), 8
        zero_point = in_panels(signed) if block_panels.has_zero_points(w.qtype) else None
    values, scale, zero_point = jax.tree.map(
        lambda leaf: jnp.reshape(leaf, (-1, *leaf.shape[-3:])), (w.values, scale, zero_point)
    )
    return Matrices(values, scale, zero_point, bits, depth, columns)


def check_weights(name: str, w: Weights) -> None:
    """For an operator on codes."""
    if not isinstance(w, PackedWeights):
        return check_bytes(name, w)
    if w.format != QUAD_PANELS:
        raise ValueError(
            f"{name} must be a QArray or be packed as quad panels, got block panels, which serve "
            "only `matmul` of float rows"
        )
    check_packed(name, w)


def check_packed(name: str, w: PackedWeights) -> None:
    """Checks the invariants, which `jax.tree.map` and its kin can break."""
    stack = stack_of(w)
    if w.format == QUAD_PANELS:
        dtype = "int8" if quad_panels.has_panels(w.shape, w.groups) else w.qtype.dtype.name
        codes, parameters = quad_panels.stored_shape(w.shape, w.groups), [(1,), w.shape[-1:]]
        dtypes = [[dtype], ["float32"], ["int32"]]
    else:
        bits = block_panels.stored_bits(w.qtype)
        codes, *parameters = block_panels.stored_shapes(w.arrangement, w.block_size, bits)
        dtypes = [["int8"], ["float32", "bfloat16"], ["int8"]]
        if not block_panels.has_zero_points(w.qtype):
            dtypes.pop()
        elif w.zero_point is None:
            dtypes[1:] = [[block_panels.JOINT.name]]
    for field, kinds, shapes in zip(
        w._leaves, dtypes, ([codes], parameters, parameters), strict=False
    ):
        leaf, shapes = getattr(w, field), [stack + shape for shape in shapes]
        if str(came := getattr(leaf, "dtype", type(leaf))) not in kinds or leaf.shape not in shapes:
            raise ValueError(
                f"the {field} of {name} must be {' or '.join(kinds)} of shape {shapes[-1]}, as "
                f"`pack` gave it, got {came} of shape {np.shape(leaf)}"
            )
    if w.format == QUAD_PANELS:
        check(SCALE_RULE, w.scale)
        check(zero_point_rule(w.qtype), w.zero_point)
