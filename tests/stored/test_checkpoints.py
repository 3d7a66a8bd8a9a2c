"""Orbax takes types from a template. A wrong one must give the stored numbers or an error."""

import copy
import itertools

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from networks import calibrate, kernel, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [
    pytest.mark.usefixtures("lenient", "on_cpu"),
    pytest.mark.filterwarnings("ignore:quantized with these scales"),
]
W, X = mlp_weights(), normal(8, 12)
MATRIX, ROWS = kernel(64, 16), normal(3, 64)
GATE = jq.quantize_dynamic(kernel(8, 8), jq.QSYMM8)
ENDS = dict.fromkeys(["input", "output"], jq.QParams(0.01))
RECIPES = [
    {},
    {"weights": 4},
    {"weights": "uint4"},
    {"weights": 3},
    {"weights": "int8"},
    {"activations": 4},
    {"activations": "uint8"},
    {"activations": 16},
    {"outputs": "float"},
]


def product(w, x):
    return x @ w


def scales(**recipe):
    return calibrate(mlp, W, X, recipe=jq.Recipe(**recipe))


def weights(**recipe):
    return jq.quantize_weights(product, MATRIX, ROWS, recipe=jq.Recipe(**recipe))


TREES = {
    "scales": lambda: [scales(**recipe) for recipe in RECIPES],
    "models": lambda: [jq.convert(mlp, scales(**recipe), W, X) for recipe in RECIPES],
    "weights": lambda: [
        weights(weights=qtype, block_size=size)
        for qtype, size in itertools.product([8, "uint8", 4, jq.QType(4), "uint4"], [None, 32])
    ],
    "packed": lambda: [
        jq.ops.pack(jq.quantize_dynamic(MATRIX, qtype)) for qtype in (jq.QSYMM8, "int8", "uint8")
    ],
    "cells": lambda: [
        jq.ops.QLSTM([GATE] * 4, [GATE] * 4, np.zeros((4, 8), np.int32), **ENDS, cell_scale=scale)
        for scale in (2**-11, 2**-14, 2**-9)
    ],
    "arrays": lambda: [jq.quantize_dynamic(MATRIX, t) for t in ("int8", "uint8", "int4", "int16")],
}


def standard(path, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


def by_pytree(path, template):
    return ocp.PyTreeCheckpointer().restore(path, item=template)


@pytest.mark.parametrize(
    "name", [n if n == "weights" else pytest.param(n, marks=pytest.mark.thorough) for n in TREES]
)
def test_only_the_right_template_opens_a_checkpoint(name, tmp_path):
    trees = TREES[name]()
    for index, tree in enumerate(trees):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path := tmp_path / str(index), {"tree": tree})
        for other, restore in itertools.product(trees, [standard, by_pytree]):
            template = {"tree": jax.tree.map(np.zeros_like, other)}
            if other is tree:
                jax.tree.map(assert_same, restore(path, template)["tree"], tree)
            else:
                with pytest.raises((ValueError, KeyError), match="values|zero_point|input_weights"):
                    restore(path, template)


def test_a_tree_of_other_leaves_is_copied():
    empty = jax.tree.map(lambda _: False, weights(weights=4, block_size=32))
    assert jax.tree.leaves(copy.deepcopy(empty)) == [False, False]
