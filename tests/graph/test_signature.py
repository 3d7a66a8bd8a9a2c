"""A Model takes the structure of fn's argument, and its results answer to fn's keys."""

import collections
import pickle
import types
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from networks import calibrate, decibels, normal
from samples import assert_same

import jaxquant as jq

A, B, C = (normal(5, 4, seed=seed) for seed in range(3))


class Pair(NamedTuple):
    right: Any
    left: Any


def converted(fn, x):
    return jq.convert(fn, calibrate(fn, (), x), (), x)


@pytest.fixture(scope="module")
def difference():
    return converted(lambda _, x: x["left"] - x["right"], {"left": A, "right": B})


def test_inputs_are_matched_by_key(difference, tmp_path):
    expected = difference(A, B)
    assert decibels(expected.dequantize(), A - B) > 30
    jq.tflite.save(difference, tmp_path / "model.tflite")
    for model in difference, jq.tflite.load(tmp_path / "model.tflite"):
        for x in (
            collections.OrderedDict(right=B, left=A),
            types.MappingProxyType({"right": B, "left": A}),
            {"right": B.tolist(), "left": jq.quantize(A, model.inputs[0].params), "mask": None},
            {"input/right": B, "input/left": A},
            Pair(B, A),
            (A, B),
            [A.tolist(), B.tolist()],
        ):
            assert_same(model(x).values, expected.values)
    swapped = collections.OrderedDict(right=B, left=A)
    assert_same(jax.jit(jax.vmap(difference))(swapped).values, expected.values)


@pytest.mark.parametrize(
    "x",
    [
        {"left": A, "rihgt": B},
        {"left": A},
        {"left": A, "right": B, "third": C},
        {"left": A, "right": {"inner": B}},
        collections.namedtuple("Other", "a b")(A, B),
    ],
    ids=["misspelt", "missing", "extra", "deeper", "other fields"],
)
def test_a_wrong_key_lists_the_right_ones(difference, x):
    with pytest.raises(ValueError, match=r"must have the keys \['left', 'right'\], got \["):
        difference(x)


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b: {"only": a},
        lambda a, b: (a,),
        lambda a, b: {"outer": {"z": a, "inner": [b]}},
        lambda a, b: (a, {"mask": b}),
        lambda a, b: {"input": a, "a/b#": b},
        lambda a, b: collections.OrderedDict([(1, a), (0, b)]),
        Pair,
    ],
    ids=["one key", "one item", "nested", "mixed", "odd names", "numbers", "named tuple"],
)
def test_a_call_takes_what_convert_took(nest):
    def fn(_, x):
        first, *others = jax.tree.leaves(x)
        return jax.nn.relu(first - others[0] if others else first)

    x = nest(A, B)
    model = converted(fn, x)
    assert decibels(model(x).dequantize(), fn((), x)) > 30
    assert_same(model(*jax.tree.leaves(x)).values, model(x).values)


def test_results_answer_to_keys(tmp_path):
    def fn(_, x):
        return {"scores": jax.nn.sigmoid(x), "more": {"b": [x + x], "a": jax.nn.relu(x)}}

    model = converted(fn, A)
    jq.save(model, tmp_path / "model.safetensors")
    with jq.use_backend("jnp"):
        exported = jax.export.export(jax.jit(lambda m, x: m(x)))(model, A).serialize()
    for results in (
        model(A),
        jax.jit(jax.vmap(model))(A),
        jq.load(tmp_path / "model.safetensors")(A),
        pickle.loads(pickle.dumps(model(A))),
        jax.export.deserialize(exported).call(model, A),
    ):
        assert isinstance(results, tuple)
        for found, expected in zip(results, jax.tree.leaves(fn((), A)), strict=True):
            assert decibels(found.dequantize(), expected) > 30
        assert results["scores"] is results.scores is results[2]
        assert results["more"]["a"] is results[0]
        assert results["more"]["b"][0] is results[1]
    with pytest.raises(KeyError, match=r"one of \['more', 'scores'\], got 'score'"):
        model(A)["score"]


def test_results_without_keys_are_as_plain_as_can_be():
    assert type(converted(lambda _, x: [x + x, jax.nn.relu(x)], A)(A)) is tuple
    assert type(converted(lambda _, x: {"only": x + x}, A)(A)) is jq.QArray


def test_jit_tells_models_apart_by_their_keys():
    def model_with(*keys):
        return converted(lambda _, x: dict(zip(keys, (x + x, jax.nn.relu(x)), strict=True)), A)

    pick = jax.jit(lambda model, x: model(x)["b"].dequantize())
    assert decibels(pick(model_with("a", "b"), A), np.maximum(A, 0)) > 30
    assert decibels(pick(model_with("b", "c"), A), 2 * A) > 30
