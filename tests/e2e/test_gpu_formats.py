"""On a GPU, four-bit checkpoints stray from transformers' float32 on their dequantised weights by
at most 1.5 times as much as transformers does in bfloat16. Heads and groups are the published ones.

It needs torch and transformers. -s shows the figures.
"""

import json
import random
from contextlib import nullcontext

import pytest
import test_gpu_accuracy as accuracy
from cell import serving
from determinism import FLAG, count_results, replies_in_traffic
from gpu import sharing_gpu

torch = accuracy.torch
packed = pytest.importorskip("packed_checkpoint")
packers = pytest.importorskip("random_codes")

pytestmark = pytest.mark.filterwarnings("default")

FACTOR = 1.5
# Every token takes every expert, so that no choice hangs on rounding.
NARROW = accuracy.NARROW_V3 | {"hidden_size": 1024, "num_attention_heads": 8}
NARROW |= {"num_key_value_heads": 8, "pad_token_id": None}
GLM_LAYERS = {
    "indexer_types": ["full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "index_topk": 256,
    "quantization_config": {"quant_algo": "NVFP4", "ignore": ["*attn*", "*shared*", "*s.0.mlp*"]},
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "g": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
        }
    },
}
# The published config, its changes, what is packed how, and a layout.
SUBJECTS = {
    "kimi_int4": ("Kimi-K2.5", {}, {packed.EXPERTS: packers.int4}, "--tp 1"),
    "glm_nvfp4": ("GLM-5.2-NVFP4", GLM_LAYERS, {packed.EXPERTS: packers.nvfp4}, "--tp 1"),
    "awq": (
        "DeepSeek-V3",
        {"quantization_config": AWQ},
        {packed.PROJECTIONS: packers.awq},
        "--tp 1",
    ),
    "mxfp4": (
        "DeepSeek-V3",
        {"quantization_config": MXFP4},
        {packed.PROJECTIONS: packers.mxfp4},
        "--tp 2 --ep 2",
    ),
}


def scores(model, run):
    with torch.no_grad():
        return [
            model(tokens[None]).logits[0, -len(ids) :].float().log_softmax(-1).gather(1, ids)
            for tokens, ids, _ in run
        ]


def config_of(model_files, name):
    published, changes, *_ = SUBJECTS[name]
    config = json.loads((model_files / published / "config.json").read_text())
    config.get("text_config", config).update(NARROW | changes)
    config.pop("num_experts", None)  # transformers prefers it to n_routed_experts.
    return config


@pytest.mark.parametrize("name", SUBJECTS)
def test_logprobs(model_files, tmp_path, name):
    *_, packing, flags = SUBJECTS[name]
    config = config_of(model_files, name)
    weights = packed.write(tmp_path, config, packing, device=accuracy.DEVICE)
    rng = random.Random(0)
    prompts = [[rng.randrange(NARROW["vocab_size"]) for _ in range(n)] for n in accuracy.LENGTHS]
    with nullcontext({}) if flags == "--tp 1" else sharing_gpu() as env:
        run = accuracy.served(tmp_path, flags, prompts, env)

    exact, rounded = (
        scores(packed.reference(weights, config, dtype, accuracy.DEVICE), run)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = accuracy.mean_errors([logprobs for *_, logprobs in run], exact)
    theirs = accuracy.mean_errors(rounded, exact)
    for part, error, allowed in zip(("prefill", "decode"), ours, theirs, strict=True):
        print(f"{name} {flags}: {part} error {error:.4f}, transformers' {allowed:.4f}")
    assert all(error <= FACTOR * allowed for error, allowed in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", ["glm_nvfp4", "awq"])
def test_deterministic_mode(model_files, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(config_of(model_files, name)))
    flags = f"--device {accuracy.DEVICE} --load-format dummy --skip-tokenizer-init {accuracy.SMALL}"
    with serving(tmp_path, *flags.split(), FLAG) as server:
        assert count_results(replies_in_traffic(server, 48, 300, NARROW["vocab_size"])) == 1
