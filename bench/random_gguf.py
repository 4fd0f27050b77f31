"""Writes a model of DeepSeek-V2-Lite's kind for llama.cpp, with random bfloat16 weights.

Their sizes are those of `--load-format dummy`, so tokens spread over the experts as widely.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

BRANCH_GAIN = 0.25
Tensor = tuple[str, tuple[int, ...], float]  # A name, a shape, and a deviation.


def _matrix(name: str, *shape: int, gain: float = 1) -> Tensor:
    return name, shape, gain / math.sqrt(shape[-1])


def _mlp(prefix: str, kind: str, hidden: int, width: int, *count: int) -> Iterator[Tensor]:
    yield _matrix(f"{prefix}ffn_gate{kind}", *count, width, hidden)
    yield _matrix(f"{prefix}ffn_up{kind}", *count, width, hidden)
    yield _matrix(f"{prefix}ffn_down{kind}", *count, hidden, width, gain=BRANCH_GAIN)


def _tensors(c: dict[str, Any]) -> Iterator[Tensor]:
    hidden, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    experts, width = c["n_routed_experts"], c["moe_intermediate_size"]
    yield "token_embd", (c["vocab_size"], hidden), 1
    yield "output_norm", (hidden,), 0
    yield _matrix("output", c["vocab_size"], hidden)
    for layer in range(c["num_hidden_layers"]):
        at = f"blk.{layer}."
        for name, size in ("attn_norm", hidden), ("attn_kv_a_norm", latent), ("ffn_norm", hidden):
            yield at + name, (size,), 0
        yield _matrix(at + "attn_q", heads * (nope + rope), hidden)
        yield _matrix(at + "attn_kv_a_mqa", latent + rope, hidden)
        yield at + "attn_k_b", (heads, latent, nope), 1 / math.sqrt(latent)
        yield _matrix(at + "attn_v_b", heads, value, latent)
        yield _matrix(at + "attn_output", hidden, heads * value, gain=BRANCH_GAIN)
        if layer < c["first_k_dense_replace"]:
            yield from _mlp(at, "", hidden, c["intermediate_size"])
        else:
            yield _matrix(at + "ffn_gate_inp", experts, hidden)
            yield from _mlp(at, "_exps", hidden, width, experts)
            yield from _mlp(at, "_shexp", hidden, width * c["n_shared_experts"])


def weights_read_by_a_token(config: dict[str, Any]) -> int:
    """All but the table of embeddings and the experts that it does not choose."""
    total = 0
    for name, shape, _ in _tensors(config):
        if name.endswith("_exps"):
            total += config["num_experts_per_tok"] * math.prod(shape[1:])
        elif name != "token_embd":
            total += math.prod(shape)
    return total


def _describe(writer: Any, c: dict[str, Any]) -> None:
    latent, rope = c["kv_lora_rank"], c["qk_rope_head_dim"]
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_expert_weights_scale(c["routed_scaling_factor"])
    for key, number in {
        "vocab_size": c["vocab_size"],
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "leading_dense_block_count": c["first_k_dense_replace"],
        "expert_count": c["n_routed_experts"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_shared_count": c["n_shared_experts"],
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "rope.dimension_count": rope,
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": c["qk_nope_head_dim"] + rope,
        "attention.value_length_mla": c["v_head_dim"],
    }.items():
        writer.add_uint32(f"deepseek2.{key}", number)


def write(path: Path, config: dict[str, Any]) -> None:
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "deepseek2", use_temp_file=True)
    _describe(writer, config)
    for name, shape, deviation in _tensors(config):
        # Drawing billions of values would take minutes. A prime period keeps the rows distinct.
        values = rng.standard_normal(1_000_003, np.float32) * np.float32(deviation)
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", np.resize(values, shape))
        else:
            bits = np.resize((values.view(np.uint32) >> 16).astype(np.uint16), shape)
            writer.add_tensor(f"{name}.weight", bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
