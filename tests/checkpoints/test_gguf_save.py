"""`jq.gguf.save`, and the recipes that name GGUF's types, against the `gguf` package."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf_files import EXACT_TYPES, decoded, kind_of, random_blocks, read, write
from packed_functions import normal
from samples import assert_same

import jaxquant as jq

GRIDS = ["Q4_0", "Q4_1", "Q8_0"]
W, X = normal(40, 128), normal(6, 128)


def linear(w, x):
    return x @ w.T


def saved(folder, w):
    """Returns the type that a tensor gets, and checks that it has kept its values."""
    jq.gguf.save({"w": w}, folder / "saved.gguf")
    kind, floats = read(folder / "saved.gguf")["w"]
    np.testing.assert_array_equal(floats, jq.dequantize_weights(w), strict=True)
    return kind


def test_a_loaded_file_is_written_again_byte_for_byte(tmp_path):
    tensors = {name: (name, random_blocks(name, 2, 19, 512)) for name in EXACT_TYPES}
    tensors |= {"one": ("Q5_1", random_blocks("Q5_1", 3, 32)), "half": np.ones((2, 3), np.float16)}
    tensors["half of it"] = "BF16", np.ones((2, 3), jnp.bfloat16).view(np.uint8)
    first = write(tmp_path / "a.gguf", tensors, lambda writer: writer.add_block_count(1))
    found, metadata = jq.gguf.load(first)
    jq.gguf.save(found, tmp_path / "b.gguf", metadata=metadata)
    assert (tmp_path / "b.gguf").read_bytes() == first.read_bytes()


@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_is_saved_as_it_is_and_beats_the_package_s_rounding(tmp_path, name):
    small = jq.quantize_weights(linear, W, X, recipe=jq.Recipe(weights=name.lower()))
    assert saved(tmp_path, small) == name
    theirs = decoded(name, gguf.quantize(np.asarray(W), kind_of(name)))
    assert np.square(jq.dequantize_weights(small) - W).sum() < np.square(theirs - W).sum()


@pytest.mark.parametrize("name", GRIDS)
def test_blocks_of_zeros_of_one_number_and_of_tiny_numbers(tmp_path, name):
    w = np.array(W)
    w[0], w[1], w[2], w[3] = 0, 0.75, w[2] * 1e-9, w[3] + 1000
    small = jq.quantize_weights(linear, w, X, recipe=jq.Recipe(weights=name))
    assert saved(tmp_path, small) == name
    floats = np.asarray(jq.dequantize_weights(small))
    assert not floats[0].any()
    # That is the rounding of float16 parameters, and their least step.
    np.testing.assert_allclose(floats[1:4], w[1:4], rtol=2e-3, atol=1e-7)
    with pytest.raises(ValueError, match="finite in float16"):
        jq.quantize_weights(linear, w * 100, X, recipe=jq.Recipe(weights=name))


@pytest.mark.parametrize("name", GRIDS)
def test_batches_lower_the_error_on_other_data(tmp_path, name):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(128, 128)) * 0.9 ** np.arange(128)[:, None]
    seen, unseen = np.float32(rng.normal(size=(2, 600, 128)) @ mixing)
    options = {"recipe": jq.Recipe(weights=name)}
    both = [jq.quantize_weights(linear, W, X, batches=x, **options) for x in (None, [(seen,)])]
    plain, better = (np.square(linear(jq.dequantize_weights(w) - W, unseen)).sum() for w in both)
    assert better < plain / 2 and saved(tmp_path, both[1]) == name


@pytest.mark.parametrize("name", GRIDS)
def test_training_sees_the_weights_that_are_saved(tmp_path, name):
    def loss(w, x):
        return jnp.square(linear(w, x)).sum()

    recipe = jq.Recipe(weights=name)
    value, gradient = jax.jit(jax.value_and_grad(jq.dynamic(loss, recipe=recipe)))(W, X)
    jq.gguf.save({"w": jq.quantize_weights(loss, W, X, recipe=recipe)}, tmp_path / "a.gguf")
    w = jq.gguf.load(tmp_path / "a.gguf")[0]["w"]
    assert_same(value, jax.jit(jq.dynamic(loss))(w, X))
    # The two differ in the order of float32 sums.
    np.testing.assert_allclose(
        gradient, 2 * jq.dynamic(linear)(w, X).T @ X, atol=1e-5 * abs(gradient).max()
    )


def test_a_table_gets_8_bits_and_a_stack_keeps_its_axes(tmp_path):
    def fn(w, ids):
        return jax.lax.scan(lambda x, own: (x @ own.T, None), w["table"][ids], w["layers"])[0]

    weights = {"table": normal(300, 64), "layers": normal(3, 64, 64)}
    small = jq.quantize_weights(fn, weights, np.int32([1]), recipe=jq.Recipe(weights="Q4_1"))
    assert {name: saved(tmp_path, w) for name, w in small.items()} == {
        "table": "Q8_0",
        "layers": "Q4_1",
    }


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"weights": 4, "block_size": 32}, "Q4_1"),
        ({"weights": 4, "block_size": 64}, "Q4_1"),
        ({"weights": 5, "block_size": 32}, "Q5_0"),
        ({"block_size": 128}, "Q8_0"),
    ],
)
def test_our_own_blocks_get_the_smallest_type_that_holds_them(tmp_path, options, kind):
    assert saved(tmp_path, jq.quantize_weights(linear, W, X, recipe=jq.Recipe(**options))) == kind


@pytest.mark.parametrize(("depth", "recipe"), [(128, None), (100, jq.Recipe(weights="Q4_0"))])
def test_what_no_type_holds_becomes_float32(tmp_path, depth, recipe):
    small = jq.quantize_weights(linear, W[:, :depth], X[:, :depth], recipe=recipe)
    with pytest.warns(UserWarning, match="'w', so they are written as float32"):
        assert saved(tmp_path, small) == "F32"


def test_arrays_and_metadata_as_users_bring_them(tmp_path):
    tensors = {"list": [[1.0, 2.0]], "wide": np.eye(3)[:2].T, "gain": jnp.ones(2, jnp.bfloat16)}
    metadata = {
        "general.architecture": "llama",
        "n": 3,
        "minus": -3,
        "x": 0.5,
        "ids": (1, 2),
        "none": [],
        "short": np.int16([4]),
    }
    jq.gguf.save(tensors, path := tmp_path / "a.gguf", metadata=metadata)
    np.testing.assert_equal(
        read(path), {name: ("F32", np.float32(x)) for name, x in tensors.items()}
    )
    fields = list(gguf.GGUFReader(path).fields.values())[4:]
    assert {x.name: (x.types[-1].name, x.contents()) for x in fields} == {
        "n": ("UINT32", 3),
        "minus": ("INT32", -3),
        "x": ("FLOAT32", 0.5),
        "ids": ("INT32", [1, 2]),
        "short": ("INT16", [4]),
    }


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ([W], None, "tensors must be a dict"),
        ({"a": {"b": W}}, None, "tensors\\['a'\\] must be a single tensor, got a dict"),
        ({"a" * 64: W}, None, "at most 63 bytes"),
        ({"a": np.ones((1,) * 5)}, None, "1 to 4 axes"),
        ({"a": W}, {"k": None}, "metadata\\['k'\\] must be a string"),
        ({"a": W}, {"k": [1, "a"]}, "metadata\\['k'\\] must be a string"),
        ({"a": W}, {"general.alignment": 3}, "power of two"),
        (None, None, "packed along its last axis.* Transpose or reshape"),
    ],
)
def test_bad_arguments_leave_the_file_as_it_was(tmp_path, tensors, metadata, message):
    (path := tmp_path / "a.gguf").write_text("old")
    tensors = tensors or {
        "a": jq.quantize_weights(lambda w, x: x @ w, W.T, X, recipe=jq.Recipe(weights="Q4_0"))
    }
    with pytest.raises((TypeError, ValueError), match=message):
        jq.gguf.save(tensors, path, metadata=metadata)
    assert [own.read_text() for own in tmp_path.iterdir()] == ["old"]


def test_recipes_as_users_write_them():
    assert jq.Recipe(weights=kind_of("Q4_1")) == jq.Recipe(weights="Q4_1")
    recipe = jq.Recipe(weights=4, block_size=64, overrides={"w": {"weights": "Q8_0"}})
    small = jq.quantize_weights(lambda w: X @ w["w"].T, {"w": W}, recipe=recipe)
    assert (small["w"].qtype.bits, small["w"].block_size) == (8, 32)


def test_recipes_that_are_refused():
    with pytest.raises(ValueError, match="one of 'Q4_0', 'Q4_1', 'Q8_0', got 'Q4_K'"):
        jq.Recipe(weights="Q4_K")
    with pytest.raises(ValueError, match="blocks of 32 .* got block_size=64"):
        jq.Recipe(weights="Q4_0", block_size=64)
    with pytest.raises(ValueError, match="for calibrate, weights must be a width"):
        jq.calibrate(linear, W, [X], recipe=jq.Recipe(weights="Q8_0"))
