"""LSTMs with each option, in NumPy."""

import numpy as np

import jaxquant as jq

VARIANTS = {
    "plain": (),
    "coupled": ("coupled", "cell_clip"),
    "peephole": ("peephole",),
    "norm": ("norm_weights",),
    "projection": ("projection", "projection_bias"),
    "everything": ("coupled", "peephole", "norm_weights", "projection", "projection_clip"),
}


def float_weights(variant, inputs=16, units=32):
    """The arguments of `quantize_lstm`, and samples."""
    rng, options = np.random.default_rng(0), VARIANTS[variant]
    gates, outputs = 4 - ("coupled" in options), 16 if "projection" in options else units
    optional = {
        "cell_clip": 0.5,
        "peephole": rng.normal(0, 0.5, (gates - 1, units)),
        "norm_weights": rng.uniform(0.5, 1.5, (gates, units)),
        "projection": rng.normal(0, 0.25, (units, outputs)),
        "projection_bias": rng.normal(0, 0.1, outputs),
        "projection_clip": 0.6,
    }
    weights = {
        "input_weights": rng.normal(0, 0.3, (gates, inputs, units)),
        "recurrent_weights": rng.normal(0, 0.15, (gates, outputs, units)),
        "bias": rng.normal(0, 0.3, (gates, units)),
    }
    xs = np.float32(rng.uniform(-1, 1.5, (8, 12, inputs)))
    return weights | {name: optional[name] for name in optional if name in options}, xs


def float_lstm(xs, input_weights, recurrent_weights, bias, **options):
    """The outputs, and the last cell state."""
    names = "ifco"[-len(bias) :]
    peephole = dict(zip(names.replace("c", ""), options.get("peephole", ()), strict=False))
    output, cell = (np.zeros((len(xs), size)) for size in recurrent_weights.shape[1:])

    def gate(name, x):
        i = names.index(name)
        total = x @ input_weights[i] + output @ recurrent_weights[i] + cell * peephole.get(name, 0)
        if "norm_weights" in options:
            total = (total - total.mean(1, keepdims=True)) / total.std(1, keepdims=True)
            total *= options["norm_weights"][i]
        return np.tanh(total + bias[i]) if name == "c" else 1 / (1 + np.exp(-total - bias[i]))

    def clipped(x, name):
        return np.clip(x, -options.get(name, np.inf), options.get(name, np.inf))

    outputs = []
    for x in xs.swapaxes(0, 1):
        admit = gate("i", x) if "i" in names else 1 - gate("f", x)
        cell = clipped(gate("f", x) * cell + admit * gate("c", x), "cell_clip")
        output = gate("o", x) * np.tanh(cell)
        if "projection" in options:
            output = output @ options["projection"] + options.get("projection_bias", 0)
        outputs.append(output := clipped(output, "projection_clip"))
    return np.stack(outputs, 1), cell


def integer_lstm(input_weights, recurrent_weights, bias, zero_point=-26, **options):
    """With plausible ranges, so that nothing has to be compiled to make it."""

    def symmetric(x, qtype=jq.QSYMM8):
        scale = np.float32(abs(x).max() / qtype.qmax)
        return jq.QArray(np.rint(x / scale).astype(int), jq.QParams(scale, 0, qtype))

    ends = {"input": jq.QParams(0.0098, zero_point), "output": jq.QParams(0.0079, 0)}
    weights = [list(map(symmetric, w)) for w in (input_weights, recurrent_weights)]
    steps = [q.scale.item() * 0.0098 for q in weights[0]]
    for name in options.keys() & {"peephole", "norm_weights"}:
        options[name] = [symmetric(row, jq.QSYMM16) for row in options[name]]
    if "norm_weights" in options:
        steps = [q.scale.item() / 1024 for q in options["norm_weights"]]
        options["gate_scales"] = np.linspace(3e-4, 5e-4, len(bias))
    if "projection" in options:
        options |= {"projection": symmetric(options["projection"]), "hidden": jq.QParams(0.0071, 0)}
    if "projection_bias" in options:
        options["projection_bias"] = np.int32(options["projection_bias"] / 4e-5)
    return jq.ops.QLSTM(*weights, np.int32(bias / np.c_[steps]), **ends, **options)
