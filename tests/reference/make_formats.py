"""Rewrites formats/: small quantised checkpoints, and transformers' float32 outputs for them.

Usage: python tests/reference/make_formats.py [NAME...]

Each format's own library packs and dequantises the weights, so besides torch and transformers this
needs compressed-tensors, nvidia-modelopt and autoawq. The files are as in make_references.py.
"""

import argparse
import json
import random
import shutil
from functools import partial
from typing import Any

import packed_checkpoint
import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors import compressors, quantization
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from make_references import FOLDER, draw_case, save_cases
from packed_checkpoint import EXPERTS, PROJECTIONS, Config, Packer, Tensors
from small_configs import CONFIGS

PROMPT_LENGTHS = (1, 2, 7, 16, 17, 45)

Packed = tuple[Tensors, torch.Tensor]


def uneven(values: torch.Tensor) -> torch.Tensor:
    """Plain noise would give all groups about the same scale, and a wrong one would not show."""
    sizes = 2 ** (torch.rand(len(values), values.shape[1] // 16) * 2 - 1.2)
    return values * sizes.repeat_interleave(16, 1) * 2 ** (torch.rand(()) - 0.5)


def extremes(values: torch.Tensor, args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each set of weights that shares a scale."""
    rows, cols = values.shape
    if args.strategy == "tensor":
        return values.min().reshape(1), values.max().reshape(1)
    height, width = args.block_structure or (1, args.group_size or cols)
    padded = torch.nn.functional.pad(values, (0, -cols % width, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compressed(weights: Config, format_name: str, values: torch.Tensor) -> Packed:
    args = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    compressor = compressors.BaseCompressor.get_value_from_registry(format_name)
    state = {"weight": uneven(values).bfloat16()}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*state["weight"].float().aminmax())
    overall = state.get("weight_global_scale")
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        *extremes(state["weight"], args), args, overall
    )
    stored = compressor.compress(state, scheme)

    # The library would dequantise to the type of the scales, or for FP4 to bfloat16.
    scales = stored["weight_scale"]
    scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
    if "fp4" not in format_name:
        return stored, compressor.decompress(stored | {"weight_scale": scales}, scheme)["weight"]
    elements = unpack_fp4_from_uint8(stored["weight_packed"], *values.shape, torch.float32)
    return stored, quantization.dequantize(elements, scales, args=args, global_scale=overall)


def modelopt_nvfp4(values: torch.Tensor) -> Packed:
    if not hasattr(torch.jit, "script"):  # ModelOpt still decorates functions with it.
        torch.jit.script = lambda function: function  # type: ignore[assignment]
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(uneven(values), 16)
    stored = {
        "weight": packed._quantized_data,
        "weight_scale": scales,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.01),
    }
    return stored, packed.dequantize(
        torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
    )


def awq(group: int, values: torch.Tensor) -> Packed:
    groups = uneven(values).unflatten(1, (-1, group))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
    zeros = (-groups.amin(2) / scales).round()
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    linear = torch.nn.Linear(values.shape[1], len(values), bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    stored = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}
    return stored, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
MXFP4 = FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
BLOCK_FP8 = FP8 | {"strategy": "block", "block_structure": [128, 128]}


def deepseek_mxfp4(values: torch.Tensor) -> Packed:
    """compressed-tensors' bytes under DeepSeek's names and types."""
    stored, exact = compressed(MXFP4, "mxfp4-pack-quantized", values)
    codes, scales = stored["weight_packed"], stored["weight_scale"]
    return {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, exact


def deepseek_fp8(values: torch.Tensor) -> Packed:
    """For a matrix of one block."""
    scale = (values.abs().max() / 448).log2().ceil().exp2().reshape(1, 1)
    codes = (values / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "scale": scale.to(torch.float8_e8m0fnu)}, codes.float() * scale


V3 = CONFIGS["deepseek_v3"] | {
    "vocab_size": 120,
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "intermediate_size": 128,
    "moe_intermediate_size": 96,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}

# With three stages, the second and the third begin on a layer that has no indexer.
GLM = V3 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 5,
    "first_k_dense_replace": 3,
    "intermediate_size": 40,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "index_n_heads": 16,
    "index_head_dim": 24,
    "index_topk": 12,
    "indexer_rope_interleave": True,
    "indexer_types": ["full", "shared", "shared", "full", "shared"],
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head", "model.layers.[012].*", "*.self_attn*", "*.mlp.shared_experts*"],
    },
}

KIMI = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "vision_config": {"patch_size": 14},
    "text_config": V3
    | {
        "model_type": "kimi_k2",
        "intermediate_size": 40,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
            "ignore": ["lm_head", "re:.*(self_attn|shared)", r"re:.*mlp\.(gate|up|down)_proj"],
        },
    },
}

# The attention's output is quantised too, and four ranks cut it inside the runs that a GPU loads.
MODELOPT_FILE = {
    "quantization": {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "group_size": 16,
        "exclude_modules": [
            f"model.layers.{layer}.self_attn.{name}"
            for layer in range(3)
            for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
        ],
    }
}

# Two ranks cut the attention's output inside a group. Of two matrices that lockstep fuses, one is
# left alone, as in the published AWQ checkpoints of DeepSeek.
AWQ = V3 | {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qk_nope_head_dim": 10,
    "v_head_dim": 4,
    "moe_intermediate_size": 128,
    "n_routed_experts": 3,
    "quantization_config": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "version": "GEMM",
        "zero_point": True,
        "modules_to_not_convert": ["self_attn.kv_a_proj_with_mqa", "mlp.gate"],
    },
}

MIXED_GROUPS = {
    r".*0\.self_attn": (FP8 | {"strategy": "channel"}, "float-quantized"),
    r".*1\.self_attn": (FP8 | {"strategy": "tensor"}, "float-quantized"),
    r".*0\.mlp": (BLOCK_FP8, "float-quantized"),
    r".*1\.mlp\.experts": (NVFP4, "nvfp4-pack-quantized"),
    r".*2\.mlp\.experts": (MXFP4, "mxfp4-pack-quantized"),
    "Linear": (INT4 | {"symmetric": False}, "pack-quantized"),
}
MIXED = V3 | {
    "intermediate_size": 144,
    "qk_nope_head_dim": 10,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            f"group_{index}": {
                "targets": [target if target == "Linear" else f"re:{target}"],
                "weights": weights,
                "format": name,
            }
            for index, (target, (weights, name)) in enumerate(reversed(MIXED_GROUPS.items()))
        },
        "ignore": ["lm_head"],
    },
}
MIXED_PACKERS = {
    PROJECTIONS if target == "Linear" else rf"{target}\..*": partial(compressed, *group)
    for target, group in MIXED_GROUPS.items()
}

DEEPSEEK_MXFP4 = V3 | {
    "expert_dtype": "fp4",
    "quantization_config": CONFIGS["deepseek_v32"]["quantization_config"],
}

CHECKPOINTS: dict[str, tuple[Config, dict[str, Packer]]] = {
    "awq": (AWQ, {rf"(?!.*kv_a_proj){PROJECTIONS}": partial(awq, 64)}),
    "compressed_mixed": (MIXED, dict(MIXED_PACKERS)),
    "deepseek_mxfp4": (DEEPSEEK_MXFP4, {EXPERTS: deepseek_mxfp4, PROJECTIONS: deepseek_fp8}),
    "deepseek_nvfp4": (V3, {r".*\.(gate|up|down|o)_proj": modelopt_nvfp4}),
    "glm_nvfp4": (GLM, {EXPERTS: modelopt_nvfp4}),
    "kimi_int4": (KIMI, {EXPERTS: partial(compressed, INT4, "pack-quantized")}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CHECKPOINTS), help=", ".join(CHECKPOINTS))
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names:
        config, packers = CHECKPOINTS[name]
        folder = FOLDER / "formats" / name
        shutil.rmtree(folder, ignore_errors=True)
        weights = packed_checkpoint.write(folder, config, packers, gain=1.4)
        if name == "deepseek_nvfp4":
            (folder / "hf_quant_config.json").write_text(json.dumps(MODELOPT_FILE, indent=2) + "\n")
        model = packed_checkpoint.reference(weights, config)
        rng = random.Random(name)
        save_cases(f"formats/{name}", [draw_case(model, length, rng) for length in PROMPT_LENGTHS])


if __name__ == "__main__":
    main()
