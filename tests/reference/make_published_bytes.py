"""Rewrites formats/published_bytes.json: what the text models of some published checkpoints weigh.

Usage: python tests/reference/make_published_bytes.py MODEL_FILES

The shapes are transformers', so there is no layer for multi-token prediction.
"""

import json
import re
import sys
from pathlib import Path

from packed_checkpoint import EXPERTS, PROJECTIONS, text_config
from random_checkpoint import tensor_shapes

FOUR_BITS = 4.5 / 8  # NVFP4, and INT4 in groups of 32.
FP8 = 1 + 4 / 128**2
# The modules that each has quantised, and their bytes a weight. The rest is bfloat16.
QUANTISED = {
    "DeepSeek-V3.1-NVFP4": (r".*\.(gate|up|down|o)_proj", FOUR_BITS),
    "GLM-5": ("", 2),
    "GLM-5.2": ("", 2),
    "GLM-5.2-FP8": (rf"{PROJECTIONS}|.*\.(wq_b|wk)", FP8),
    "GLM-5.2-NVFP4": (EXPERTS, FOUR_BITS),
    "Kimi-K2": (PROJECTIONS, FP8),
    "Kimi-K2.5": (EXPERTS, FOUR_BITS),
}


def weigh(folder: Path) -> int:
    config = text_config(json.loads((folder / "config.json").read_text()))
    pattern, size = QUANTISED[folder.name]
    total = 0.0
    for name, tensor in tensor_shapes(config):
        quantised = re.fullmatch(pattern, name.rpartition(".")[0])
        total += tensor.numel() * (size if quantised else 2)
    return round(total)


if __name__ == "__main__":
    sizes = {name: weigh(Path(sys.argv[1]) / name) for name in QUANTISED}
    path = Path(__file__).parent / "formats" / "published_bytes.json"
    path.write_text(json.dumps(sizes, indent=2) + "\n")
