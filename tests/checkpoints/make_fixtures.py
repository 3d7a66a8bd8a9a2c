"""Quantizes a tiny random Llama with the real tools, and writes the folders of fixtures/.

Each gets decoded.json, with a digest of each quantized matrix as that tool decodes it to float16.
It needs `pip install autoawq gptqmodel llmcompressor`.
"""

import hashlib
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

FIXTURES = Path(__file__).parent / "fixtures"


def float_model():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    )
    # Channels of one sign get the zero point 0, which the first version of GPTQ's layout lacks.
    model.model.layers[0].mlp.down_proj.weight.data[::5].abs_()
    return model.half()


def keep(name, folder, decoded, tool):
    shutil.rmtree(target := FIXTURES / name, ignore_errors=True)
    target.mkdir(parents=True)
    for path in Path(folder).glob("*.safetensors*"):
        shutil.copyfile(path, target / path.name)
    config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    if "meta" in config:  # The rest of it is about the machine that ran the tool.
        config["meta"] = {"quantizer": config["meta"]["quantizer"]}
    (target / "config.json").write_text(
        json.dumps({"quantization_config": config}, indent=1) + "\n"
    )
    digests = {
        f"{layer}.weight": hashlib.sha256(
            (w.detach().half().numpy() + np.float16(0)).tobytes()
        ).hexdigest()
        for layer, w in decoded.items()
    }
    made = {"tool": f"{tool} {importlib.metadata.version(tool)}", "sha256": digests}
    (target / "decoded.json").write_text(json.dumps(made, indent=1) + "\n")


def with_gptqmodel(name, source, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(device="cpu", offload_to_disk=False, **options))
    tokens = torch.randint(0, 32, (16, 32)).tolist()
    model.quantize(
        [{"input_ids": ids, "attention_mask": [1] * 32} for ids in tokens], backend=BACKEND.TORCH
    )
    model.save(folder)
    layers = GPTQModel.load(
        folder, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16
    ).model.named_modules()
    keep(
        name,
        folder,
        {k: x.dequantize_weight().T for k, x in layers if hasattr(x, "qweight")},
        "gptqmodel",
    )


def with_autoawq(name, folder):
    """Its search needs a GPU, so this rounds plainly and lets its layers pack the codes."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, decoded = float_model(), {}
    for key, layer in list(model.model.named_modules(prefix="model")):
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.reshape(layer.out_features, -1, 32)
            scales = (groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)) / 14
            zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
            own = WQLinear_GEMM.from_linear(
                layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
            )
            model.set_submodule(key, own)
            decoded[key] = dequantize_gemm(own.qweight, own.qzeros, own.scales, 4, 32).T
    model.config.quantization_config = AwqConfig(q_group_size=32).to_transformers_dict()
    model.save_pretrained(folder, max_shard_size="12KB")
    keep(name, folder, decoded, "autoawq")


def with_llmcompressor(name, source, folder, groups):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    layers = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=options
    ).named_modules()
    keep(name, folder, {k: x.weight for k, x in layers if k.endswith("_proj")}, "llmcompressor")


def main(root):
    float_model().save_pretrained(source := f"{root}/float")
    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="1", eos_token="2"
    ).save_pretrained(source)
    with_autoawq("awq", f"{root}/awq")
    grouped = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    by_channel = {"num_bits": 8, "strategy": "channel"}
    tokens = {"num_bits": 8, "strategy": "token", "dynamic": True}
    groups = {
        "a": {"targets": ["re:.*(down|q)_proj"], "weights": grouped},
        "b": {
            "targets": ["re:.*(up|gate)_proj"],
            "weights": grouped | {"symmetric": True, "group_size": 16},
        },
        "c": {"targets": ["re:.*[kv]_proj"], "weights": by_channel | {"symmetric": False}},
        "d": {"targets": ["re:.*o_proj"], "weights": by_channel, "input_activations": tokens},
    }
    with_llmcompressor("compressed", source, f"{root}/compressed", groups)
    reordered = {
        "bits": 4,
        "group_size": 32,
        "sym": False,
        "desc_act": True,
        "act_group_aware": False,
    }
    with_gptqmodel("gptq", source, f"{root}/gptq", **reordered)
    changes = {r"+:.*up_proj": {"bits": 8, "group_size": 64}, r"+:.*o_proj": {"group_size": -1}}
    with_gptqmodel(
        "gptq_v2",
        source,
        f"{root}/gptq_v2",
        bits=4,
        group_size=32,
        format="gptq_v2",
        act_group_aware=False,
        dynamic=changes,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
