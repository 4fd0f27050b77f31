"""Writes checkpoints of random weights that have a multi-token prediction (MTP) layer."""

import json
from pathlib import Path
from typing import Any

import torch
from random_checkpoint import write_checkpoint
from safetensors.torch import load_file, save_file

NORMS = ("enorm", "hnorm", "shared_head.norm")


def write_with_draft_layer(
    folder: Path, config: dict[str, Any], *, gain: float, follows_embedding: bool = False
) -> None:
    """As write_checkpoint. The MTP layer is an ordinary one with a few more tensors.

    With `follows_embedding` it passes the embedding on nearly unchanged. If `gain` is small, the
    model does so too, and many drafts are right without any training.
    """
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    deeper = config | {"num_hidden_layers": layers + 1, "num_nextn_predict_layers": 0}
    write_checkpoint(folder, deeper, gain=gain)
    tensors = load_file(folder / "model.safetensors")
    added = {name: 1 + 0.25 * torch.randn(hidden) for name in NORMS}
    added["eh_proj"] = torch.randn(hidden, 2 * hidden) * (2 * hidden) ** -0.5
    if follows_embedding:
        added["eh_proj"] = 0.1 * added["eh_proj"] + torch.eye(hidden, 2 * hidden)
        added["enorm"] = torch.ones(hidden)
        added["shared_head.norm"] = tensors["model.norm.weight"].clone()
    for name, values in added.items():
        tensors[f"model.layers.{layers}.{name}.weight"] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_config(folder, config)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    settings = {key: value for key, value in config.items() if key != "auto_map"}
    settings["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
