import pickle

import jax
import numpy as np
import orbax.checkpoint
import pytest
from jax.experimental import checkify
from networks import calibrate, mlp, mlp_weights, normal
from samples import assert_same, dumped_programs

import jaxquant as jq

X = normal(6, 12)


@pytest.fixture(scope="module")
def model():
    return jq.convert(mlp, calibrate(mlp, mlp_weights(), X), mlp_weights(), X[:4])


def test_every_kind_of_input(model):
    q, expected = jq.quantize(X, model.inputs[0].params), model(X).values
    finer = jq.QParams(q.params.scale / 2, 0, jq.QSYMM16)
    for x in (np.float64(X), X.tolist(), q, jq.requantize(q, finer), q.values):
        assert_same(model(x).values, expected)


@pytest.mark.parametrize("make", [np.ndarray.tolist, np.int64, np.uint8, jax.numpy.int32])
def test_other_integers_could_be_codes_or_numbers(model, make):
    with pytest.raises(TypeError, match=r"np.float32\(x\) for real numbers, or np.int8\(x\) for"):
        model(make(np.ones((1, 12), int)))


def test_nan_is_refused_or_reported(model):
    x = np.where(np.arange(12) == 3, np.nan, X)
    with pytest.raises(ValueError, match="the input 'input' must be free of NaN"):
        model(x)
    checked = jax.jit(checkify.checkify(model))
    assert "free of NaN" in checked(x)[0].get()
    assert checked(X)[0].get() is None


def test_every_kind_of_batch(model):
    expected = model(X).values
    assert_same(model(X[0]).values, expected[0])
    assert_same(model(X[:0]).values, expected[:0])
    assert_same(model(X.reshape(2, 3, 12)).values, expected.reshape(2, 3, 5))
    assert_same(jax.jit(jax.vmap(model))(X).dequantize(), model(X).dequantize())


def test_a_large_batch_runs_in_chunks_on_one_cpu(model, monkeypatch):
    monkeypatch.setattr("jaxquant._graph.batches._has_only_one_cpu", lambda: True)
    many = np.resize(X, (700001, 12))
    as_argument = jax.jit(lambda model, x: model(x))
    assert "while" in as_argument.lower(model, many).as_text()
    for y in as_argument(model, many), model(many):
        assert_same(y.values, np.resize(model(X).values, (700001, 5)))


def test_intermediates_and_summary(model):
    found = model.intermediates(X)
    assert {name: q.shape for name, q in found.items()} == {
        "input": (6, 12),
        "hidden": (6, 20),
        "head": (6, 5),
    }
    assert_same(found["head"].values, model(X).values)
    assert str(model).splitlines()[3].split()[:5] == [
        "head",
        "dense",
        "(4,",
        "5)",
        "QASYMM8_SIGNED",
    ]
    assert model.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def test_checkpoints_keep_their_keys(model):
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    ends = [
        "['bias']",
        "['to'].scale",
        "['to'].zero_point",
        "['w'].values",
        "['w'].scale",
        "['w'].zero_point",
    ]
    assert paths[-6:] == [f".layers[2].arrays{end}" for end in ends]


def test_it_is_stored_whole(model, tmp_path):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", model)
        restored = checkpointer.restore(tmp_path / "model", jax.tree.map(np.zeros_like, model))
    with jq.use_backend("jnp"):
        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 12"), np.float32)
        stored = jax.export.export(jax.jit(lambda m, x: m(x)))(model, any_batch).serialize()
    for y in (
        restored(X),
        pickle.loads(pickle.dumps(model))(X),
        jax.export.deserialize(stored).call(model, X),
    ):
        assert_same(y.values, model(X).values)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X[:, 1:]], r"shape \(batch, 12\), got \(6, 11\)"),
        ([X, X], r"inputs \['input'\], got 2"),
        (["image.png"], "real numbers, got str"),
    ],
)
def test_bad_input(model, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model(*inputs)


@pytest.mark.thorough
def test_convert_compiles_no_more_for_a_deeper_model(tmp_path):
    def fn(weights, x):
        for w, gain in weights:
            x = x + jax.nn.relu(x @ w * gain[None])
        return x

    def sizes_of_programs(depth, folder):
        weights = [(normal(9, 9, seed=i, spread=0.02), normal(9, seed=i)) for i in range(depth)]
        scales = calibrate(fn, weights, x := normal(16, 9))
        jax.clear_caches()
        with dumped_programs(folder):
            jq.convert(fn, scales, weights, x)
        return [len(file.read_text().splitlines()) for file in folder.iterdir()]

    few, many = (sizes_of_programs(depth, tmp_path / str(depth)) for depth in (2, 12))
    assert few
    assert sorted(few) == sorted(many)
