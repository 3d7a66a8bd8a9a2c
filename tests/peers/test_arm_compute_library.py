"""Arm Compute Library 20.08 as the oracle. `.ci/arm` runs this under qemu.

docs/operators.md gives the cause of each difference of more than one step.
"""

import functools

import acl
import jax
import numpy as np
import pytest
from lstms import float_weights, integer_lstm
from samples import assert_same, random_qarray, reals

import jaxquant as jq
from jaxquant import ops

pytestmark = pytest.mark.acl


@pytest.mark.parametrize("qtype", [jq.QASYMM8, jq.QASYMM8_SIGNED, jq.QSYMM16], ids=repr)
def test_output_stage(backend, qtype):
    rng = np.random.default_rng(0)
    # ACL wraps where we saturate, so the sums stay small. It shifts left only for 16-bit results.
    for shift in range(-3 if qtype.bits == 16 else 0, 15):
        for multiplier in (2**30, *rng.integers(2**30, 2**31, 3)):
            reach = 2 ** (qtype.bits + shift)
            acc = rng.integers(-reach, reach, (20, 131), np.int32)
            bias = rng.integers(-999, 999, 131, np.int32)
            zero_point = 0 if qtype.symmetric else rng.integers(qtype.qmin, qtype.qmax)
            margin = rng.choice([0, 30])
            low, high = qtype.qmin + margin, qtype.qmax - margin
            options = {"bias": bias, "zero_point": zero_point, "min": low, "max": high}
            ours = jq.output_stage(acc, multiplier, shift, qtype=qtype, **options)
            like = jq.QArray(ours, jq.QParams(1, 0, qtype))
            (theirs,) = acl.run(
                "output_stage", [acc, bias], [like], multiplier, shift, zero_point, low, high
            )
            assert_same(ours, theirs)


def operands(qtype, *shapes):
    rng, middle = np.random.default_rng(0), (qtype.qmin + qtype.qmax + 1) // 2
    step, shift = 2.0 ** (8 - qtype.bits), not qtype.symmetric
    params = [
        jq.QParams(s * step, middle + z * shift, qtype)
        for s, z in [(0.043, 9), (0.031, -20), (0.057, 4)]
    ]
    qs = [
        jq.QArray(random_qarray(rng, qtype, shape).values, p)
        for shape, p in zip(shapes, params, strict=False)
    ]
    return *qs, params[-1]


def steps_from_acl(ours, name, inputs, *options):
    (theirs,) = acl.run(name, inputs, [ours], *options)
    return abs(np.int64(getattr(ours, "values", ours)) - theirs).max()


BYTES = (jq.QASYMM8, jq.QASYMM8_SIGNED)
both_types = pytest.mark.parametrize("qtype", BYTES, ids=repr)


@pytest.mark.parametrize(
    ("name", "qtype"),
    [(name, qtype) for name in ("add", "subtract", "multiply") for qtype in (*BYTES, jq.QSYMM16)]
    + [
        (name, qtype)
        for name in ("minimum", "maximum", "squared_difference", "prelu")
        for qtype in BYTES
    ],
    ids=str,
)
def test_binary(backend, name, qtype):
    a, b, to = operands(qtype, (256, 256), (256, 256))
    options = {"scale": 0.25} if name == "multiply" else {}
    assert steps_from_acl(getattr(ops, name)(a, b, to=to, **options), name, [a, b], 0.25) <= 1


def test_the_operators_without_kernels(backend):
    a, b, to = operands(jq.QASYMM8, (9, 40), (9, 40))
    names = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
    for index, ours in enumerate(
        jax.jit(lambda a, b: [getattr(ops, n)(a, b) for n in names])(a, b)
    ):
        assert steps_from_acl(np.asarray(ours) * np.uint8(255), "compare", [a, b], index) == 0
    (cube, _), axes = operands(jq.QASYMM8, (3, 4, 5)), np.uint32([0])
    assert steps_from_acl(ops.pad(a, (1, 2)), "pad", [a]) == 0
    assert steps_from_acl(ops.flip(a, 1), "flip", [a, axes]) == 0
    assert steps_from_acl(ops.transpose(cube, (1, 2, 0)), "transpose", [cube]) == 0
    assert steps_from_acl(ops.reshape(a, (20, 18)), "reshape", [a]) == 0
    assert steps_from_acl(a[2:7:2, 1:9:3], "slice", [a]) == 0
    assert steps_from_acl(ops.concatenate([a, b], to=to, axis=1), "concatenate", [a, b], 0) <= 1


# Ours, and ACL's function and its two constants.
ACTIVATIONS = {
    "logistic": (lambda q, to: ops.sigmoid(q), 0, 0, 0),
    "tanh": (lambda q, to: ops.tanh(q), 1, 1, 1),
    "relu": (ops.relu, 2, 0, 0),
    "bounded": (functools.partial(ops.clip, min=0, max=3), 3, 3, 0),
    "two bounds": (functools.partial(ops.clip, min=-1, max=2), 4, 2, -1),
    "hard swish": (ops.hard_swish, 13, 0, 0),
}


@pytest.mark.parametrize(
    ("name", "qtype"),
    [(name, BYTES[i % 2]) for i, name in enumerate(ACTIVATIONS)]
    + [("logistic", jq.QSYMM16), ("tanh", jq.QSYMM16)],
    ids=str,
)
def test_activation(backend, name, qtype):
    (q, to), (function, *options) = operands(qtype, (16, 256)), ACTIVATIONS[name]
    assert (
        steps_from_acl(function(jq.requantize(q, q.params), to=to), "activation", [q], *options)
        <= 1
    )


@both_types
def test_softmax(backend, qtype):
    q, _ = operands(qtype, (50, 21))
    assert steps_from_acl(ops.softmax(q, beta=1.5), "softmax", [q], 1.5) <= 1


@both_types
def test_log_softmax_is_wrong_in_acl(backend, qtype):
    q, _ = operands(qtype, (50, 21))
    ours = ops.log_softmax(q)
    (theirs,) = acl.run("log_softmax", [q], [ours], 1)
    assert abs(np.exp(reals(ours)).sum(1) - 1).max() < 0.04
    assert abs(np.exp(reals(jq.QArray(theirs, ours.params))).sum(1) - 1).min() > 0.9


@pytest.mark.parametrize(("is_average", "excludes_padding"), [(0, 1), (1, 1), (1, 0)])
def test_pool(backend, is_average, excludes_padding):
    q, to = operands(jq.QASYMM8, (2, 9, 11, 21))
    if not excludes_padding:  # ACL pads with the code 0
        q = jq.QArray(q.values, jq.QParams(0.03, 0, q.qtype))
    pool = (
        functools.partial(ops.avg_pool, count_include_pad=not excludes_padding)
        if is_average
        else ops.max_pool
    )
    ours = pool(q, 3, to=to, strides=2, padding=1)
    assert steps_from_acl(ours, "pool", [q], is_average, excludes_padding) <= 1


@pytest.mark.parametrize("name", ["argmax", "argmin", "mean", "prod", "sum", "min", "max"])
def test_reduction(backend, name):
    q, _ = operands(jq.QASYMM8_SIGNED, (3, 48))
    index = ["argmax", "argmin", "mean", "prod", None, "sum", "min", "max"].index(name)
    options = {"to": q.params} if name in ("sum", "prod") else {}
    ours = getattr(ops, name)(jq.requantize(q, q.params), 0, keepdims=True, **options)
    assert steps_from_acl(ours, "reduce", [q], 1, index) <= ("arg" not in name)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize(("corners", "half"), [(False, False), (True, False), (False, True)])
def test_resize(backend, method, corners, half):
    q, _ = operands(jq.QASYMM8, (1, 7, 10, 5))
    ours = ops.resize(
        jq.requantize(q, q.params), (12, 8), method, align_corners=corners, half_pixel_centers=half
    )
    assert steps_from_acl(ours, "resize", [q], method == "bilinear", corners, half) <= 1


@pytest.mark.parametrize("name", ["matmul", "conv", "depthwise"])
def test_layer(backend, name):
    shapes = {
        "matmul": [(9, 40), (40, 24)],
        "conv": [(1, 7, 8, 5), (3, 3, 5, 24)],
        "depthwise": [(1, 7, 8, 24), (3, 3, 1, 24)],
    }
    x, w, _ = operands(jq.QASYMM8, *shapes[name])
    options = {
        "to": jq.QParams(0.9, 120, jq.QASYMM8),
        "bias": np.arange(-1200, 1200, 100, np.int32),
    }
    ours = (
        ops.matmul(x, w, **options)
        if name == "matmul"
        else ops.conv(x, w, groups=24 if name == "depthwise" else 1, **options)
    )
    codes = np.squeeze(w.values, 2) if name == "depthwise" else np.moveaxis(w.values, -1, 0)
    assert steps_from_acl(ours, name, [x, jq.QArray(codes, w.params), options["bias"]]) <= 1


@pytest.mark.parametrize("variant", ["peephole", "everything"])
def test_lstm(backend, variant):
    weights, xs = float_weights(variant)
    # ACL needs no clip, no zero point, a cell state within 1, and no bias without normalization.
    weights = {name: value for name, value in weights.items() if "clip" not in name}
    weights["bias"] *= "norm_weights" in weights
    lstm = integer_lstm(**weights, zero_point=0)
    gates, units = lstm.bias.shape

    def by_gate(rows):
        return [None] * (4 - gates) + list(rows) if rows is not None else [None] * 4

    def matrices(packed, count):
        w = packed.unpack()
        parts = zip(*(np.split(np.asarray(a), count, 1) for a in (w.values, w.scale)), strict=True)
        return [jq.QArray(codes.T, jq.QParams(scale[0, 0], 0, jq.QSYMM8)) for codes, scale in parts]

    def vectors(q):
        rows = zip(np.asarray(q.values), np.asarray(q.scale), strict=True) if q else None
        return by_gate(rows and [jq.QArray(c, jq.QParams(s[0], 0, jq.QSYMM16)) for c, s in rows])

    rng, peephole = np.random.default_rng(1), vectors(lstm.peephole)
    x = jq.QArray(rng.integers(-128, 128, xs[:, 0].shape), lstm.input)
    output = jq.QArray(
        rng.integers(-99, 99, (len(xs), lstm.recurrent_weights.shape[0])), lstm.output
    )
    cell = jq.QArray(
        rng.integers(-2000, 2000, (len(xs), units)), jq.QParams(lstm.cell_scale, 0, jq.QSYMM16)
    )
    ours = lstm.step(x, (output, cell))
    inputs = [
        x,
        *by_gate(matrices(lstm.input_weights, gates)),
        *by_gate(matrices(lstm.recurrent_weights, gates)),
    ]
    inputs += [
        *by_gate(np.asarray(lstm.bias)),
        *vectors(lstm.norm_weights),
        *peephole[:2],
        peephole[3],
    ]
    inputs += [
        lstm.projection and matrices(lstm.projection, 1)[0],
        lstm.projection_bias,
        cell,
        output,
    ]
    scales = [2.0**-12] * (4 - gates) + np.asarray(lstm.gate_scales).tolist()
    options = (*scales, lstm.hidden.zero_point, lstm.hidden.scale)
    theirs = acl.run("lstm", inputs, [ours[1], ours[0], ours[0]], *options)
    assert abs(np.int32(ours[0].values) - theirs[1]).max() <= 1
    assert abs(np.int32(ours[1].values) - theirs[0]).max() <= 2  # its activations are floats
