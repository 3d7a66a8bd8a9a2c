import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from networks import calibrate, decibels, kernel, mlp, mlp_weights, normal

import jaxquant as jq

pytestmark = pytest.mark.any_device

NAME, X = "<b>$\\x$\n", normal(200, 4)
WEIGHTS = {NAME: kernel(4, 16)}


def fn(weights, x):
    return jnp.sort(x @ weights[NAME])


@pytest.fixture(scope="module")
def model():
    return jq.convert(fn, calibrate(fn, WEIGHTS, X / 2), WEIGHTS, X)


def test_figures(model):
    rows = jq.report(fn, model, WEIGHTS, X)
    assert [(name, kind, in_float) for name, kind, _, _, _, in_float, _ in rows] == [
        ("input", "input", False),
        (NAME, "dense", False),
        ("sort_0", "float", True),
    ]
    found, expected = model(X).dequantize(), fn(WEIGHTS, X)
    worst = min(map(decibels, found.T, expected.T))
    assert (
        rows[2].channel_snr
        == pytest.approx(worst, abs=0.01)
        == pickle.loads(pickle.dumps(rows))[2].channel_snr
    )
    assert f"{worst:.1f}" in str(rows).splitlines()[-1]
    assert rows[0].saturated == pytest.approx(
        ((X.min() / 2 > X) | (X.max() / 2 < X)).mean(), abs=0.005
    )
    assert rows[2].snr == pytest.approx(decibels(model(X).dequantize(), fn(WEIGHTS, X)), abs=0.05)
    assert 4 * 16 < rows[1].nbytes == model.nbytes - 16


def test_it_measures_against_fn_and_not_against_the_layers():
    def floored(floor):
        return lambda _, x: jnp.maximum(x, floor)

    model = jq.convert(floored(0), calibrate(floored(0), (), X * 1e-6), (), X)
    found, expected = model(X * 1e-6).dequantize(), floored(9e-7)((), X * 1e-6)
    snr = jq.report(floored(9e-7), model, (), X * 1e-6)[-1].snr
    assert snr == pytest.approx(decibels(1e6 * found, 1e6 * expected), abs=0.01)
    assert snr < 5


def test_names_stay_text(model, tmp_path):
    rows = jq.report(fn, model, WEIGHTS, X)
    assert len(str(rows).splitlines()) == 4
    assert "&lt;b&gt;" in rows._repr_html_()
    figure = rows.plot()
    figure.savefig(tmp_path / "report.png")
    assert [bar.get_width() for bar in figure.axes[0].patches] == [row.snr for row in rows]


def test_bad_input(model):
    with pytest.raises(ValueError, match="(?s)differ in .*head"):
        jq.report(mlp, model, mlp_weights(), normal(2, 12))
    with pytest.raises(ValueError, match="x must be finite"):
        jq.report(fn, model, WEIGHTS, X * np.inf)
