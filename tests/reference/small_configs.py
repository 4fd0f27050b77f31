"""The configs of the small checkpoints. Their widths divide unevenly on purpose."""

from typing import Any

_COMMON: dict[str, Any] = {
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "vocab_size": 250,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "max_position_embeddings": 2560,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "rope_theta": 10000,
}

_YARN: dict[str, Any] = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 64,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}

_V2_LITE = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 6,
    "rope_scaling": _YARN,
    "intermediate_size": 171,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 22,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}

_V2 = _V2_LITE | {
    "hidden_size": 40,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    # Unequal, so that the rotation is scaled as well as the softmax.
    "rope_scaling": _YARN | {"mscale": 1.0},
    "intermediate_size": 100,
    "moe_intermediate_size": 12,
    "n_routed_experts": 20,
    "num_experts_per_tok": 4,
    "topk_method": "group_limited_greedy",
    "n_group": 5,
    "topk_group": 2,
    "routed_scaling_factor": 16.0,
}

_V3 = _V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

_FP8: dict[str, Any] = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}

# Most of its matrices have two blocks each way, the second partial.
_V3_FP8 = _V3 | {
    "quantization_config": _FP8,
    "num_nextn_predict_layers": 1,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
    "hidden_size": 132,
    "num_attention_heads": 7,
    "num_key_value_heads": 7,
    "v_head_dim": 20,
    "intermediate_size": 140,
    "moe_intermediate_size": 131,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}

_V32 = _V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "rope_scaling": _YARN
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    # With few heads, ReLU makes many scores zero, and transformers breaks such ties at random.
    "index_n_heads": 16,
    "index_head_dim": 24,
    "index_topk": 20,
}

_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 72,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 100,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_theta": 500,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}

_QWEN3 = _COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 90,
    "rope_theta": 1000,
    "rope_scaling": {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64},
}

_QWEN3_MOE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "moe_intermediate_size": 20,
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
}

_GRANITEMOE = _COMMON | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.5,
    "embedding_multiplier": 0.6,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}

CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v2_lite": _V2_LITE,
    "deepseek_v2": _V2,
    "deepseek_v3": _V3,
    "deepseek_v3_fp8": _V3_FP8,
    "deepseek_v32": _V32,
    "llama": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "granitemoe": _GRANITEMOE,
}
