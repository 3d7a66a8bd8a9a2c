"""`jq.huggingface.load`, against the tools that wrote the fixtures and against NumPy."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf_files import read
from gptq_files import packed, write_checkpoint, write_gptq
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from packed_functions import assert_near, normal
from safetensors.numpy import load_file
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient")
FIXTURES = Path(__file__).parent / "fixtures"
times = jq.dynamic(lambda w, x: x @ w.T)


def assert_holds(w, floats):
    np.testing.assert_array_equal(jq.dequantize_weights(w), floats, strict=True)
    x = normal(3, floats.shape[1])
    assert_near(times(w, x), x @ floats.T)


@pytest.mark.parametrize("name", ["awq", "compressed", "gptq", "gptq_v2"])
def test_what_the_real_tools_wrote(name):
    tensors = jq.huggingface.load(str(FIXTURES / name))
    digests = json.loads((FIXTURES / name / "decoded.json").read_text())["sha256"]
    stored = {
        k: x for path in (FIXTURES / name).glob("*.safetensors") for k, x in load_file(path).items()
    }
    assert len(digests) == 7 and len(tensors) == 12
    for key, w in tensors.items():
        if key in digests:
            halves = np.float16(jq.dequantize_weights(w)) + np.float16(0)
            assert hashlib.sha256(halves.tobytes()).hexdigest() == digests[key], key
        else:
            assert_same(w, stored[key])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("depth", "group_size"), [(256, 128), (160, 128), (72, -1), (96, 48), (80, 16)]
)
@pytest.mark.parametrize("desc_act", [False, True])
@pytest.mark.parametrize("sym", [False, True])
def test_gptq(tmp_path, bits, checkpoint_format, depth, group_size, desc_act, sym):
    options = {"checkpoint_format": checkpoint_format, "desc_act": desc_act, "sym": sym}
    floats = write_gptq(tmp_path, depth, 40, bits=bits, group_size=group_size, **options)
    ((name, w),) = jq.huggingface.load(tmp_path).items()
    assert (name, w.shape, w.qtype.bits) == ("up.weight", (40, depth), bits)
    assert_holds(w, floats)


def test_a_large_layer_is_read_in_pieces_and_keeps_its_size(tmp_path):
    floats = write_gptq(tmp_path, 1024, 1200, group_size=128, desc_act=True)
    w = jq.huggingface.load(tmp_path)["up.weight"]
    assert_holds(w, floats)
    assert (
        sum(x.nbytes for x in jax.tree.leaves(w))
        < 1.02 * (tmp_path / "model.safetensors").stat().st_size
    )


@pytest.mark.parametrize(("bits", "order"), [(4, [0, 2, 4, 6, 1, 3, 5, 7]), (8, [0, 2, 1, 3])])
def test_awq(tmp_path, bits, order):
    def interleaved(numbers):
        return packed(
            numbers.reshape(len(numbers), -1, len(order))[..., order].reshape(numbers.shape).T, bits
        ).T

    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 2**bits, (1024, 600)), rng.integers(0, 2**bits, (8, 600))
    scales, bias = (
        rng.uniform(0.01, 0.1, zeros.shape).astype(jnp.bfloat16),
        np.ones(600, np.float16),
    )
    tensors = {
        "qweight": interleaved(codes),
        "qzeros": interleaved(zeros),
        "scales": scales,
        "bias": bias,
    }
    write_checkpoint(
        tmp_path,
        tensors,
        {"quant_method": "AWQ", "version": "GEMM", "bits": bits, "group_size": 128},
    )
    found = jq.huggingface.load(tmp_path)
    assert_holds(
        found["weight"],
        (np.float32(codes - zeros.repeat(128, 0)) * np.float32(scales).repeat(128, 0)).T,
    )
    assert_same(found["bias"], bias)


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def test_compressed_tensors_with_reordered_groups_and_with_one_scale(tmp_path):
    rng = np.random.default_rng(0)
    codes, groups = (
        rng.integers(-8, 8, (10, 64)),
        rng.permutation(np.arange(64, dtype=np.int32) // 32),
    )
    scale = np.float32(rng.uniform(0.01, 0.1, (10, 2)))
    parts = {"packed": packed(codes.T + 8, 4).T, "scale": scale, "shape": [10, 64], "g_idx": groups}
    write_checkpoint(
        tmp_path, {f"a.weight_{k}": x for k, x in parts.items()}, compressed(group_size=32)
    )
    assert_holds(jq.huggingface.load(tmp_path)["a.weight"], np.float32(codes) * scale[:, groups])

    tensors = {
        "a.weight": np.int8(codes * 9),
        "a.weight_scale": scale[0, 0],
        "a.weight_zero_point": np.int8(3),
        "a.input_scale": np.float32(2),
    }
    write_checkpoint(
        tmp_path,
        tensors,
        compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    )
    found = jq.huggingface.load(tmp_path)
    assert_holds(found["a.weight"], np.float32(codes * 9 - 3) * scale[0, 0])
    assert_same(found["a.input_scale"], np.float32(2))


@pytest.mark.parametrize(
    ("options", "kind"), [({"sym": True}, "Q4_0"), ({}, "Q5_0"), ({"sym": True, "bits": 8}, "Q8_0")]
)
def test_it_goes_on_to_gguf_with_the_same_values(tmp_path, options, kind):
    floats = write_gptq(tmp_path, 256, 24, group_size=128, **options)
    jq.gguf.save(jq.huggingface.load(tmp_path), tmp_path / "a.gguf")
    np.testing.assert_equal(read(tmp_path / "a.gguf"), {"up.weight": (kind, floats)})


@pytest.mark.parametrize("depth", [192, 960])
@pytest.mark.parametrize("changes", [{}, {"g_idx": None}])
def test_a_layer_with_a_group_size_of_its_own(tmp_path, depth, changes):
    floats = write_gptq(tmp_path, depth, 8, changes, group_size=128)
    config = {"quant_method": "gptq", "bits": 8, "group_size": 32}
    config["dynamic"] = {"+:up": {"group_size": 128, "bits": 4}, "-:down": {}}
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": {"quantization_config": config}})
    )
    assert_holds(jq.huggingface.load(tmp_path)["up.weight"], floats)


def test_a_layer_that_two_group_sizes_fit_is_refused(tmp_path):
    parts = {
        "packed": np.zeros((8, 24), np.int32),
        "scale": np.ones((8, 2), "f"),
        "shape": [8, 192],
    }
    config = compressed(group_size=128)
    config["config_groups"]["other"] = compressed(group_size=96)["config_groups"]["group_0"]
    write_checkpoint(tmp_path, {f"a.weight_{k}": x for k, x in parts.items()}, config)
    with pytest.raises(ValueError, match="'a' fit groups of 96 and of 128"):
        jq.huggingface.load(tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("options", [{"desc_act": True}, {"group_size": -1}], ids=str)
def test_it_is_sharded(on_cpu, tmp_path, kind, options):
    floats, mesh = (
        write_gptq(tmp_path, 128, 40, **options),
        jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2]),
    )
    w, by_depth = jq.huggingface.load(tmp_path)["up.weight"], NamedSharding(mesh, P(None, "x"))
    with jax.set_mesh(mesh):
        assert_holds(jq.shard_weights(w, NamedSharding(mesh, P("x"))), floats)
        if "desc_act" in options:
            with pytest.raises(ValueError, match="reordered .* cannot be sharded"):
                jq.shard_weights(w, by_depth)
        else:
            np.testing.assert_array_equal(
                jq.dequantize_weights(jq.shard_weights(w, by_depth)), floats
            )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method must be one of .* got 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "bits must be one of 4, 8, got 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "got 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size must be -1 or positive"),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": 64},
            "'up.scales' must be .* shape \\(1, 8\\)",
        ),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, "'up.g_idx' must be"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "got 'gemv'"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "have no rotation"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "the preset 'W4A16'"),
        (compressed("nvfp4-pack-quantized"), "got 'nvfp4-pack-quantized'"),
        (compressed(type="float"), "type must be one of 'int', got 'float'"),
        (compressed(strategy="block"), "got 'block'"),
        (compressed() | {"transform_config": {"a": 1}}, "no transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "got 'sparse-bitmask'"),
        (compressed() | {"config_groups": 3}, "quantization_config is damaged"),
        (None, "'up.q.*', but no config.json that explains it"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, message):
    write_gptq(tmp_path, 64, 8)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        jq.huggingface.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qzeros": None}, "'up.qzeros' is missing"),
        ({"g_idx": np.full(64, 7, np.int32)}, "must put 32 input channels into each group"),
        ({"scales": np.full((2, 8), np.nan, np.float16)}, "'up.weight', a scale is NaN"),
    ],
)
def test_damaged_tensors(tmp_path, changes, message):
    write_gptq(tmp_path, 64, 8, changes)
    with pytest.raises(ValueError, match=message):
        jq.huggingface.load(tmp_path)


def test_damaged_files(tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "awq", tmp_path / "awq"))
    data = (part := min(folder.glob("*.safetensors"))).read_bytes()
    for damaged in b"", data[:20], data[:-1], b"\xff" * 8 + data[8:]:
        part.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{part.name} is cut short or damaged"):
            jq.huggingface.load(folder)
    part.unlink()
    with pytest.raises(ValueError, match=f"part {part.name} is missing"):
        jq.huggingface.load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../a"}}')
    with pytest.raises(ValueError, match="a file in the folder"):
        jq.huggingface.load(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match="config.json is damaged"):
        jq.huggingface.load(folder)
    with pytest.raises(ValueError, match="no .safetensors file"):
        jq.huggingface.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="folder must be"):
        jq.huggingface.load(tmp_path / "none")
