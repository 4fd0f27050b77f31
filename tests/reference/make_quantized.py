"""Rewrites quantized.json, with torch and transformers 5.27+.

For each checkpoint and width, it holds transformers' float32 logprobs of the longest prompts in
NAME.json, and as "noise" their mean change when transformers rounds to int8 what lockstep does.
int4 runs the checkpoint as ternary.py leaves it, so there only the products' inputs are rounded.
For fp8, which rounds only weights, the logprobs are those with the rounded ones.
"""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import fp8_checkpoint
import ternary
import torch
from random_checkpoint import load_reference
from torch.overrides import TorchFunctionMode

FOLDER = Path(__file__).parent
MODELS = {
    "int8": ("deepseek_v2_lite", "deepseek_v3_fp8", "granitemoe"),
    "int4": ("deepseek_v2_lite", "deepseek_v3", "llama"),
    "fp8": ("deepseek_v2_lite", "qwen3_moe"),
}
PROMPTS = 3


def to_int8(values: torch.Tensor, group: int) -> torch.Tensor:
    parts = []
    for part in torch.split(values, group, -1):
        step = part.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        parts.append((part / step).round() * step)
    return torch.cat(parts, -1)


class Rounding(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, model: Any, width: str) -> None:
        super().__init__()
        self.width = width
        self.exact = {
            tensor.data_ptr()
            for name, tensor in model.named_parameters()
            if any(part in name for part in (".gate.", ".router.", ".kv_b_proj."))
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[1].data_ptr() not in self.exact:
            inputs, weights, *rest = args
            weights = to_int8(weights, 64) if self.width == "int8" else weights
            args = to_int8(inputs, 32), weights, *rest
        return func(*args, **(kwargs or {}))


def logprobs_of(model: Any, prompts: list[list[int]]) -> torch.Tensor:
    scores = []
    for prompt in prompts:
        logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        scores.append(logprobs[range(len(prompt) - 1), prompt[1:]])
    return torch.cat(scores)


def entry_for(name: str, width: str) -> dict[str, Any]:
    cases = json.loads((FOLDER / f"{name}.json").read_text())["cases"]
    prompts = [case["prompt"] for case in cases[-PROMPTS:]]
    with tempfile.TemporaryDirectory() as copy:
        if width == "int4":
            ternary.copy(FOLDER / name, Path(copy))
        model = load_reference(copy if width == "int4" else FOLDER / name)
        exact = logprobs_of(model, prompts)
        if width == "fp8":
            fp8_checkpoint.round_projections(model)
        with nullcontext() if width == "fp8" else Rounding(model, width):
            rounded = logprobs_of(model, prompts)
    return {
        "model": name,
        "width": width,
        "noise": round(float((rounded - exact).abs().mean()), 5),
        "prompts": PROMPTS,
        "logprobs": [round(value, 4) for value in (rounded if width == "fp8" else exact).tolist()],
    }


def main() -> None:
    torch.set_grad_enabled(False)
    entries = [entry_for(name, width) for width, names in MODELS.items() for name in names]
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    (FOLDER / "quantized.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
