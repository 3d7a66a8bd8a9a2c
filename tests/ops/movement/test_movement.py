import jax
import numpy as np
import oracle
import pytest
import samples
from samples import assert_same, reals

import jaxquant as jq
from jaxquant import ops

MOVES = {
    "flip": lambda xp, x: xp.flip(x, (0, 1)),
    "transpose": lambda xp, x: xp.transpose(x, (2, 0, 1)),
    "reshape": lambda xp, x: xp.reshape(x, (2, 2, 6, -1, 1)),
    "pad": lambda xp, x: xp.pad(x, [(0, 1), (2, 3), (1, 0)]),
    "concatenate": lambda xp, x: xp.concatenate([x, x[:, 1:4]], axis=1),
    "slices": lambda xp, x: x[1:, None, ::-2],
    "integers": lambda xp, x: x[-1, ..., 2],
    "arrays": lambda xp, x: x[[0, 3], :, np.array([[1], [2], [0]])],
    "mask": lambda xp, x: x[np.arange(24).reshape(4, 6) % 5 == 0],
}


@pytest.mark.parametrize("granularity", [(None, None), (1, None), (2, None), (1, 2)], ids=str)
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES.keys())
def test_the_real_numbers_move_as_in_numpy(move, granularity):
    rng, shape = np.random.default_rng(0), (4, 6, 3)
    params, *parameters = samples.random_params(rng, jq.QASYMM8, shape, *granularity)
    q = jq.QArray(samples.codes(rng, jq.QASYMM8, shape), params)
    if move is MOVES["reshape"] and granularity[1]:
        with pytest.raises(ValueError, match="must keep axis 0"):
            move(ops, q)
        return
    found = move(ops, q) if move is MOVES["mask"] else jax.jit(lambda q: move(ops, q))(q)
    assert_same(found.dequantize(), move(np, oracle.dequantize(q.values, *parameters)))


def test_concatenate_requantizes_only_what_differs(backend):
    rng, to = np.random.default_rng(1), jq.QParams(0.05, 3)
    same, other = (
        jq.QArray(samples.codes(rng, to.qtype, (4, 2)), to),
        samples.random_qarray(rng, jq.QASYMM8, (4, 9)),
    )
    compiled = (
        jax.jit(lambda a, b: ops.concatenate([jq.QArray(a, to), b], to=to, axis=-1))
        .lower(same.values, other)
        .compile()
    )
    assert samples.kernel_calls(compiled.as_text()) == (backend != "jnp")
    expected = np.hstack([same.values, oracle.quantize(reals(other), *samples.target(to))])
    assert_same(compiled(same.values, other).values, expected)


def test_concatenate_refuses_to_clip_negative_numbers():
    positive = jq.QArray([100], jq.QParams(1, 0, jq.QType(8, signed=False, symmetric=True)))
    negative = jq.QArray([-100], jq.QParams(1))
    with pytest.raises(ValueError, match="to must be given, since the first array's type"):
        ops.concatenate([positive, negative])
    # Half a step of the range from -128 to 255 is 0.75.
    np.testing.assert_allclose(reals(ops.concatenate([negative, positive])), [-100, 100], atol=0.76)


def test_concatenate_clips_nothing_by_default():
    small, large = (
        jq.QArray([-128, 127], jq.QParams(0.5, 100)),
        jq.QArray([-128, 127], jq.QParams(1, -100)),
    )
    found = jax.jit(ops.concatenate)([small, large])
    assert (
        abs(reals(found) - np.hstack([reals(small), reals(large)])).max() <= found.scale.item() / 2
    )
    jax.tree.map(assert_same, jax.jit(ops.concatenate)([small, small])[:2], small)
