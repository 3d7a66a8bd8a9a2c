"""Float rows times weights in blocks, beside ONNX Runtime's MatMulNBits at accuracy level 4."""

import functools
from collections.abc import Iterator

import numpy as np
from onnx.helper import make_node

import jaxquant as jq
from benchmarks.peers import onnx_runtime
from benchmarks.timing import FLOAT, OURS, Contenders, Row, jitted

SHAPES = [(1, 4096, 14336), (4, 4096, 14336), (128, 4096, 14336), (1, 576, 1536), (128, 576, 1536)]
# The bits of a weight, and the size of a block.
KINDS = [(4, 32), (4, 128), (8, 32)]


def contenders(rows: int, depth: int, columns: int, bits: int, block_size: int) -> Contenders:
    rng, offset = np.random.default_rng(0), 1 << bits - 1
    x = rng.standard_normal((rows, depth), np.float32)
    codes = rng.integers(-offset, offset, (depth, columns), np.int8)
    scale = np.float32(rng.uniform(0.005, 0.01, (depth // block_size, columns)))
    params = jq.QParams(scale, 0, jq.QType(bits, symmetric=True), axis=0, block_size=block_size)
    w = jq.QArray(codes, params)

    theirs = (codes.T.view(np.uint8) + offset).reshape(columns, -1, block_size)
    theirs = theirs[..., 0::2] | theirs[..., 1::2] << 4 if bits == 4 else theirs
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    node = make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", accuracy_level=4, **sizes
    )
    found = {
        OURS: jitted(functools.partial(jq.ops.matmul, to=np.float32), x, jq.ops.pack(w)),
        FLOAT: jitted(lambda x, w: x @ w, x, w.dequantize()),
        "ONNX Runtime": onnx_runtime([node], {"x": x}, w=theirs, s=scale.T.ravel()),
    }
    ours, peer = (np.asarray(found[name]()) for name in (OURS, "ONNX Runtime"))
    np.testing.assert_allclose(ours, peer, atol=0.01 * ours.std())
    return found


def rows() -> Iterator[Row]:
    for bits, block_size in KINDS:
        for shape in SHAPES:
            if shape[1] % block_size == 0:
                make = functools.partial(contenders, *shape, bits, block_size)
                group, case = f"{bits} bits in blocks of {block_size}", "×".join(map(str, shape))
                yield Row(group, case, make, checks_results=False)
