"""`pack`, which chooses a format, and the check of the weights that integer products take."""

from jaxquant._types.arguments import as_choice
from jaxquant._types.qarray import QArray
from jaxquant.ops._shared.operands import check_bytes
from jaxquant.ops.formats.block_panels import BLOCK_PANELS, count_blocks
from jaxquant.ops.formats.packed import FORMATS, PackedWeights, Weights, as_groups, check_packed
from jaxquant.ops.formats.quad_panels import QUAD_PANELS


def pack(w: QArray, groups: int = 1, *, format: str | None = None) -> PackedWeights:
    """Rearranges one layer's weights, which `matmul` and `conv` would otherwise do in each call.

    Args:
        w: A matrix (K, N), or the WIO or HWIO weights of a convolution. A matrix may be quantized
            in blocks along K, of any multiple of 32. For a stack of layers, use `jax.vmap(pack)`.
        groups: The number of groups in the convolution.
        format: "block panels" hold two codes of up to 4 bits in a byte, and any blocks. They are
            the default for such a matrix. For other weights it is "quad panels", which take a byte
            for each code, and which integer products read without unpacking.

    Example:
        >>> ops.pack(QArray([[1, 2], [3, 4], [5, 6]], QParams(0.5)))
        PackedWeights(shape=(3, 2), groups=1, qtype=QASYMM8_SIGNED)
    """
    check_bytes("w", w)
    if not 2 <= w.ndim <= 4:
        raise ValueError(f"w must have 2, 3 or 4 dimensions, got shape {w.shape}")
    groups = as_groups(groups, w.shape[-1])
    if format is None:
        is_matrix = w.ndim == 2 and groups == 1 and 0 not in w.shape
        needs_blocks = is_matrix and (count_blocks(w) > 1 or w.qtype.bits <= 4)
        format = BLOCK_PANELS if needs_blocks else QUAD_PANELS
    packers = {name: own.pack for name, own in FORMATS.items() if own.pack}
    return packers[as_choice("format", format, list(packers))](w, groups)


def as_weights(name: str, w: Weights) -> Weights:
    """Checks the weights of an integer product, and unpacks any format that its kernel lacks."""
    if not isinstance(w, PackedWeights):
        check_bytes(name, w)
        return w
    check_packed(name, w)
    return w if w.format == QUAD_PANELS else w.unpack()
