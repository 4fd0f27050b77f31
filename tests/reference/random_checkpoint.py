"""Writes checkpoints of random weights, at any widths, with the tensor names as published."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HEAD_GAIN = 2.5  # The deviation of the logits.


def _draw(name: str, like: torch.Tensor, gain: float, tied: bool) -> torch.Tensor:
    noise = torch.randn_like(like, dtype=torch.float32)
    if name.endswith("e_score_correction_bias"):
        return 0.1 * noise
    if name.endswith("norm.weight"):
        values = 1 + 0.25 * noise
    elif "embed_tokens" in name and not tied:
        values = noise
    else:
        is_head = "lm_head" in name or "embed_tokens" in name
        values = noise * (HEAD_GAIN if is_head else gain) * like.shape[-1] ** -0.5
    return values.to(torch.bfloat16)


def write_checkpoint(
    folder: Path,
    config: dict[str, Any],
    seed: int = 0,
    *,
    gain: float = 1.0,
    max_shard_size: int | str = "5GB",
    keep_spelling: bool = True,
    device: str = "cpu",
) -> None:
    """Writes config.json and bfloat16 safetensors into `folder`.

    `config` is the content of a config.json, as published. It is written as given, or, without
    `keep_spelling`, as transformers spells it today. Every tensor is random, norms and router
    biases included, and each projection multiplies the size of its input by about `gain`.
    """
    settings = {key: value for key, value in config.items() if key != "auto_map"}
    parsed = AutoConfig.for_model(**json.loads(json.dumps(settings)))  # It edits nested values.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(parsed)  # type: ignore[no-untyped-call]
    model.to_empty(device=device)
    model.tie_weights()

    torch.manual_seed(seed)
    tied = bool(parsed.tie_word_embeddings)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = _draw(name, tensor, gain, tied)

    model.save_pretrained(folder, max_shard_size=max_shard_size)
    (folder / "generation_config.json").unlink()
    if keep_spelling:
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def load_reference(folder: Path | str, dtype: torch.dtype = torch.float32) -> Any:
    """The model in transformers' plainest implementation. Fails if a tensor is missing or spare."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    model, report = loaded
    if any(report.values()):
        raise ValueError(f"{folder} does not fit its config: {report}")
    return model
