"""Copies of the small checkpoints, with other spellings, absent keys, or other tied tensors."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"tie_word_embeddings": True}
GLM = {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"]}
LINEAR = {"rope_type": "linear", "factor": 4.0}


@dataclass
class Variant:
    model: str
    keys: dict[str, Any] = field(default_factory=dict)  # Set in config.json.
    absent: tuple[str, ...] = ()  # Keys of config.json, and tensors.
    reference_keys: dict[str, Any] = field(default_factory=dict)  # Set for transformers alone.


VARIANTS = {
    "tied_with_another_head": Variant("deepseek_v3", TIED),
    "tied_with_another_head_v4": Variant("v4/plain", TIED),
    "tied_with_only_a_head": Variant("qwen3", TIED, (EMBEDDING,)),
    "v2_defaults": Variant(
        "deepseek_v2", {"num_experts": 20}, ("n_shared_experts", "n_routed_experts")
    ),
    "v3_defaults": Variant(
        "deepseek_v3",
        {"num_local_experts": 16},
        ("n_shared_experts", "n_routed_experts", "norm_topk_prob"),
    ),
    "v3_nulls": Variant("deepseek_v3", {"norm_topk_prob": None, "rope_interleave": None}),
    "v3_linear_rope": Variant(
        "deepseek_v3", {"rope_scaling": {}, "rope_parameters": LINEAR | {"mscale_all_dim": 1.0}}
    ),
    "v32_layer_list": Variant(
        "mtp/sparse", {"first_k_dense_replace": 0, "mlp_layer_types": ["dense", "sparse"]}
    ),
    # SGLang and vLLM read these keys for V3.2 too, and transformers only for GLM.
    "v32_shared_indexer": Variant(
        "mtp/sparse", {"index_topk_pattern": "FS", "indexer_rope_interleave": True}, (), GLM
    ),
    "v4_aliases": Variant(
        "v4/plain",
        {"intermediate_size": 18, "num_local_experts": 8},
        ("moe_intermediate_size", "n_routed_experts"),
    ),
}


def hide_tensor(folder: Path, name: str) -> None:
    """Gives it a name of the same length that no model reads."""
    for path in folder.glob("*.safetensors*"):
        path.write_bytes(path.read_bytes().replace(f'"{name}"'.encode(), f'"_{name[1:]}"'.encode()))


def copy(variant: Variant, target: Path, for_reference: bool = False) -> Path:
    shutil.copytree(FOLDER / variant.model, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text()) | variant.keys
    for name in variant.absent:
        if name.endswith(".weight"):
            hide_tensor(target, name)
        else:
            del config[name]
    config |= variant.reference_keys if for_reference else {}
    (target / "config.json").write_text(json.dumps(config))
    return target
