"""`jq.gguf.load`, against the `gguf` package."""

import struct
import subprocess
import sys

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf_files import EXACT_TYPES, decoded, loaded, random_blocks, write
from samples import assert_same

import jaxquant as jq


def floats_of(w):
    return np.asarray(jq.dequantize_weights(w))


@pytest.mark.parametrize("name", EXACT_TYPES)
def test_each_type_keeps_its_values_in_little_more_than_its_bytes(tmp_path, name):
    w, expected = loaded(tmp_path, name, 48, 512)
    assert isinstance(w, jq.ops.PackedWeights) and w.shape == (48, 512)
    np.testing.assert_array_equal(floats_of(w), expected, strict=True)
    assert (
        sum(leaf.nbytes for leaf in jax.tree.leaves(w)) <= 1.35 * random_blocks(name, 48, 512).size
    )
    if name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"):
        with pytest.raises(ValueError, match="no float offsets .* jaxquant.dequantize_weights"):
            w.unpack()
    else:
        np.testing.assert_array_equal(w.unpack().dequantize(), expected)
        assert w.unpack().scale.min() > 0


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Q5_0", (1, 32)),
        ("Q4_1", (17, 96)),
        ("Q6_K", (3, 5, 256)),
        ("Q4_0", (2, 1, 7, 64)),
        ("Q8_0", (64,)),
        ("Q4_K", (1100, 1024)),
    ],
)
def test_shapes_of_one_block_of_experts_and_of_several_pieces(tmp_path, name, shape):
    w, expected = loaded(tmp_path, name, *shape)
    assert w.shape == shape
    np.testing.assert_array_equal(floats_of(w), expected)


def test_other_types_are_held_in_8_bits_with_one_warning(tmp_path):
    blocks = {name: (name, random_blocks(name, 16, 256)) for name in ("Q2_K", "Q3_K", "IQ3_S")}
    with pytest.warns(UserWarning, match="IQ3_S, Q2_K, Q3_K, so 3 .* 8-bit blocks") as caught:
        tensors, _ = jq.gguf.load(write(tmp_path / "a.gguf", blocks))
    assert len(caught) == 1
    for name, w in tensors.items():
        expected = decoded(*blocks[name])
        # That is half a step of 8 bits, and the rounding of a float16 scale.
        assert w.qtype.bits == 8 and abs(floats_of(w) - expected).max() < abs(expected).max() / 220


def test_plain_tensors_and_metadata(tmp_path):
    arrays = {
        t: np.arange(6).reshape(2, 3).astype(t)
        for t in ("float32", "float16", "int8", "int32", "int64", "float64")
    }
    halves = np.arange(4).astype(jnp.bfloat16)

    def prepare(writer):
        writer.add_block_count(3)
        writer.add_rope_freq_base(0.5)
        writer.add_bool("flag", True)
        writer.add_token_list(["a", "é", b"\xff", ""])
        writer.add_token_types([1, -2])
        writer.add_uint64("seed", 2**63)
        writer.add_custom_alignment(64)

    path = write(tmp_path / "a.gguf", arrays | {"halves": ("BF16", halves.view(np.uint8))}, prepare)
    tensors, metadata = jq.gguf.load(str(path))
    for name, array in (arrays | {"halves": halves}).items():
        assert_same(tensors[name], array)
    assert metadata == {
        "general.architecture": "llama",
        "llama.block_count": 3,
        "llama.rope.freq_base": 0.5,
        "flag": True,
        "tokenizer.ggml.tokens": ["a", "é", "\udcff", ""],
        "tokenizer.ggml.token_type": [1, -2],
        "seed": 2**63,
        "general.alignment": 64,
    }
    jq.gguf.save({}, copy := tmp_path / "b.gguf", metadata=metadata)
    first, second = (
        [
            (x.types, [p.tobytes() for p in x.parts])
            for name, x in gguf.GGUFReader(own).fields.items()
            if name != "GGUF.tensor_count"
        ]
        for own in (path, copy)
    )
    assert first == second


def test_a_file_in_several_parts(tmp_path):
    blocks = {f"w{i}": ("Q4_0", random_blocks("Q4_0", 4, 64, seed=i)) for i in range(5)}
    write(
        tmp_path / "m.gguf", blocks, lambda writer: writer.add_block_count(5), split_max_tensors=2
    )
    for part in (parts := sorted(tmp_path.iterdir()))[::2]:
        tensors, metadata = jq.gguf.load(part)
        assert metadata == {"general.architecture": "llama", "llama.block_count": 5}
        np.testing.assert_equal(
            {k: floats_of(w) for k, w in tensors.items()},
            {k: decoded(*x) for k, x in blocks.items()},
        )
    parts[1].write_bytes(parts[0].read_bytes())
    with pytest.raises(ValueError, match="do not belong together"):
        jq.gguf.load(parts[0])
    parts[1].unlink()
    with pytest.raises(ValueError, match="part 'm-00002-of-00003.gguf' is missing"):
        jq.gguf.load(parts[0])
    with pytest.raises(ValueError, match="one of 3 parts, so its name"):
        jq.gguf.load(parts[0].rename(tmp_path / "alone.gguf"))


@pytest.fixture
def sound(tmp_path):
    def prepare(writer):
        writer.add_token_list(["ab", "c"])
        writer.add_token_types([1, 2])

    tensors = {"gain": np.ones(8, np.float32), "w": ("Q4_0", random_blocks("Q4_0", 16, 32))}
    return write(tmp_path / "a.gguf", tensors, prepare)


def test_a_file_that_is_cut_anywhere(sound):
    data = sound.read_bytes()
    for size in range(len(data)):
        sound.write_bytes(data[:size])
        with pytest.raises(ValueError, match="cannot load '.*a.gguf': it is (cut short|no GGUF)"):
            jq.gguf.load(sound)


@pytest.mark.parametrize("claim", [0, 2**31 - 1, 2**40, 2**63, 2**64 - 1])
def test_a_header_that_claims_too_much_anywhere(sound, claim):
    data, refused = sound.read_bytes(), 0
    for at in range(4, gguf.GGUFReader(sound).data_offset - 8):
        sound.write_bytes(data[:at] + struct.pack("<Q", claim) + data[at + 8 :])
        try:
            tensors, _ = jq.gguf.load(sound)  # The change may have hit a value, or the padding.
            assert sum(leaf.nbytes for leaf in jax.tree.leaves(tensors)) <= len(data)
        except ValueError as error:
            refused += "cannot load" in str(error)
    assert refused > 100


def test_other_files_that_are_refused(tmp_path):
    blocks, path = random_blocks("Q4_K", 2, 256), tmp_path / "a.gguf"
    blocks[1, :2] = 255
    with pytest.raises(ValueError, match="tensor 'w', a scale is NaN"):
        jq.gguf.load(write(path, {"w": ("Q4_K", blocks)}))
    with pytest.raises(ValueError, match="'w' has the type Q8_K"):
        jq.gguf.load(write(path, {"w": ("Q8_K", random_blocks("Q8_K", 2, 256))}))
    with pytest.raises(ValueError, match="big-endian"):
        jq.gguf.load(write(path, {}, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(FileNotFoundError):
        jq.gguf.load(tmp_path / "none.gguf")
    with pytest.raises(TypeError, match="path must be a str or a Path"):
        jq.gguf.load(3)


MEMORY = """
import re, sys, jax, jaxquant as jq
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
jq.gguf.load(sys.argv[2])
before = kilobytes("VmRSS")
jax.block_until_ready(jq.gguf.load(sys.argv[1]))
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.thorough
def test_memory_stays_near_the_size_of_the_file(tmp_path, sound):
    """One tensor is half of this file, and it has a vocabulary."""
    tensors = {f"w{i}": ("Q5_K", random_blocks("Q5_K", 2048, 2048)) for i in range(8)}
    tensors["table"] = "Q6_K", random_blocks("Q6_K", 2**14, 2048)
    path = write(
        tmp_path / "m.gguf", tensors, lambda x: x.add_token_list(list(map(str, range(2**15))))
    )
    growth = subprocess.run(
        [sys.executable, "-c", MEMORY, path, sound], check=True, capture_output=True
    )
    assert path.stat().st_size < int(growth.stdout) < 1.5 * path.stat().st_size
