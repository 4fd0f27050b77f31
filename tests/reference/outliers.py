"""Copies a checkpoint so that it caches values 1,024 times too large or too small, as real ones do.

Usage: python outliers.py FROM TO. In even layers one channel of each cached vector grows, and in
odd layers all shrink. Whatever multiplies them does the opposite, so with an exact cache the model
answers as before. Index keys grow or shrink whole, which changes no selection.
"""

import array
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

FACTOR = 1024.0


def _factors(name: str, shape: list[int], config: dict[str, Any]) -> list[float] | None:
    """For each element of a tensor, or None if it stays as it is."""
    found = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.(.*)\.(weight|bias)", name)
    if not found:
        return None
    grows, part = int(found[1]) % 2 == 0, found[2]
    rows, cols = ([1, *shape])[-2:]

    def channels(count: int, period: int, power: int) -> list[float]:
        if grows:
            return [FACTOR**power if i % period == 0 else 1 for i in range(count)]
        return [FACTOR**-power] * count

    if part == "indexer.k_norm":
        return channels(cols, 1, 1)
    if "quantization_config" in config:  # Its matrices cannot be scaled by the column.
        return None
    if "kv_lora_rank" in config:
        power = {"kv_a_layernorm": 1, "kv_b_proj": -1}.get(part)
        return channels(cols, cols, power) * rows if power else None
    head_dim = config["head_dim"]
    if part in ("k_norm", "q_norm"):  # Both halves of a rotated pair.
        return channels(cols, head_dim // 2, 1 if part == "k_norm" else -1)
    if part == "v_proj":
        return [factor for factor in channels(rows, head_dim, 1) for _ in range(cols)]
    return channels(cols, head_dim, -1) * rows if part == "o_proj" else None


def _multiply(data: bytes, factors: list[float]) -> bytes:
    """Of bfloat16 values and powers of two, so it is exact."""
    values = array.array("f", array.array("I", (b << 16 for b in array.array("H", data))).tobytes())
    products = array.array("f", (v * f for v, f in zip(values, factors, strict=True)))
    return array.array("H", products.tobytes())[1::2].tobytes()


def copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    for path in target.glob("*.safetensors"):
        content = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(content[:8], "little")
        for name, tensor in json.loads(content[8:start]).items():
            if factors := _factors(name, tensor.get("shape", []), config):
                begin, end = (start + offset for offset in tensor["data_offsets"])
                content[begin:end] = _multiply(bytes(content[begin:end]), factors)
        path.write_bytes(content)


if __name__ == "__main__":
    copy(Path(sys.argv[1]), Path(sys.argv[2]))
