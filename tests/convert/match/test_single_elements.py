"""An operation over an axis of one element is still an integer layer."""

import pytest
from jax import nn
from networks import check_everywhere, kernel, kinds, normal

pytestmark = pytest.mark.usefixtures("lenient")
W = {"first": kernel(8, 8), "last": kernel(8, 3)}


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_layer_norm_after_a_mean_over_one_pixel(keepdims, tmp_path):
    def fn(w, x):
        return nn.standardize((x @ w["first"]).mean((1, 2), keepdims=keepdims)) @ w["last"]

    # The file normalizes in float, and the last layer adds up codes that may be a step off.
    model = check_everywhere(fn, W, normal(64, 1, 1, 8), tmp_path, steps=2)
    assert "layer_norm" in kinds(model)


def test_attention_to_one_token(tmp_path):
    def fn(w, x):
        h = (x @ w["first"]).reshape(-1, 1, 2, 4)
        return nn.dot_product_attention(h, h, h).reshape(x.shape) @ w["last"]

    check_everywhere(fn, W, normal(64, 1, 8), tmp_path)


def test_a_softmax_of_one_element(tmp_path):
    def fn(w, x):
        return nn.softmax(x @ w["last"][:, :1]) * (x @ w["first"])

    check_everywhere(fn, W, normal(64, 8), tmp_path)
