import pickle

import jax
import numpy as np
import pytest
from samples import assert_same

import jaxquant as jq


@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, 2.0**-126, 2.0**127, 1e-300, [1, 0]])
def test_bad_scales(scale):
    with pytest.raises(ValueError, match="scale must be positive.*, got"):
        jq.QParams(scale)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"zero_point": 128}, ValueError, "from -128 to 127 for QASYMM8_SIGNED, got 128"),
        ({"zero_point": 2**32}, ValueError, "got 4294967296"),
        ({"zero_point": np.nan}, ValueError, "got nan"),
        ({"zero_point": 1, "qtype": jq.QSYMM8}, ValueError, "0 for the symmetric type QSYMM8"),
        ({"zero_point": [0, 0, 0]}, ValueError, r"shape of scale, \(2,\), got shape \(3,\)"),
        ({"zero_point": None}, TypeError, "zero_point must be an array of real numbers"),
        ({"qtype": np.float32}, TypeError, "qtype must be"),
        ({"axis": 0.5}, TypeError, "axis must be a concrete integer"),
        ({"block_size": 2}, ValueError, "needs the axis"),
        ({"block_size": 0, "axis": 0}, ValueError, "block_size must be at least 1"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jq.QParams([1, 2], **options)


def test_is_immutable():
    with pytest.raises(AttributeError, match="immutable"):
        jq.QParams(1).scale = 2


def test_stored_form():
    params = jq.QParams([[0.1, 2]], 3, jq.QType(4), axis=1, block_size=8)
    leaves = {jax.tree_util.keystr(k): v for k, v in jax.tree.leaves_with_path(params)}
    assert list(leaves) == [".scale", ".zero_point_int4_axis1_block8"]
    restored = pickle.loads(pickle.dumps(params))
    assert jax.tree.structure(restored) == jax.tree.structure(params)
    assert_same(restored.scale, np.float32([[0.1, 2]]))
    assert_same(restored.zero_point, np.float32(3))


def test_repr():
    params = jq.QParams(np.ones((4, 4)), 3, jq.QType(4), axis=1, block_size=8)
    assert repr(params) == (
        "QParams(scale=float32[4,4], zero_point=3, qtype=QType(4), axis=1, block_size=8)"
    )


def test_a_stack_of_parameters_is_not_mistaken_for_channels():
    stacked = jax.vmap(jq.QParams)(np.float32([1, 2]))
    x = np.full((2, 2), 4, np.float32)
    assert jax.vmap(jq.quantize)(x, stacked).values.tolist() == [[4, 4], [2, 2]]
    with pytest.raises(ValueError, match="an axis to lie along"):
        jq.quantize(x, stacked)
