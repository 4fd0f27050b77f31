"""DeepSeek-V4 as NVIDIA publishes it: an FP8 model whose routed experts are in NVFP4.

The names, types and configs are those that ModelOpt's deepseek_v4/quantize_to_nvfp4.py writes.
"""

import json
import re
import struct

import pytest
from cell import run, serving
from exchanges import layout_flags
from reference import EXACT, FOLDER, cases_of, check_together

SOURCE = FOLDER / "v4/published"
EXPERT_SCALES = re.compile(r"(layers\.\d+\.ffn\.experts\.\d+\.w[123])\.scale")
LEFT_ALONE = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
MTP = ["--speculative-algorithm", "NEXTN", "--speculative-fixed-depth"]


def write_configs(source, folder):
    config = json.loads((source / "config.json").read_text())
    nvfp4 = {"quant_algo": "NVFP4", "group_size": 16}
    layers = range(config["num_hidden_layers"])
    manifest = {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "quantized_layers": {f"layers.{layer}.ffn.experts": nvfp4 for layer in layers},
    }
    config["quantization_config"] |= manifest | {"moe_quant_algo": "NVFP4", "ignore": LEFT_ALONE}
    (folder / "config.json").write_text(json.dumps(config))
    modelopt = {"quantization": manifest | {"exclude_modules": LEFT_ALONE}}
    (folder / "hf_quant_config.json").write_text(json.dumps(modelopt))


def nvfp4_scales(exponents, shape, eighths):
    """Writes each E8M0 scale as two E4M3 ones, of mantissa 1 + eighths / 8, and a tensor scale."""
    top = max(exponents)
    groups = bytes((14 - (top - each)) << 3 | eighths for each in exponents for _ in range(2))
    tensor = 2.0 ** (top - 127 - 7) / (1 + eighths / 8)
    return {
        "weight_scale": ("F8_E4M3", [shape[0], 2 * shape[1]], groups),
        "weight_scale_2": ("F32", [], struct.pack("<f", tensor)),
        "input_scale": ("F32", [], struct.pack("<f", 0.01)),
    }


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Its weights dequantise to those of v4/published, so transformers' outputs are the same."""
    content = (SOURCE / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = {
        name: (entry["dtype"], entry["shape"], content[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(content[8:start]).items()
    }
    matrices = [match[1] for match in map(EXPERT_SCALES.fullmatch, tensors) if match]
    assert len(matrices) == 3 * 4 * 3
    for number, matrix in enumerate(matrices):
        _, shape, exponents = tensors.pop(f"{matrix}.scale")
        tensors[f"{matrix}.weight"] = ("U8", *tensors[f"{matrix}.weight"][1:])
        for part, tensor in nvfp4_scales(exponents, shape, number % 8).items():
            tensors[f"{matrix}.{part}"] = tensor
    header, data = {}, bytearray()
    for name, (dtype, shape, values) in tensors.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    folder = tmp_path_factory.mktemp("v4-nvfp4")
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    write_configs(SOURCE, folder)
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        ["--tp", 2, "--quantization", "modelopt_mixed"],
        [*layout_flags("counted", 2), *MTP, "--quantization", "fp8"],
    ],
    ids=["tp", "ep with the mxfp4 mtp layer"],
)
def test_it_gives_the_outputs_of_its_dequantised_weights(converted, flags):
    with serving(converted, *EXACT, *flags) as server:
        check_together(server, cases_of("v4/published")[:7])


def test_plan_counts_a_quarter_bit_more_for_each_weight_of_the_listed_experts(
    model_files, tmp_path
):
    def weight_bytes(model):
        result = run("plan", model, "--pp", 4, "--gpu", "h200", *MTP, "--json")
        assert result.returncode == 0, result.stdout + result.stderr
        return sum(rank["weight_bytes"] for rank in json.loads(result.stdout)["cells"][0]["ranks"])

    flash = model_files / "DeepSeek-V4-Flash"
    write_configs(flash, tmp_path)
    expert_weights = 43 * 256 * 3 * 4096 * 2048  # The MTP layer's would be 2% more.
    more = weight_bytes(tmp_path) - weight_bytes(flash)
    assert more == pytest.approx(expert_weights / 32, rel=0.005)
