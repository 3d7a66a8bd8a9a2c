import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import ops

TO = jq.QParams(1)
Q = jq.QArray(np.ones((1, 4, 4, 2), int), TO)
WIDE = jq.QArray([1, 2], jq.QParams(1, 0, jq.QASYMM16))
BY_CHANNEL = jq.QArray(Q.values, jq.QParams([1, 2], axis=-1))

CALLS = {
    "b must be a QArray, got an array": lambda: ops.add(Q, np.ones(2), to=TO),
    "must broadcast, got shapes": lambda: ops.less(Q, jq.QArray([1, 2, 3], TO)),
    "to must be a QParams": lambda: ops.add(Q, Q, to=jnp.int8),
    "rounding must be one of.* got 'double'": lambda: ops.divide(Q, Q, to=TO, rounding="double"),
    "scale must be positive": lambda: ops.multiply(Q, Q, to=TO, scale=0),
    "to=int32 needs": lambda: ops.multiply(WIDE, WIDE, to=jnp.int32),
    "fn must be a function": lambda: ops.apply(Q, jnp.sin, to=TO),
    "one real number to one": lambda: ops.apply(lambda x: x * jnp.ones(2), Q, to=TO),
    r"\(min, max\) must be real bounds": lambda: ops.clip(Q, 2, 1),
    "negative_slope must be": lambda: ops.leaky_relu(Q, np.nan),
    "boxes of 5": lambda: ops.yolo(Q, 3),
    "alike along the axis of the softmax": lambda: ops.softmax(BY_CHANNEL),
    "to must be alike": lambda: ops.softmax(Q, to=BY_CHANNEL.params),
    "beta must be": lambda: ops.softmax(Q, beta=-1),
    "a window must fit": lambda: ops.max_pool(Q, 5),
    "each window must hold a pixel": lambda: ops.avg_pool(Q, 2, padding=2),
    "window must be an integer from 1": lambda: ops.avg_pool(Q, (0, 1)),
    "alike along the reduced axes": lambda: ops.argmax(BY_CHANNEL),
    "name each axis once": lambda: ops.mean(Q, (1, -3)),
    "must hold from 1": lambda: ops.mean(Q[:, :0]),
    "method must be one of": lambda: ops.resize(Q, 8, "cubic"),
    "at most one of align_corners": lambda: ops.resize(
        Q, 8, align_corners=True, half_pixel_centers=True
    ),
    "at least one QArray": lambda: ops.concatenate([]),
    "one shape but for axis 0": lambda: ops.concatenate([Q, Q[:, 1:]]),
    "pad_width must be": lambda: ops.pad(Q, -1),
    "shape must hold the elements": lambda: ops.reshape(Q, (5, -1)),
    "must keep axis 3": lambda: ops.reshape(BY_CHANNEL, -1),
    "name each of the 4 axes": lambda: ops.transpose(Q, (0, 1)),
    "index on axis 1 must be from -4 to 3": lambda: Q[0, 4],
    "mask must have size 1": lambda: Q[[True, False]],
    "not a plain array": lambda: np.sin(Q),
    "sin requires|QArray": lambda: jnp.sin(Q),
    "no gradient": lambda: jax.grad(lambda s: ops.relu(Q, to=jq.QParams(s)).dequantize().sum())(
        1.0
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_clear_error(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        CALLS[message]()
