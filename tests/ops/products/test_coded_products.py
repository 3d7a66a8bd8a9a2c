"""Float rows times coded panels, against the definition of docs/numerics.md in NumPy."""

import jax
import numpy as np
import pytest
from block_oracle import Blocks, assert_blocks
from samples import assert_same

import jaxquant as jq
from jaxquant._checkpoints.loading import BlockFormat, read_matrices
from jaxquant.ops.formats.code_lines import Coding
from jaxquant.ops.formats.parameter_lines import Parameters

WIDE_TABLE = (-127, 127, *range(-91, 91, 13))
SMALL_TABLE = (-16, 15, *range(-7, 7))
# Each has a coding, a block size, and how its parameters are stored.
FORMATS = {
    "4 bits": (Coding(4), 32, "float16"),
    "4 bits with zero points": (Coding(4), 128, "zero points"),
    "4 bits in halves": (Coding(4), 16, "zero points"),
    "4 bits with offsets": (Coding(4, True), 32, "float16"),
    "4 bits, nested": (Coding(4, True), 32, "nested"),
    "6 bits": (Coding(6), 32, "float16"),
    "6 bits with offsets": (Coding(6, True), 32, "float16"),
    "6 bits, nested": (Coding(6, True), 32, "nested"),
    "6 bits in halves, nested": (Coding(6), 16, "nested"),
    "8 bits": (Coding(8), 32, "float16"),
    "8 bits in one block": (Coding(8), None, "zero points"),
    "a table": (Coding(4, table=WIDE_TABLE), 32, "float16"),
    "a table, nested": (Coding(4, table=WIDE_TABLE), 32, "nested"),
    "a small table": (Coding(4, table=SMALL_TABLE), 32, "float32"),
}
pytestmark = [pytest.mark.cuda, pytest.mark.products]
times = jq.dynamic(lambda w, x: x @ w.T)


def random_weights(rng, name, depth, columns, is_extreme=False, order=None):
    """Returns packed weights, and their integers, scales and offsets for each weight."""
    coding, size, kind = FORMATS[name]
    least = 0 if coding.has_offsets or coding.table else -(1 << coding.bits - 1)
    choices = np.arange(least, least + (1 << coding.bits))
    codes = np.int8(rng.choice(choices, (depth, columns)))
    if is_extreme:
        codes[:] = np.resize([0, 1] if coding.table else choices[[0, -1]], columns)
    shape = 1 + coding.has_offsets, depth // (size or depth), columns
    factors, reals = None, np.float32(np.float16(rng.normal(size=shape)))
    stored = reals.astype(np.float32 if kind == "float32" else np.float16)
    if kind == "nested":
        factors, stored = stored[:, : depth // 256], rng.integers(-128, 128, shape, np.int8)
        reals = np.float32(factors).repeat(256 // size, 1) * stored
    zero_point = np.int8(rng.choice(choices, shape[1:])) if kind == "zero points" else None
    offset = stored[1] if coding.has_offsets else None
    parameters = Parameters(
        stored[0], zero_point, offset, None if factors is None else factors.swapaxes(0, 1)
    )

    def read(start, stop):
        return jax.tree.map(lambda x: x[..., start:stop], (codes, parameters))

    w = read_matrices(
        (columns, depth), BlockFormat(jq.QType(coding.bits), coding, size), read, order
    )
    integers = np.int64(coding.table)[codes] if coding.table else np.int64(codes)
    integers -= 0 if zero_point is None else zero_point.repeat(size or depth, 0)
    return w, Blocks(integers, size, *reals.repeat(size or depth, 1))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("count", "depth", "columns"),
    [
        (1, 512, 70),
        (19, 512, 130),
        pytest.param(7, 256, 20, marks=pytest.mark.thorough),
        pytest.param(12, 256, 33, marks=pytest.mark.thorough),
        pytest.param(260, 256, 40, marks=pytest.mark.thorough),
    ],
)
def test_equals_the_definition(backend, name, count, depth, columns):
    rng = np.random.default_rng(count)
    w, blocks = random_weights(rng, name, depth, columns)
    x = np.float32(rng.normal(size=(count, depth)))
    # These are outliers: in both halves of one block, twice in one half, and in a last quad.
    x[::2, [3, 20, 77, 255]] = 900, -1000, 700, -800
    x[::3, [130, 141]] = 3000
    assert_blocks(jax.jit(times)(w, x), x, blocks)


@pytest.mark.native
@pytest.mark.parametrize("name", FORMATS)
def test_extreme_codes_overflow_nothing_at_any_height_of_tile(backend, name):
    w, blocks = random_weights(np.random.default_rng(0), name, 256, 40, is_extreme=True)
    x, counts = np.float32([[1], [-1]] * 12).repeat(256, 1), range(1, 25)
    results = jax.jit(lambda w, x: [times(w, x[:count]) for count in counts])(w, x)
    for count, found in zip(counts, results, strict=True):
        assert_blocks(found, x[:count], blocks)


def test_reordered_depths_are_taken_from_the_rows(backend):
    rng = np.random.default_rng(0)
    orders, x = [rng.permutation(256) for _ in range(2)], np.float32(rng.normal(size=(5, 256)))
    pairs = [random_weights(rng, "4 bits with zero points", 256, 24, order=own) for own in orders]
    stack = jq.stack_weights(w for w, _ in pairs)
    chosen = jax.jit(jq.dynamic(lambda w, i, x: (x @ w[i].T, w[1][3])))
    for index, (order, (_, blocks)) in enumerate(zip(orders, pairs, strict=True)):
        found, row = chosen(stack, index, x)
        assert_blocks(found, x[:, order], blocks)
    assert_same(np.asarray(row)[order], np.float32(blocks.integers[:, 3]) * blocks.scales[:, 3])
