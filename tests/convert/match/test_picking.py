"""Steps that move, pick or compare become layers, on every target and in both widths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from litert import TARGETS
from networks import check_everywhere, conv, converted, kernel, kinds, normal
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
W = {"conv": kernel(3, 3, 4, 6), "up": kernel(4, 4, 4, 6), "halves": kernel(2, 3, 2, 4)}
W |= {"square": kernel(4, 4), "token": normal(1, 1, 4), "floor": normal(4)}
X, SIDES = normal(8, 6, 5, 4), ((0, 0), (2, 1), (1, 3), (0, 0))


def resized(size, method):
    return lambda w, x: jax.image.resize(x, (len(x), *size, 4), method, antialias=False)


def with_token(repeat):
    return lambda w, x: jnp.concatenate([repeat(w["token"], len(x)), x[:, 0] @ w["square"]], 1)


CASES = {
    "transposed, SAME": (
        lambda w, x: nn.relu(lax.conv_transpose(x, w["conv"], (2, 2), "SAME")),
        "conv_transpose",
    ),
    "transposed, VALID": (
        lambda w, x: lax.conv_transpose(x, w["up"], (2, 3), "VALID") + 1,
        "conv_transpose",
    ),
    "dilated input": (
        lambda w, x: nn.relu6(
            conv(
                x,
                w["halves"],
                padding=((-1, 4), (5, 0)),
                lhs_dilation=(3, 2),
                rhs_dilation=(2, 1),
                feature_group_count=2,
            )
        ),
        "conv_transpose",
    ),
    "nearest": (resized((12, 15), "nearest"), "resize"),
    "nearest, uneven": (resized((7, 3), "nearest"), "resize"),
    "bilinear": (resized((12, 10), "bilinear"), "resize"),
    "bilinear, one axis": (resized((6, 8), "linear"), "resize"),
    "repeat": (lambda w, x: x.repeat(2, 1).repeat(3, 2), "resize"),
    "tile": (lambda w, x: jnp.tile(x, (1, 1, 2, 1)), "gather"),
    "flip": (lambda w, x: x[:, ::-1, :, ::-2], "slice"),
    "pick": (lambda w, x: x[:, :, np.array([[4, 0], [1, 1]])], "gather"),
    "constant padding": (
        lambda w, x: jnp.pad(nn.sigmoid(x), SIDES, constant_values=-1.5),
        "sigmoid requantize pad",
    ),
    **{
        mode: (lambda w, x, mode=mode: jnp.pad(x, SIDES, mode), "pad")
        for mode in ("reflect", "symmetric", "edge")
    },
    "tiled token": (with_token(lambda t, n: jnp.tile(t, (n, 1, 1))), "slice dense concatenate"),
    "broadcast token": (
        with_token(lambda t, n: jnp.broadcast_to(t, (n, 1, 4))),
        "slice dense concatenate",
    ),
    "broadcast": (
        lambda w, x: jnp.concatenate(
            [x, jnp.broadcast_to(x.max((1, 2), keepdims=True), x.shape)], -1
        ),
        "max broadcast concatenate",
    ),
    "stack": (
        lambda w, x: jnp.stack(jnp.unstack(x, axis=3)[::-1], 1),
        "split split split split concatenate",
    ),
    "maximum": (
        lambda w, x: jnp.maximum(*jnp.split(x @ w["square"], 2, -1)),
        "dense split split maximum",
    ),
    "minimum": (lambda w, x: jnp.minimum(x, w["floor"]).min(1), "minimum min"),
    "argmax": (lambda w, x: (x @ w["square"]).argmax(-1), "dense argmax"),
    "argmin": (lambda w, x: x.argmin(1), "argmin"),
    "clamps": (
        lambda w, x: nn.relu6(4 * x[:, :3].max(2)[..., :2]) + nn.hard_tanh(x[:, 3:, 0, 2:]),
        None,
    ),
    "gelu and silu": (lambda w, x: nn.gelu(nn.silu(x) @ w["square"]), None),
}
# Micro has no such operator for 16-bit codes.
BYTES_IN_MICRO = {"bilinear", "bilinear, one axis", "tile", "pick", "reflect", "symmetric", "edge"}
BYTES_IN_MICRO |= {"broadcast", "minimum", "clamps", "gelu and silu"}


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_in_8_bits(name, target, tmp_path):
    fn, expected = CASES[name]
    model = check_everywhere(fn, W, X, tmp_path, target, least_decibels=28)
    assert expected is None or kinds(model) == expected.split()


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_in_16_bits(name, target, tmp_path):
    def check():
        check_everywhere(CASES[name][0], W, X, tmp_path, target, least_decibels=38, activations=16)

    if target == "micro" and name in BYTES_IN_MICRO:
        with pytest.raises(
            ValueError, match="layer '.*'micro' has no .* for int16; give it 8 bits"
        ):
            check()
    else:
        check()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("scaled", "scale", "zero_point"),
    [
        (lambda x: x.transpose(0, 2, 1, 3).transpose(0, 2, 1, 3) / 255, 1 / 255, 0),
        (lambda x: (x.astype(np.float32) - 128) * 0.5, 0.5, 128),
        (lambda x: x.astype(np.float32) / 127.5 - 1, 2 / 255, 128),
    ],
    ids=range(3),
)
def test_bytes_are_the_codes_of_an_image(scaled, scale, zero_point, target, tmp_path):
    def fn(w, x):
        return conv(jnp.pad(scaled(x), SIDES), w["conv"])

    x = np.random.default_rng(0).integers(0, 256, X.shape, np.uint8)
    model = check_everywhere(fn, W, x, tmp_path, target, least_decibels=35)
    assert kinds(model) == ["requantize"] * (target == "micro") + ["pad", "conv"]
    params = model.inputs[0].params
    assert (params.scale, params.zero_point) == (np.float32(scale), zero_point)
    assert_same(model(x.tolist()).values, model(x).values)
    with pytest.raises(TypeError, match="the input 'input' must be uint8"):
        model(x / 255)


def test_a_blur_is_no_resize():
    def fn(_, x):
        return jax.image.resize(x, (len(x), 3, 5, 4), "bilinear")

    assert "resize" not in kinds(converted(fn, (), X)[0])


@pytest.mark.thorough
def test_the_new_layers_train():
    def fn(w, x):
        y = lax.conv_transpose(
            jnp.pad(x, SIDES, "reflect") @ w["square"], w["conv"], (2, 2), "SAME"
        )
        y = jax.image.resize(y, (len(x), 20, 25, 6), "bilinear")
        return nn.log_softmax(jnp.maximum(y, y[:, ::-1]))

    scales = jq.calibrate(fn, W, [X], strict=True)
    simulated = jq.simulate(fn, scales)
    found, expected = (jax.grad(lambda w, f=f: jnp.sin(f(w, X)).sum())(W) for f in (simulated, fn))
    for name in "square", "conv":
        assert np.corrcoef(found[name].ravel(), expected[name].ravel())[0, 1] > 0.99
