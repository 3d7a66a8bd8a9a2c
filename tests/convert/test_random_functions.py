"""Any function is refused with a true reason, or warned of, or converts to a model close to it.

For a long run: PYTHONPATH=tests/support python tests/convert/test_random_functions.py FIRST END
"""

import collections
import sys
import warnings

import jax
import numpy as np
import pytest
from networks import calibrate, decibels, reals
from random_functions import MIXING, random_function
from samples import assert_same

import jaxquant as jq

POOR = 10  # decibels


def outcome(seed):
    fn, weights, x, names = random_function(seed)
    mixes = any(name in MIXING for name in names)
    recipe = jq.Recipe(outputs="float" if seed % 4 == 0 else "codes")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scales = calibrate(fn, weights, x, recipe=recipe)
    except ValueError as error:
        if "through the step" in str(error):
            assert mixes, (names, error)
            return "refused: mixes examples"
        assert "needs finite values" in str(error), (names, error)
        assert not np.isfinite(jax.tree.leaves(fn(weights, x))[0]).all(), (names, error)
        return "refused: not finite"
    assert not mixes, names

    found = jq.convert(fn, scales, weights, x)(x)
    found = [reals(y) for y in (found if isinstance(found, tuple) else [found])]
    for ours, simulated in zip(
        found, jax.tree.leaves(jq.simulate(fn, scales)(weights, x)), strict=True
    ):
        if recipe.outputs == "float":  # XLA gives the last bit of a last layer that runs in float
            np.testing.assert_allclose(simulated, ours, rtol=1e-5, atol=1e-5 * abs(ours).max())
        else:
            assert_same(simulated, ours)
    pairs = [
        (np.asarray(a), np.asarray(b))
        for a, b in zip(found, jax.tree.leaves(jax.jit(fn)(weights, x)), strict=True)
    ]
    least = min(ratio(a, b) for a, b in pairs)
    if caught:
        by_channel = [
            ratio(a.take(i, axis), b.take(i, axis))
            for a, b in pairs
            for axis in range(1, a.ndim)
            for i in range(a.shape[axis])
        ]
        assert min(by_channel) < POOR + 0.1, (names, str(caught[0].message))
        return "warned of"
    assert least > POOR - 0.1, (names, least)
    return "above 20 dB" if least > 20 else "10 to 20 dB"


def ratio(found, expected):
    with np.errstate(all="ignore"):
        return np.inf if np.array_equal(found, expected) else decibels(found, expected)


@pytest.mark.thorough
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 72), marks=pytest.mark.long)], ids=str
)
def test_a_sample(seeds):
    counts = collections.Counter(map(outcome, seeds))
    assert counts["above 20 dB"] >= counts.total() / 2


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        counts[outcome(seed)] += 1
        if seed % 50 == 0:
            jax.clear_caches()  # each compiled program holds mappings, of which a process has few
    print(counts)
