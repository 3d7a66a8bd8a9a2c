"""The transformers of the examples at batch 1, beside float32 and their files in LiteRT."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks.peers import lite_rt, saved
from benchmarks.timing import FLOAT, OURS, Contenders, Row, jitted

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import dinov2
import distilbert
from pretrained import download


def contenders(fn: Any, weights: Any, x: Any, recipe: jq.Recipe) -> Contenders:
    model = jq.convert(
        fn, jq.calibrate(fn, weights, [x], recipe=recipe, progress=False), weights, x
    )
    pairs = zip(jax.tree.leaves(x), model.inputs, strict=True)
    given = [np.asarray(jq.quantize(a, y.params).values if y.params else a) for a, y in pairs]
    return {
        OURS: jitted(lambda *xs: model(*xs).values, *given),
        FLOAT: jitted(fn, weights, x),
        "LiteRT": lite_rt(saved(model), *given),
    }


def of_text(length: int) -> Contenders:
    x = jax.tree.map(lambda a: a[:1], distilbert.reviews(length)[0])
    return contenders(
        distilbert.distilbert, download(distilbert.MODEL, "distilbert."), x, distilbert.RECIPE
    )


def of_an_image() -> Contenders:
    weights, x = dinov2.for_224_pixels(download(dinov2.MODEL, "")), dinov2.photographs([])[0][:1]
    return contenders(dinov2.dinov2, weights, x, dinov2.RECIPE)


def rows() -> Iterator[Row]:
    for length in 16, 32, 128:
        yield Row(
            "DistilBERT",
            f"{length} tokens",
            functools.partial(of_text, length),
            checks_results=False,
        )
    yield Row("DINOv2, small", "224×224", of_an_image, checks_results=False)
