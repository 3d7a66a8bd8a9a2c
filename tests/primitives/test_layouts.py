"""Every path of the loop that walks an array: tails, rows, periods, strips and threads."""

import jax
import numpy as np
import oracle
import pytest
import samples
from cases import CASES, every_case
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda


@every_case
def test_lengths_0_to_130(backend, case):
    """One exported program serves all lengths above 0, which saves tracing each of them."""
    rng = np.random.default_rng(0)
    data, *parameters = case.draw(rng, 130, ())
    checks = [jax.export.DisabledSafetyCheck.custom_call(t) for t in jq._native.targets("cpu")]
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), data.dtype)
    platform = jax.export.default_export_platform() if backend in ("cuda", "jnp") else "cpu"
    export = jax.export.export(jax.jit(case.run), platforms=[platform], disabled_checks=checks)
    exported = export(any_length, *parameters)

    @jax.jit
    def every_length(pieces):
        return [(exported.call if len(p) else case.run)(p, *parameters) for p in pieces]

    lengths = (0, 1, 7, 33, 130) if backend == "jnp" else range(131)  # only kernels have tails
    pieces = [data[130 - length :] for length in lengths]
    for piece, result in zip(pieces, every_length(pieces), strict=True):
        assert_same(result, case.expect(piece, *parameters))


@every_case
@pytest.mark.parametrize(
    ("shape", "held"),
    [
        ((), ()),
        ((50001, 3), (1, 3)),
        ((2001, 3), (2001, 1)),
        ((1201, 9), (1201, 1)),
        ((4201, 32), (4201, 1)),
        ((3, 50001), (3, 1)),
        ((1401, 100), (1, 100)),
        ((131, 1031), (1, 1031)),
        ((2, 70001), (1, 70001)),
        ((601, 5, 2), (1, 5, 1)),
        ((7, 5, 41), (1, 5, 1)),
        ((3, 32, 48), (3, 1, 48)),
    ],
    ids=str,
)
def test_per_axis(backend, case, shape, held):
    if case is CASES["output_stage"]:  # its parameters lie along one axis
        held = (1, 1, 48) if held == (3, 1, 48) else held
    operands = case.draw(np.random.default_rng(1), shape, held)
    assert_same(jax.jit(case.run)(*operands), case.expect(*operands))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("requantize", (1100, 4096)), ("requantize_fixed", (1500001, 3))], ids=str
)
def test_rows_enough_for_a_table_per_channel(backend, name, shape):
    case = CASES[name]
    operands = case.draw(np.random.default_rng(1), shape, (1, shape[1]))
    assert_same(jax.jit(case.run)(*operands), case.expect(*operands))


@every_case
@pytest.mark.parametrize(("shape", "held"), [((0, 3), (1, 3)), ((3, 0), (1, 0))], ids=str)
@pytest.mark.parametrize("choice", ["auto", "jnp"])
def test_empty_arrays(choice, case, shape, held):
    operands = case.draw(np.random.default_rng(1), shape, held)
    with jq.use_backend(choice):
        assert_same(jax.jit(case.run)(*operands), case.expect(*operands))


@given(
    axes=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 8, 33, 600]), st.booleans(), st.booleans()),
        min_size=1,
        max_size=5,
    ).filter(lambda axes: np.prod([size for size, *_ in axes]) < 1_500_000)
)
@pytest.mark.slow
def test_any_broadcast_of_scale_and_zero_point(backend, axes):
    rng, case = np.random.default_rng(2), CASES["quantize"]
    x, scale, _ = case.draw(rng, [a[0] for a in axes], [a[0] if a[1] else 1 for a in axes])
    zero_point = rng.integers(-99, 99, [a[0] if a[2] else 1 for a in axes])
    assert_same(case.run(x, scale, zero_point), case.expect(x, scale, zero_point))


@pytest.mark.parametrize(
    ("shape", "axis", "block_size"),
    [((9, 128), 1, 32), ((9, 128), -1, 4), ((64, 40), 0, 16), ((2, 6, 5), 1, 3), ((8,), 0, 8)],
)
def test_per_block(backend, shape, axis, block_size):
    rng, qtype = np.random.default_rng(3), jq.QType(4)
    params, scale, zero_point = samples.random_params(rng, qtype, shape, axis, block_size)
    x = samples.near_ties(rng, scale, shape, reach=12)
    q = jq.quantize(x, params)
    assert_same(q.values, oracle.quantize(x, scale, zero_point, qtype))
    assert_same(q.dequantize(), oracle.dequantize(q.values, scale, zero_point))
