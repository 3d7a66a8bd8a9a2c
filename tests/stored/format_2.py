"""What a user could store with release 0.2.0, commit 1c491d3, that the first release lacked.

The folder format_2/ was written by running this file with that release. It is never written again.
"""

import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import litert
import numpy as np
from graphs import Case
from jax import lax, nn
from networks import calibrate, conv, kernel, normal
from operator_cases import CASES

import jaxquant as jq
from jaxquant import ops

FOLDER = Path(__file__).with_suffix("")
W = {
    "table": normal(20, 8),
    "first": kernel(8, 8),
    "last": kernel(8, 8, seed=1),
    "gain": 1 + normal(8) / 4,
    "stem": kernel(3, 3, 3, 4),
    "up": kernel(2, 2, 4, 4),
}
X = normal(8, 6, 8)
IDS = np.random.default_rng(0).integers(0, 20, (8, 6), np.int32)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 4, 4, 3), np.uint8)
MASKED = {"x": X, "mask": np.float32(-1e9 * (IDS[:, None] > 16))}


def encoder(w, ids):
    h = nn.standardize(jnp.asarray(w["table"])[ids]) * w["gain"]
    scores = jnp.where(ids[:, None] > 0, h @ w["first"] @ h.swapaxes(1, 2) / 4, -1e9)
    h = h + nn.gelu(nn.softmax(scores) @ h)
    h = h * lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + 1e-6)
    logits = (h * (ids > 0)[..., None]).sum(1) @ w["last"]
    return {"label": logits.argmax(-1), "scores": nn.log_softmax(logits)}


def unet(w, pixels):
    padded = jnp.pad(pixels / 255, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    h = nn.silu(conv(padded, w["stem"], padding="VALID"))
    up = lax.conv_transpose(h, w["up"], (2, 2), "VALID")
    a, b = jnp.split(up + jax.image.resize(h, up.shape, "bilinear"), 2, -1)
    picked = jnp.minimum(jnp.maximum(a, b), 2 * a)[:, np.array([0, 3, 1])].min(2, keepdims=True)
    return jnp.broadcast_to(picked, (len(pixels), 3, 2, 2))


def recurrent(w, x):
    def step(h, x):
        return (h := jnp.tanh(x @ w["first"] + h @ w["last"])), h

    return lax.scan(step, jnp.zeros((len(x), 8)), x.swapaxes(0, 1))[1].swapaxes(0, 1) * w["gain"]


def attention(w, given):
    x = given["x"]
    return nn.softmax(x @ w["first"] @ x.swapaxes(1, 2) / 4 + given["mask"]) @ x


def tiny(w, x):
    """Its values are so small that this differs from a ReLU."""
    return jnp.maximum(x @ w["first"], 5e-7)


def largest(w, x):
    values, places = lax.top_k(x @ w["first"], 3)
    return jnp.cumsum(values, -1) @ w["last"][:3], places


def normalized(w, x):
    return nn.relu(nn.standardize(x) * w["gain"] @ w["first"]) @ w["last"]


SMOOTHED = {"activations": 16, "smoothing": 0.5, "overrides": {"first": {"activations": 8}}}
# Each has its function, its input, its recipe and its target.
FUNCTIONS = {
    "encoder": (encoder, IDS, {}, "xnnpack"),
    "unet": (unet, PIXELS, {}, "micro"),
    "recurrent": (recurrent, X, {}, "reference"),
    "float_layers": (largest, X, {}, "reference"),
    "narrow": (
        normalized,
        X,
        {"activations": 16, "overrides": {"last": {"activations": 8}}},
        "micro",
    ),
    "smoothed": (normalized, X, SMOOTHED, "reference"),
    "float_outputs": (normalized, X, {"outputs": "float"}, "reference"),
    "exact_activations": (tiny, X / 1e6, {}, "reference"),
    "mask_inputs": (attention, MASKED, {}, "reference"),
    "first_kinds": (recurrent, X, {"overrides": {"scan_0": "float"}}, "reference"),
}
# These kinds of layer come only from files.
OPERATORS = (
    "div",
    "squared difference",
    "rsqrt",
    "prelu",
    "indices",
    "ARG_MIN",
    "transposed, by shape",
)
WEIGHT_RECIPES = {
    "default": {},
    "per_channel_4_bits": {"weights": 4},
    "joint": {"weights": 4, "block_size": 32},
    "bfloat16": {"weights": 8, "block_size": 32},
    "bfloat16_with_zero_points": {"weights": jq.QType(4, signed=False), "block_size": 32},
}
MATRIX, ROWS = kernel(64, 16), normal(3, 64)


def product(w, x):
    return x @ w


def loaded(operator):
    case = Case("int8")
    results = CASES[operator](case)
    content = case.finish(*(results if isinstance(results, list | tuple) else [results]))
    return jq.tflite.load(content, target="xnnpack"), case.data


def streaming_file():
    """Each result is the input plus the result before it."""
    case = Case("int8")

    def handle():
        index = case.tensor((), np.int8)
        case.graph.tensors[index].type = litert.schema.TensorType.RESOURCE
        return case.operator("VAR_HANDLE", [], index, "VarHandle", sharedName="total")

    case.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    total = case.op("ADD", [case.op("READ_VARIABLE", [variable := handle()]), case.x(1, 4)], "Add")
    case.operator("ASSIGN_VARIABLE", [variable, total], [])
    main, case.graph = case.graph, type(case.graph)()
    case.graph.tensors, case.graph.operators, main.outputs = [], [], [total]
    case.model.subgraphs.append(case.graph)
    case.operator("ASSIGN_VARIABLE", [handle(), case.constant(case.codes((1, 4)), case.shared)], [])
    return case.finish(), case.data[0]


def make_scales(name):
    fn, x, recipe, _ = FUNCTIONS[name]
    return calibrate(fn, W, x, recipe=jq.Recipe(**recipe))


def make_model(name, scales):
    fn, x, _, target = FUNCTIONS[name]
    return jq.convert(fn, scales, W, x, target=target)


def make_weights():
    blocks = jq.quantize_dynamic(MATRIX, jq.QType(4), axis=0, block_size=32)
    found = {
        name: jq.quantize_weights(product, MATRIX, ROWS, recipe=jq.Recipe(**recipe))
        for name, recipe in WEIGHT_RECIPES.items()
    }
    return found | {"float32": ops.pack(blocks)}


def make_things():
    scales = {name: make_scales(name) for name in FUNCTIONS}
    return {
        "scales": scales,
        "models": {name: make_model(name, scales[name]) for name in FUNCTIONS},
        "loaded": {name: loaded(name)[0] for name in OPERATORS},
        "streaming": {"total": jq.tflite.load(streaming_file()[0])},
        "weights": make_weights(),
    }


def use(group, name, thing):
    """Returns arrays that show whether a stored object means what it did."""
    if group in ("scales", "models"):
        model = make_model(name, thing) if group == "scales" else thing
        results = model(FUNCTIONS[name][1])
    elif group == "loaded":
        results = thing(*loaded(name)[1])
    elif group == "streaming":
        frame = streaming_file()[1]
        results = thing.step(frame, thing.step(frame)[1])
    else:
        results = jq.dynamic(product)(thing, ROWS), thing.unpack()
    return list(map(np.asarray, jax.tree.leaves(results)))


def newer_targets(things):
    """Its program has every custom call that the first release lacked."""
    models, x = things["models"], jq.quantize(X, jq.QParams(2**-13, 0, jq.QSYMM16))
    return (
        models["encoder"](IDS),
        models["smoothed"](X),
        things["wide"](X),
        ops.mean(jq.quantize(X, jq.QParams(0.03)), 1, to=jq.QParams(0.01)),
        ops.apply(jnp.abs, x, to=jq.QParams(2**-12, 0, jq.QSYMM16)),
        jq.dynamic(product)(things["weights"]["joint"], ROWS),
        jq.simulate(normalized, things["scales"])(W, X),
    )


def program_argument(things):
    def fn(w, x):
        return nn.softmax(nn.gelu(x @ w["first"]))

    wide = jq.convert(fn, calibrate(fn, W, X, recipe=jq.Recipe(activations=16)), W, X)
    models = {name: things["models"][name] for name in ("encoder", "smoothed")}
    weights = {"joint": things["weights"]["joint"]}
    scales = things["scales"]["narrow"]
    return {"models": models, "wide": wide, "weights": weights, "scales": scales}


def checkpoints(things):
    """One holds what has only the default types and options, and the other holds the rest."""
    trees = {"orbax_defaults": {}, "orbax_others": {}}
    for group, stored in things.items():
        for name, thing in stored.items():
            is_default = name in ("encoder", "recurrent", "float_layers", "default", "div", "total")
            trees["orbax_defaults" if is_default else "orbax_others"][f"{group}-{name}"] = thing
    return trees


def write():
    import orbax.checkpoint

    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold the writer's paths.
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    FOLDER.mkdir()
    things = make_things()
    results = {f"{g}/{n}": use(g, n, x) for g, group in things.items() for n, x in group.items()}
    report = jq.report(encoder, things["models"]["encoder"], W, IDS)
    others = {"recipe": jq.Recipe(**SMOOTHED), "report": report}
    (FOLDER / "things.pickle").write_bytes(pickle.dumps(things | others | {"row": report[-1]}))
    jq.save(things | others, FOLDER / "things.safetensors")
    for name, tree in checkpoints(things).items():
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(FOLDER.resolve() / name, tree)
        (FOLDER / name / "commit_success.txt").write_text("")  # It would hold the writer's path.
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, jq._native.targets("cpu")))
    argument, function = program_argument(things), jax.jit(newer_targets)
    exported = jax.export.export(function, disabled_checks=allowed)(argument)
    (FOLDER / "newer_targets.exported").write_bytes(exported.serialize())
    results["newer_targets"] = jax.tree.leaves(function(argument))
    arrays = {f"{name}/{i}": a for name, listed in results.items() for i, a in enumerate(listed)}
    np.savez_compressed(FOLDER / "results.npz", **arrays)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        write()
