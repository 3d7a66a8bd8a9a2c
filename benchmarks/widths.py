"""Layers of 16-bit codes beside those of 8, and a transposed convolution beside XNNPACK's."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks.peers import lite_rt, saved
from benchmarks.timing import FLOAT, OURS, Contenders, Row, jitted

# The shapes of the input and of the weights.
LAYERS = {
    "matmul 1×4096×4096": ((1, 4096), (4096, 4096)),
    "matmul 128×768×3072": ((128, 768), (768, 3072)),
    "conv 3×3, 56×56×64 to 64": ((1, 56, 56, 64), (3, 3, 64, 64)),
    "pointwise, 14×14×384 to 96": ((1, 14, 14, 384), (1, 1, 384, 96)),
    "pointwise, 112×112×16 to 96": ((1, 112, 112, 16), (1, 1, 16, 96)),
    "depthwise 3×3, 56×56×128": ((1, 56, 56, 128), (3, 3, 1, 128)),
}


def in_both_widths(x_shape: tuple, w_shape: tuple) -> Contenders:
    rng, groups = np.random.default_rng(0), x_shape[-1] // w_shape[-2]
    w = jq.ops.pack(jq.quantize_dynamic(rng.normal(size=w_shape), jq.QSYMM8, axis=-1), groups)
    operator = jq.ops.matmul if len(w_shape) == 2 else functools.partial(jq.ops.conv, groups=groups)

    def contender(qtype: jq.QType) -> Any:
        x, bias = (
            jq.quantize_dynamic(rng.normal(size=x_shape), qtype),
            np.ones(w_shape[-1], np.int32),
        )
        to = jq.QParams(x.scale.item() * math.prod(w_shape[:-1]) ** 0.5, 0, qtype)
        return jitted(
            lambda x, w, bias, to: operator(x, w, bias=bias, to=to).values, x, w, bias, to
        )

    return {OURS: contender(jq.QSYMM16), "8 bits": contender(jq.QASYMM8_SIGNED)}


def transposed(window: int) -> Contenders:
    def fn(w: Any, x: jax.Array) -> jax.Array:
        return jax.lax.conv_transpose(x, w, (2, 2), "SAME")

    rng = np.random.default_rng(0)
    w, x = (
        np.float32(rng.normal(size=shape)) for shape in ((window, window, 64, 32), (1, 56, 56, 64))
    )
    model = jq.convert(fn, jq.calibrate(fn, w, [x], progress=False), w, x, target="xnnpack")
    codes = np.asarray(jq.quantize(x, model.inputs[0].params).values)
    return {
        OURS: jitted(lambda x: model(x).values, codes),
        FLOAT: jitted(functools.partial(fn, w), x),
        "LiteRT": lite_rt(saved(model), codes),
    }


def rows() -> Iterator[Row]:
    for name, shapes in LAYERS.items():
        yield Row("16 bits", name, functools.partial(in_both_widths, *shapes), checks_results=False)
    for window in 2, 3, 4:
        case = f"{window}×{window}, stride 2, 56×56×64 to 32"
        yield Row("conv_transpose", case, functools.partial(transposed, window))
