"""Scales that the first release chose still convert, to a model that is at least as accurate."""

import pickle

import first_scales
import jax
import pytest
from first_scales import CASES, W, accuracy
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
STORED = pickle.loads(first_scales.FILE.read_bytes())
CORRECTED = ("ids as floats", "clamp before softmax", "clamp inside", "notch")


@pytest.mark.thorough
@pytest.mark.usefixtures("on_cpu")  # where the stored accuracies are from
@pytest.mark.parametrize("name", CASES)
def test_they_convert(name):
    (scales, then), (fn, x, _) = STORED[name], CASES[name]
    model = jq.convert(fn, scales, W, x)
    assert_same(jq.simulate(fn, scales)(W, x), model(x).dequantize())
    now = accuracy(name, scales)
    assert now > (max(then, 22) if name in CORRECTED else then - 0.01)
    assert jq.report(fn, model, W, x)[-1].snr == pytest.approx(now, abs=0.01)


def test_they_train_under_their_own_names():
    (scales, _), (fn, x, _) = STORED["transformer"], CASES["transformer"]
    gradients = jax.grad(lambda scales: jq.simulate(fn, scales)(W, x).sum())(scales)
    assert gradients["lt_0/float"].scale != 0


@pytest.mark.parametrize("name", ["transformer", "with overrides"])
def test_a_checkpoint_of_them_opens_with_their_recipe(name):
    scales, recipe = STORED[name][0], jq.Recipe(**CASES[name][2])
    arrays = {key: {"scale": x.scale, "zero_point": x.zero_point} for key, x in scales.items()}
    jax.tree.map(assert_same, jq.migrate_checkpoint(arrays, recipe), scales)
