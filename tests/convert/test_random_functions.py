"""Any function is refused with a true reason, or converts to a model that reaches `min_snr`.

For a long run: PYTHONPATH=tests/support python tests/convert/test_random_functions.py FIRST END
"""

import collections
import sys
import warnings

import jax
import numpy as np
import pytest
from networks import decibels, in_float, reals
from random_functions import MIXING, random_function
from samples import assert_same

import jaxquant as jq

SEEN = 192  # The first examples calibrate, and the others judge.


def outcome(seed):
    fn, weights, examples, names = random_function(seed)
    mixes, seen, x = any(name in MIXING for name in names), examples[:SEEN], examples[SEEN:]
    recipe = jq.Recipe(outputs="float" if seed % 4 == 0 else "codes")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scales = jq.calibrate(
                fn, weights, seen.reshape(-1, *x.shape), recipe=recipe, progress=False
            )
    except ValueError as error:
        if "through the step" in str(error):
            assert mixes, (names, error)
            return "refused: mixes examples"
        assert "needs finite values" in str(error), (names, error)
        assert not np.isfinite(jax.tree.leaves(fn(weights, seen))[0]).all(), (names, error)
        return "refused: not finite"
    assert not mixes, names

    model = jq.convert(fn, scales, weights, x)
    found = model(x)
    found = [reals(y) for y in (found if isinstance(found, tuple) else [found])]
    simulated, expected = (jax.tree.leaves(f(weights, x)) for f in (jq.simulate(fn, scales), fn))
    for ours, same, exact in zip(found, simulated, expected, strict=True):
        if in_float(model) or recipe.outputs == "float":
            # XLA gives the last bit of a layer in float, which can move a later code by a step.
            assert ratio(same, ours) > 45, names
        else:
            assert_same(same, ours)
        # An example may lie beyond the ranges that calibration saw, so the worst two do not count.
        kept = np.argsort(np.square(ours - exact).reshape(len(x), -1).sum(1))[:-2]
        assert ratio(ours[kept], exact[kept]) > recipe.min_snr, names
    return "converted"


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
    assert counts["converted"] >= counts.total() / 2


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        counts[outcome(seed)] += 1
        if seed % 50 == 0:
            jax.clear_caches()  # each compiled program holds mappings, of which a process has few
    print(counts)
