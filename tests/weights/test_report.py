"""`report` on packed weights, against NumPy."""

import pickle

import block_oracle as oracle
import jax.numpy as jnp
import numpy as np
import pytest
from packed_functions import FOUR_BITS, as_floats, normal

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]

IDS = np.int32([3, 0, 49, 17])
WEIGHTS = {"table": normal(50, 64), "<w>": normal(2, 64, 64), "bias": normal(64)}


def fn(w, ids, gain):
    return jnp.tanh(gain * w["table"][ids] @ w["<w>"][0] + w["bias"]) @ w["<w>"][1]


def decibels(signal, error):
    return 10 * np.log10(np.square(signal).sum() / np.square(error).sum())


@pytest.mark.usefixtures("on_cpu")
def test_the_error_is_split_into_that_of_the_weights_and_that_of_the_rows():
    small = jq.quantize_weights(fn, WEIGHTS, IDS, 3.0, recipe=FOUR_BITS)
    stack, table = rows = jq.report(fn, small, WEIGHTS, IDS, 3.0)
    assert [(row.name, row.bits) for row in rows] == [("<w>", 4.5), ("table", 8.5 * 64 / 50)]

    x, w, codes = 3 * WEIGHTS["table"][IDS], WEIGHTS["<w>"][0], small["<w>"].unpack()[0]
    exact, of_weights, found = x @ w, x @ oracle.reals(codes), oracle.product(x, codes, 32)
    errors = found - exact, of_weights - exact, found - of_weights
    # Sums of float32 in another order move a ratio by far less than a hundredth of a decibel.
    assert stack.layers[0][2:5] == pytest.approx([decibels(exact, own) for own in errors], abs=0.01)
    assert [row.name for row in stack.layers] == ["<w>/0", "<w>/1"]
    assert min(row.snr for row in stack.layers) <= stack.snr <= max(row.snr for row in stack.layers)
    expected = decibels(WEIGHTS["table"], as_floats(small)["table"] - WEIGHTS["table"])
    assert table[2:5] == pytest.approx([expected, expected, np.inf], abs=0.01)

    assert str(rows).splitlines()[1].split()[:3] == ["<w>", "4.50", f"{stack.snr:.1f}"]
    assert "&lt;w&gt;" in rows._repr_html_()
    assert pickle.loads(pickle.dumps(rows)) == rows


def test_bad_arguments():
    small = jq.quantize_weights(fn, WEIGHTS, IDS, 3.0)
    for kind, message, packed, floats in [
        (TypeError, "must be a Model, or hold packed weights", WEIGHTS, small),
        (ValueError, r"differ in \['more'\]", small, WEIGHTS | {"more": 1}),
        (ValueError, r"'<w>' must be an array of shape \(2, 64, 64\)", small, small),
    ]:
        with pytest.raises(kind, match=message):
            jq.report(fn, packed, floats, IDS, 3.0)
