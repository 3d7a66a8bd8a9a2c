import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same

import jaxquant as jq

LAYOUTS = [(), (0,), (1,), (-1,), (1, 2)]


def draw(shape, layout):
    rng = np.random.default_rng(0)
    params, scale, zero_point = samples.random_params(rng, jq.QASYMM8, shape, *layout)
    codes = samples.codes(rng, jq.QASYMM8, shape)
    return jq.QArray(codes, params), oracle.dequantize(codes, scale, zero_point)


def assert_means(q, reals):
    assert_same(q.dequantize(), reals)
    assert_same(jq.QArray(q.values, q.params).dequantize(), reals)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("out_axis", [0, 1, 2])
def test_leaves_vmap_meaning_the_same_though_all_sizes_are_equal(layout, out_axis):
    q, reals = draw((4, 4), layout)
    factors = np.float32([1, 2, 4, 8])

    def scaled(factor):
        p = q.params
        params = jq.QParams(
            p.scale * factor, p.zero_point, p.qtype, axis=p.axis, block_size=p.block_size
        )
        return jq.QArray(q.values, params)

    expected = np.stack([reals * factor for factor in factors], out_axis)
    assert_means(jax.vmap(scaled, out_axes=out_axis)(factors), expected)
    assert_means(jax.lax.map(scaled, factors), np.moveaxis(expected, out_axis, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_in_axes(layout, axis):
    q, reals = draw((4, 4, 4), layout)
    if (layout, axis) == ((1, 2), 1):
        with pytest.raises(ValueError, match="without blocks"):
            q.in_axes(axis)
        return
    mapped = jax.vmap(jax.jit(jq.dequantize), (q.in_axes(axis),), axis)
    assert_same(mapped(q), reals)
    assert_same(jax.jit(mapped)(q), reals)
    assert_means(jax.vmap(lambda q: q, (q.in_axes(axis),), axis)(q), reals)


def test_nested_in_axes():
    q, reals = draw((4, 4, 4), (1,))

    def rows(q):
        return jax.vmap(jq.dequantize, (q.in_axes(0),))(q)

    assert_same(jax.vmap(rows, (q.in_axes(2),), 2)(q), reals)


def test_params_come_back_in_their_simplest_form():
    for layout, shape, axis, block_size in [
        ((), (), None, None),
        ((-1,), (6,), 1, None),
        ((1, 3), (4, 2), 1, 3),
    ]:
        params = draw((4, 6), layout)[0].params
        assert (params.scale.shape, params.axis, params.block_size) == (shape, axis, block_size)


def test_stored_form():
    q, reals = draw((4, 6), (1, 3))
    leaves = {jax.tree_util.keystr(k): v.dtype for k, v in jax.tree.leaves_with_path(q)}
    assert leaves == {".values_uint8": np.uint8, ".scale": np.float32, ".zero_point": np.int32}
    assert_means(pickle.loads(pickle.dumps(q)), reals)


@pytest.mark.parametrize(
    ("values", "qtype", "error", "message"),
    [
        ([1.0], np.int8, TypeError, "values must be int8, got float64"),
        (np.uint8([1]), np.int8, TypeError, "values must be int8, got uint8"),
        ([128], np.int8, ValueError, "from -128 to 127 for int8, got 128"),
        (np.int8([8]), jq.QType(4), ValueError, r"from -8 to 7 for QType\(4\), got 8"),
    ],
)
def test_bad_values(values, qtype, error, message):
    with pytest.raises(error, match=message):
        jq.QArray(values, jq.QParams(1, 0, qtype))


@pytest.mark.parametrize("function", [np.asarray, jnp.asarray, jnp.sin, np.sum, lambda q: q + 1])
def test_codes_are_never_taken_for_numbers(function):
    with pytest.raises(TypeError):
        function(jq.QArray([1], jq.QParams(0.5)))


def test_a_key_is_no_index():
    with pytest.raises(TypeError, match="got 'y'; a Model with only one result"):
        jq.quantize([1.0], jq.QParams(1))["y"]


def test_a_broken_structure_is_refused():
    q = jax.tree.map(jnp.ravel, draw((4, 6), (1,))[0])
    q = jax.tree.map(lambda leaf: leaf[:5] if leaf.size == 6 else leaf, q)
    with pytest.raises(
        ValueError, match=r"sizes that divide their shape \(24,\), got shape \(5,\)"
    ):
        q.dequantize()
