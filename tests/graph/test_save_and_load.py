import collections
import json
import os
import pickle

import format_1
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from networks import calibrate, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if hasattr(b, "tobytes"):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        else:
            assert repr(a) == repr(b)


def test_every_type_of_ours(path):
    things = pickle.loads((format_1.FOLDER / "things.pickle").read_bytes())
    jq.save(things, str(path))
    assert_same_tree(loaded := jq.load(path), things)
    assert list(loaded["scales"]) == list(things["scales"])
    assert loaded["narrow_scales"]["stem/weights"].qtype.bits == 4
    for stored in path.read_bytes(), pickle.dumps(things):
        assert b"_graph" not in stored
        assert b"_convert" not in stored


def test_arrays_and_containers(path):
    dtypes = [bool, np.uint16, np.float16, jnp.bfloat16, jnp.int4, jnp.float8_e4m3fn, np.complex64]
    tree = {
        "jax": [jnp.asarray(np.arange(6).reshape(2, 3).astype(dtype)) for dtype in dtypes],
        "numpy": (np.arange(6.0).reshape(2, 3).T[::-1], np.int64(2**40), np.zeros((0, 3))),
        "scalars": [None, True, 2**70, 0.1, -np.inf, np.nan, "é\ud800", np.array(1, jnp.bfloat16)],
        "keys": collections.OrderedDict([(2, {}), ((1, "a"), ()), ("__metadata__", [])]),
        "a/b": np.ones(1),
        "a": {"b": np.zeros(1), "type": "tuple"},
    }
    jq.save(tree, path)
    assert_same_tree(jq.load(path), tree)
    assert_same(safetensors.numpy.load_file(path)["tree/numpy/0"], tree["numpy"][0])
    jq.save([jax.random.key(7), np.arange(3, dtype=">i4")], path)
    key, big_endian = jq.load(path)
    assert (key == jax.random.key(7), big_endian.tolist()) == (True, [0, 1, 2])


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [print]}, "tree/a/0 must be a plain dict.*got builtin_function"),
        (np.array(["text"]), "array of numbers"),
        (collections.namedtuple("State", "count")(1), "got State"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(tree, message, path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=message):
        jq.save(tree, path)
    with pytest.raises(TypeError, match="save outside jit"):
        jax.jit(lambda x: jq.save(x, path))(1)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.fixture(scope="module")
def model():
    weights, x = mlp_weights(), normal(4, 12)
    return jq.convert(mlp, calibrate(mlp, weights, x), weights, x)


@pytest.mark.parametrize("save", [jq.save, jq.tflite.save])
def test_a_read_only_file_is_kept(save, model, path):
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only.*tree.safetensors"):
        save(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("save", [jq.save, jq.tflite.save])
@pytest.mark.parametrize(
    "name", ["missing/model", "file/model", "folder", "loop", pytest.param("x" * 300, id="long")]
)
def test_an_error_names_the_path_that_was_given(save, name, model, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        save(model, tmp_path / name)
    assert (caught.value.filename, caught.value.filename2) == (str(tmp_path / name), None)
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["file", "folder", "loop"]


@pytest.mark.parametrize("save", [jq.save, jq.tflite.save])
def test_a_file_keeps_its_permissions_and_its_link(save, model, path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save(model, link)
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert path.stat().st_size > 500
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="regular file"):
        save(model, pipe)


def test_a_damaged_file_is_refused_or_gives_the_same(path):
    tree = {"scales": jq.QParams([0.5, 0.25], axis=0), "w": jnp.ones(2, jnp.bfloat16)}
    jq.save(tree, path)
    whole = path.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in (1, 4, 128)
    )
    for data in [*flipped, *(whole[:end] for end in range(0, len(whole), 7)), whole + b"\0"]:
        path.write_bytes(data)
        try:
            loaded = jq.load(path)
        except ValueError as error:
            assert str(error).startswith("cannot load")
        else:
            assert_same_tree(loaded, tree)


def test_other_files(path):
    safetensors.numpy.save_file({}, path, {"jaxquant": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="version 1, got 2; a newer jaxquant"):
        jq.load(path)
    safetensors.numpy.save_file({"w": np.ones(3)}, path)
    with pytest.raises(ValueError, match="not from jaxquant.save"):
        jq.load(path)
    with pytest.raises(FileNotFoundError):
        jq.load(path.with_name("missing"))
