"""With `Recipe(state=...)`, a result of one call is an input of the next, on every runtime."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import litert
import numpy as np
import pytest
from jax import nn
from networks import decibels, kernel, normal, reals
from onnx_files import Saved
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
W = {
    "in": kernel(6, 16),
    "gate": kernel(16, 16),
    "new": kernel(16, 16, seed=1),
    "out": kernel(16, 3),
}
RECIPE = jq.Recipe(state={"h": "next_h"})


def gated(w, x):
    u = x["u"] @ w["in"]
    z = nn.sigmoid(u + x["h"] @ w["gate"])
    h = z * x["h"] + (1 - z) * jnp.tanh(u + x["h"] @ w["new"])
    return {"next_h": h, "y": h @ w["out"]}


def leaky(w, x):
    h = 0.99 * x["h"] + 0.01 * x["u"]
    return {"next_h": h, "y": h}


def buffered(w, x):
    window = jnp.concatenate([x["h"], x["u"][:, :4]], 1)
    return {"next_h": window[:, 4:], "y": jnp.tanh(window[:, :16] @ w["out"])}


def plain(w, x):
    h = jnp.tanh(x["u"] @ w["in"] + x["h"] @ w["new"] / 2)
    return {"next_h": h, "y": h @ w["out"]}


def streams(fn, seed, count):
    if fn is leaky:
        levels = np.float32(np.random.default_rng(seed).uniform(-1, 1, (count, 6)))
        return np.broadcast_to(levels, (400, count, 6)), np.zeros((count, 6), np.float32)
    return normal(30, count, 6, seed=seed), np.zeros((count, 16), np.float32)


def rollout(fn, frames, first):
    def step(h, u):
        return (result := fn(W, {"u": u, "h": h}))["next_h"], result["y"]

    return jax.lax.scan(step, first, frames)[1]


def calibrated(fn, recipe=RECIPE, **options):
    frames, first = streams(fn, 0, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return jq.calibrate(
            fn, W, ({"u": u, "h": first} for u in frames), recipe=recipe, progress=False, **options
        )


def stepped(model, frames):
    first, state = model.step({"u": frames[0]})
    zeros = jax.tree.map(jnp.zeros_like, state)
    found = reals(jax.lax.scan(lambda state, u: model.step(u, state)[::-1], zeros, frames)[1])
    assert_same(found[0], reals(first))
    return found


@pytest.mark.parametrize("target", [*litert.TARGETS, "onnxruntime"])
@pytest.mark.parametrize("fn", [gated, leaky, buffered, plain])
def test_the_whole_rollout_is_accurate_in_the_runtime(fn, target, tmp_path):
    scales, (frames, first) = calibrated(fn, target=target), streams(fn, 1, 1)
    model = jq.convert(fn, scales, W, {"u": frames[0], "h": first})
    found = stepped(model, frames)
    assert decibels(found, rollout(fn, frames, first)) > 20
    simulated = rollout(jq.simulate(fn, scales), frames, first)

    if target == "onnxruntime":
        saved, theirs, h = Saved(model, tmp_path), [], first
        assert [x.name for x in saved.graph.input] == ["u", "h"]
        assert [y.name for y in saved.graph.output] == ["y", "next_h"]
        for u in frames:
            y, h = saved(u, h)
            theirs.append(y)
    else:
        jq.tflite.save(model, path := tmp_path / "model.tflite")
        assert "ASSIGN_VARIABLE" in dict(litert.operators(path.read_bytes()))
        (u,), runtime = model.inputs, litert.Runtime(path.read_bytes(), target)
        given = jq.quantize(frames, u.params).values if u.holds_codes else frames
        result = model(frames[0])
        theirs = jq.QArray(np.stack([runtime(x)[0] for x in given]), result.params).dequantize()
    for other in theirs, simulated:
        if all(layer.holds_codes for layer in model.layers):
            assert_same(np.asarray(other), found)
        else:  # The last bits of floats can move a code of the result by a step.
            assert decibels(other, found) > 60


def test_both_ends_keep_the_same_parameters_in_training(tmp_path):
    scales, (frames, first) = calibrated(gated), streams(gated, 1, 2)
    moved = {
        name: x._replace(scale=x.scale * (1 + i / 50)) for i, (name, x) in enumerate(scales.items())
    }
    jq.save(moved, tmp_path / "scales.safetensors")
    x = {"u": frames[0], "h": first + 0.3}
    jq.save(
        jq.convert(gated, jq.load(tmp_path / "scales.safetensors"), W, x),
        tmp_path / "model.safetensors",
    )
    model = jq.load(tmp_path / "model.safetensors")
    (state,) = (layer for layer in model.layers if layer.kind == "state")
    (after,) = (layer for layer in model.layers if layer.name == dict(state.options)["next"])
    assert after.kind == "add" and after.has_params_of(state)

    # The state may come as floats, by itself or in the structure of fn's argument.
    simulated = jq.simulate(gated, moved)(W, x)
    for y, next_state in model.step(x), model.step(x["u"], {"h": x["h"]}):
        assert_same(y.dequantize(), simulated["y"])
        assert_same(next_state["h"], simulated["next_h"])
    assert_same(model(x).dequantize(), simulated["y"])
    assert jq.report(gated, model, W, x)[-1].snr > 20


def test_nested_and_integer_state_that_later_batches_leave_out():
    def fn(w, x):
        (h, c), count = x["cell"], x["count"]
        c = 0.5 * c + x["u"] @ w["in"]
        return {
            "cell": (jnp.tanh(c) + h / 4, c),
            "count": count + 1,
            "a": h,
            "b": c * count[:, None],
        }

    frames, first = streams(gated, 0, 16)
    x = {"u": frames[0], "cell": (first, first), "count": np.zeros(16, np.int32)}
    batches = [x, *({"u": u} for u in frames[1:8])]
    scales = jq.calibrate(
        fn, W, batches, recipe=jq.Recipe(state={"cell": "cell", "count": "count"}), progress=False
    )
    model, state = jq.convert(fn, scales, W, x), None
    for u in frames[:8]:
        result, state = model.step(u, state)
        expected = fn(W, x | {"u": u})
        x |= {key: expected[key] for key in ("cell", "count")}
    assert (list(state), result.keys()) == (["cell/0", "cell/1", "count"], ["a", "b"])
    assert_same(state["count"], x["count"])
    assert decibels(reals(result["b"]), expected["b"]) > 20


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"g": "next_h"},
            r"state must name an input of fn, which has the keys \['h', 'u'\], got 'g'",
        ),
        ({"h": "next"}, r"state must name a result of fn.*\['next_h', 'y'\], got 'next'"),
        ({"h": "y"}, r"result 'y' must have the types and the shapes of the state 'h'.*16.*got.*3"),
        ("h", "state must map the key of an input to the key of a result"),
    ],
)
def test_state_that_does_not_fit(state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrated(plain, jq.Recipe(state=state))


def test_batches_that_are_not_the_same_streams():
    frames, first = streams(plain, 0, 4)
    batches = [{"u": frames[0], "h": first}, {"u": frames[1, :3], "h": first[:3]}]
    with pytest.raises(ValueError, match=r"next time step of the same streams, so batch 1.*4, 6"):
        jq.calibrate(plain, W, batches, recipe=RECIPE, progress=False)


@pytest.mark.parametrize(("fn", "length"), [(plain, 1), (leaky, 20)])
def test_too_few_time_steps(fn, length):
    frames, first = streams(fn, 0, 4)
    recipe = jq.Recipe(state=RECIPE.state, activations=16)
    with pytest.warns(UserWarning, match=f"the state 'h' will be clipped.*in {length} time steps"):
        jq.calibrate(fn, W, [{"u": u, "h": first} for u in frames[:length]], recipe=recipe)


def test_an_input_without_the_state():
    x = {"u": normal(4, 6)}
    with pytest.raises(ValueError, match="the first batch must have the state.*the key 'h'"):
        jq.calibrate(plain, W, [x], recipe=RECIPE)
    with pytest.raises(ValueError, match="example_x must have the state.*the key 'h'"):
        jq.convert(plain, calibrated(plain), W, x)


class Cell(NamedTuple):
    h: jax.Array
    c: jax.Array


@pytest.mark.parametrize("is_tuple", [False, True])
def test_nested_state_is_paired_by_its_keys(is_tuple, tmp_path):
    def fn(w, x):
        u, cell = x if is_tuple else (x["in"]["u"], x["in"]["cell"])
        h = jnp.tanh(u @ w["in"] + cell["h"] @ w["new"] / 2)
        return (c := 0.5 * cell["c"] + h) @ w["out"], Cell(h, c)

    def given(u, cell):
        return (u, cell) if is_tuple else {"in": {"u": u, "cell": cell}}

    frames, first = streams(gated, 0, 16)
    cell, recipe = {"h": first, "c": first}, jq.Recipe(state={1 if is_tuple else "in/cell": 1})
    batches = [given(u, cell) for u in frames]
    model = jq.convert(fn, jq.calibrate(fn, W, batches, recipe=recipe), W, batches[0])
    state = None
    for u in frames[:10]:
        from_floats, (y, state) = model(given(u, cell)), model.step(u, state)
        expected, cell = fn(W, given(u, cell))
        cell = cell._asdict()
    assert min(decibels(reals(own), expected) for own in (y, from_floats)) > 20
    names = [y.name for y in Saved(model, tmp_path).graph.output]
    assert names == ["output_0", "output_1/c", "output_1/h"]

    with pytest.raises(ValueError, match=r"the keys of the state.*\['c', 'h'\], got \['0', '1'\]"):
        jq.calibrate(lambda w, x: (fn(w, x)[0], tuple(fn(w, x)[1])), W, batches, recipe=recipe)


@pytest.mark.parametrize("silence", [0, 300])
def test_silent_streams_and_steps_do_not_stand_for_the_rest(silence, monkeypatch):
    monkeypatch.setattr(jq._convert.calibration.rollout, "_MAX_EXAMPLES", 256 if silence else 512)
    frames, first = streams(leaky, 0, 8)
    frames = np.pad(frames * (np.arange(8) > 0)[:, None], [(silence, silence), (0, 0), (0, 0)])
    batches = [{"u": u, "h": first} for u in frames]
    model = jq.convert(leaky, jq.calibrate(leaky, W, batches, recipe=RECIPE), W, batches[0])
    assert decibels(stepped(model, frames), rollout(leaky, frames, first)) > 20


def test_a_first_state_other_than_zeros():
    frames, first = streams(plain, 0, 4)
    with pytest.warns(UserWarning, match="the state 'h' starts from zeros in a Model"):
        jq.calibrate(plain, W, [{"u": u, "h": first + 0.5} for u in frames], recipe=RECIPE)
