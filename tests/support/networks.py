"""Small float functions, and the whole way from one to LiteRT."""

import jax
import litert
import numpy as np
from samples import assert_same

import jaxquant as jq

WITH_FLOAT_FORM = {
    *("dense", "conv", "conv_transpose", "matmul", "embedding", "add", "subtract", "multiply"),
    *("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "mean", "sum"),
    *("clip", "gelu", "silu", "sigmoid", "tanh", "hard_swish", "leaky_relu"),
}


def normal(*shape, seed=0, spread=1.0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(0, spread, shape))


def kernel(*shape, seed=0):
    return normal(*shape, seed=seed, spread=np.prod(shape[:-1]) ** -0.5)


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    return jax.lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )


def mlp(weights, x):
    hidden = jax.nn.relu(x @ weights["hidden"]["w"] + weights["hidden"]["b"][None])
    return hidden @ weights["head"]["w"] + weights["head"]["b"][None]


def mlp_weights():
    return {
        "hidden": {"w": kernel(12, 20), "b": normal(20, spread=0.2)},
        "head": {"w": kernel(20, 5), "b": normal(5, spread=0.2)},
    }


def calibrate(fn, weights, x, **options):
    return jq.calibrate(fn, weights, [x], progress=False, **options)


def kinds(model):
    """Of the layers that compute something."""
    return [x.kind for x in model.layers if x.kind not in ("input", "reshape", "constant")]


def decibels(found, expected):
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    assert found.shape == expected.shape
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.mean(expected**2) / np.mean((found - expected) ** 2))


def check_conversion(fn, weights, x, folder=None, least_decibels=20, **options):
    """The model is near `fn`, and equals `simulate` and, given a folder, LiteRT. Returns it."""
    scales = calibrate(fn, weights, x, **options)
    model = jq.convert(fn, scales, weights, x[:2])
    found = model(x)
    assert decibels(found.dequantize(), jax.jit(lambda x: fn(weights, x))(x)) > least_decibels
    assert_same(jq.simulate(fn, scales)(weights, x), found.dequantize())
    if folder is not None:
        jq.tflite.save(model, folder / "model.tflite")
        codes = jq.quantize(x, model.inputs[0].params).values
        assert_same(litert.run((folder / "model.tflite").read_bytes(), codes), found.values)
    return model


def check_everywhere(
    fn, weights, x, folder, target="reference", least_decibels=20, steps=0, **recipe
):
    """As `check_conversion`, for any input and target, and for the file when it is loaded again.

    The runtime may be `steps` apart, where the file has float operators.
    """
    scales = calibrate(fn, weights, x, strict=True, recipe=jq.Recipe(**recipe))
    model = jq.convert(fn, scales, weights, jax.tree.map(lambda a: a[:1], x), target=target)
    found, expected = model(x), jax.jit(lambda x: fn(weights, x))(x)
    if isinstance(found, jq.QArray):
        assert decibels(reals(found), expected) > least_decibels
    else:
        assert (found == expected).mean() > 0.9
    assert_same(jq.simulate(fn, scales, target=target)(weights, x), reals(found))

    jq.tflite.save(model, path := folder / "model.tflite")
    pairs = zip(model.inputs, jax.tree.leaves(x), strict=True)
    given = [
        np.asarray(jq.quantize(a, y.params).values if a.dtype != y.dtype else a) for y, a in pairs
    ]
    runtime, codes = litert.Runtime(path.read_bytes(), target), getattr(found, "values", found)
    if target == "micro":
        theirs = np.concatenate(
            [runtime(*(a[i, None] for a in given))[0] for i in range(len(codes))]
        )
    else:
        (theirs,) = runtime(*given)
    assert theirs.dtype == codes.dtype
    np.testing.assert_allclose(np.int32(theirs), np.int32(codes), rtol=0, atol=steps)
    again = jq.tflite.load(path, target=target)(*given)
    assert_same(getattr(again, "values", again), codes)
    return model


def reals(result):
    return result.dequantize() if isinstance(result, jq.QArray) else result


def converted(fn, weights, x, **recipe):
    """The model, once it is seen to equal `simulate`, and its result."""
    scales = calibrate(fn, weights, x, recipe=jq.Recipe(**recipe))
    model = jq.convert(fn, scales, weights, x)
    found = reals(model(x))
    assert_same(jq.simulate(fn, scales)(weights, x), found)
    return model, found


def in_float(model):
    """The layers that compute in float, by the types of their tensors."""
    codes = {layer.name for layer in model.layers if layer.holds_codes}
    computing = (x for x in model.layers if x.kind in WITH_FLOAT_FORM or x.kind == "float")
    return [x.name for x in computing if x.kind == "float" or codes.isdisjoint([x.name, *x.inputs])]


def run_file(model, x, folder):
    """Saves the model, and returns the real results of its target's runtime, and the file."""
    jq.tflite.save(model, path := folder / "model.tflite")
    pairs = zip(model.inputs, jax.tree.leaves(x), strict=True)
    given = [
        np.asarray(jq.quantize(a, y.params).values if a.dtype != y.dtype else a) for y, a in pairs
    ]
    runtime = litert.Runtime(path.read_bytes(), model.target)
    if model.target == "micro":
        by_example = [runtime(*(a[i, None] for a in given)) for i in range(len(given[0]))]
        found = list(map(np.concatenate, zip(*by_example, strict=True)))
    else:
        found = runtime(*given)
    layers = {layer.name: layer for layer in model.layers}
    results = [
        jq.QArray(y, layers[name].params).dequantize() if layers[name].holds_codes else y
        for y, name in zip(found, model.outputs, strict=True)
    ]
    return results[0] if len(results) == 1 else results, path.read_bytes()


def operator_names(content):
    return {name for name, _ in litert.operators(content)}
