"""What a user could store with the first release, commit ae025b6, and how to use each thing.

The folder format_1/ was written by running this file with that release. It is never written again.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import litert
import lstms
import numpy as np
from litert import Affine
from networks import calibrate, conv, kernel, normal

import jaxquant as jq
from jaxquant import ops

FOLDER = Path(__file__).with_suffix("")
IMAGES, SEQUENCES = normal(4, 6, 6, 3), np.float32(normal(3, 5, 16) / 2)
PAIR = {"left": normal(4, 8), "right": normal(4, 8, seed=1)}
WEIGHTS = {
    "stem": {"kernel": kernel(3, 3, 3, 8), "gain": 1 + normal(8) / 4, "bias": normal(8, seed=1)},
    "depthwise": kernel(3, 3, 1, 8),
    "gate": kernel(8, 8),
    "head": kernel(16, 5),
}
RECIPE = {"weights": 4, "method": "mse", "overrides": {"head": {"weights": 8}}}


def cnn(w, x):
    x = jax.nn.relu6(conv(x, w["stem"]["kernel"]) * w["stem"]["gain"] + w["stem"]["bias"])
    x = x + jax.nn.silu(conv(x, w["depthwise"], feature_group_count=8))
    x = x * jax.nn.sigmoid(x.mean((1, 2)) @ w["gate"])[:, None, None]
    window = (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
    peaks = jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)
    means = jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / 4
    features = jnp.concatenate([peaks[:, 1:].max((1, 2)), jnp.tanh(means).sum((1, 2))], -1)
    return jax.nn.softmax(features @ w["head"] / 2)


def keyed(w, x):
    difference = x["left"] - x["right"]
    return {"scores": difference @ w["gate"], "gap": jax.nn.relu(difference)}


def with_float_layer(w, x):
    return jax.nn.standardize(x["left"] @ w["gate"]) @ w["gate"] + jnp.sort(x["right"])


def lstm_file():
    file, (weights, _) = litert.Builder(), lstms.float_weights("plain", units=8)

    def symmetric(matrix):
        scale = abs(matrix).max() / 127
        return file.constant(np.int8(np.rint(matrix.T / scale)), Affine(scale))

    output = Affine(0.0079, 3)
    operands = [
        file.input(SEQUENCES.shape, np.int8, Affine(0.0098, -26)),
        *map(symmetric, [*weights["input_weights"], *weights["recurrent_weights"]]),
        *[-1] * 3,
        *(file.constant(np.int32(row * 9000), Affine(1e-4)) for row in weights["bias"]),
        *[-1] * 2,
        file.tensor((3, 8), np.int8, output, isVariable=True),
        file.tensor((3, 8), np.int16, Affine(2**-11), isVariable=True),
    ]
    inner = [file.tensor((0,), np.int16, Affine(2**-12)) for _ in range(4)]
    y = file.operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        operands,
        file.tensor((3, 5, 8), np.int8, output),
        "UnidirectionalSequenceLSTM",
        intermediates=[*inner, file.tensor((0,), np.int8, Affine(0.0071, 3))],
        fusedActivationFunction=4,
    )
    return file.finish(y)


def make_things():
    """A pytree with each public type in it."""
    scales = calibrate(cnn, WEIGHTS, IMAGES)
    unsigned = jq.quantize_dynamic(WEIGHTS["stem"]["kernel"], jq.QASYMM8)
    depthwise = jq.quantize_dynamic(WEIGHTS["depthwise"], jq.QSYMM8, axis=-1)
    observers = jq.MinMaxObserver(), jq.MovingAverageObserver(3), jq.HistogramObserver()
    return {
        "scales": scales,
        "narrow_scales": calibrate(cnn, WEIGHTS, IMAGES, recipe=jq.Recipe(**RECIPE)),
        "float_scales": calibrate(with_float_layer, WEIGHTS, PAIR),
        "model": jq.convert(cnn, scales, WEIGHTS, IMAGES[:1]),
        "keyed_model": jq.convert(keyed, calibrate(keyed, WEIGHTS, PAIR), WEIGHTS, PAIR),
        "lstm_model": jq.tflite.load(lstm_file()),
        "cell": lstms.integer_lstm(**lstms.float_weights("everything", units=8)[0]),
        "packed": ops.pack(unsigned),
        "packed_depthwise": ops.pack(depthwise, 8),
        "blocks": jq.quantize_dynamic(PAIR["left"], jq.QType(4), axis=1, block_size=4),
        "observers": [observer.update(IMAGES) for observer in observers],
    }


def use_things(things):
    """A list of arrays for each thing, which show whether it means what it did."""
    images, cell = jq.quantize_dynamic(IMAGES), things["cell"]
    features = ops.conv(images, things["packed"], to=jq.QParams(0.03))
    results = {
        "scales": jq.convert(cnn, things["scales"], WEIGHTS, IMAGES).intermediates(IMAGES),
        "narrow_scales": jq.simulate(cnn, things["narrow_scales"])(WEIGHTS, IMAGES),
        "float_scales": jq.convert(with_float_layer, things["float_scales"], WEIGHTS, PAIR)(PAIR),
        "model": things["model"].intermediates(IMAGES),
        "keyed_model": things["keyed_model"](PAIR),
        "lstm_model": things["lstm_model"](SEQUENCES),
        "cell": cell.scan(jq.quantize(SEQUENCES, cell.input)),
        "packed": (features, things["packed"].unpack()),
        "packed_depthwise": ops.conv(features, things["packed_depthwise"], groups=8, to=np.int32),
        "blocks": things["blocks"].dequantize(),
        "observers": [
            observer.update(2 * IMAGES).choose_params() for observer in things["observers"]
        ],
    }
    return {name: list(map(np.asarray, jax.tree.leaves(tree))) for name, tree in results.items()}


def every_target(x):
    q = jq.quantize(x, jq.QParams(0.03, 5))
    w = jq.quantize(WEIGHTS["stem"]["kernel"], jq.QParams(0.01, 0, jq.QSYMM8))
    y = ops.conv(q, w, to=jq.QParams(0.04), activation="relu")
    # Whole numbers, so that the order of the gradient's sums does not matter.
    gradient = jax.grad(lambda p: jq.fake_quantize(jnp.round(8 * x), p).sum())(jq.QParams(4))
    return (
        jq.requantize(q, jq.QParams(0.05), rounding="double").dequantize(),
        jq.output_stage(q.values.astype(np.int32) * 100, 2**30, 6),
        jq.fake_quantize(x, jq.QParams(0.1)),
        gradient,
        jq.choose_params(x, axis=-1),
        jq.quantize_dynamic(x),
        ops.add(y, ops.tanh(y), to=jq.QParams(0.05)),
        ops.softmax(y),
        ops.max_pool(y, 2),
        ops.avg_pool(y, 3, padding="SAME"),
        ops.mean(y, (1, 2)),
        ops.resize(y, (9, 9)),
    )


def program_arguments(things):
    return {
        "every_target": (IMAGES,),
        "model": (things["model"], IMAGES),
        "keyed_model": (things["keyed_model"], PAIR),
        "lstm_model": (things["lstm_model"], SEQUENCES),
    }


def write():
    import orbax.checkpoint

    jax.config.update("jax_traceback_in_locations_limit", 0)  # they would hold the writer's paths
    FOLDER.mkdir()
    things = make_things()
    results = use_things(things)
    others = {
        "recipe": jq.Recipe(**RECIPE),
        "qtype": jq.QType(5, signed=False),
        "report": jq.report(cnn, things["model"], WEIGHTS, IMAGES),
    }
    (FOLDER / "things.pickle").write_bytes(pickle.dumps(things | others))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", things)
    (FOLDER / "orbax/commit_success.txt").write_text("")  # it would hold the writer's path
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, jq._native.targets("cpu")))
    for name, arguments in program_arguments(things).items():
        function = jax.jit(every_target if name == "every_target" else lambda model, x: model(x))
        exported = jax.export.export(function, disabled_checks=allowed)(*arguments)
        (FOLDER / f"{name}.exported").write_bytes(exported.serialize())
        results[f"{name}.exported"] = jax.tree.leaves(function(*arguments))
    jq.tflite.save(things["model"], FOLDER / "model.tflite")
    results["model.tflite"] = jax.tree.leaves(things["model"](IMAGES))
    arrays = {f"{name}/{i}": a for name, listed in results.items() for i, a in enumerate(listed)}
    np.savez_compressed(FOLDER / "results.npz", **arrays)


if __name__ == "__main__":
    write()
