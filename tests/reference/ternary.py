"""Copies a bfloat16 checkpoint, with only three values left in each matrix but the routers.

Usage: python ternary.py FROM TO. The values are -7, 0 and 8 steps, which int4 holds however a
layout groups them. So transformers can run the very weights that a quantised model has.
"""

import array
import json
import math
import shutil
import statistics
import struct
import sys
from pathlib import Path


def _snap(data: bytes) -> bytes:
    values = array.array("f", array.array("I", (b << 16 for b in array.array("H", data))).tobytes())
    size = statistics.fmean(abs(value) for value in values)
    step = 2.0 ** round(math.log2(size / 5))
    snapped = (0 if abs(v) < size / 2 else 8 * step if v > 0 else -7 * step for v in values)
    return b"".join(struct.pack("<f", value)[2:] for value in snapped)


def copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in target.glob("*.safetensors"):
        content = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(content[:8], "little")
        for name, tensor in json.loads(content[8:start]).items():
            if len(tensor.get("shape", ())) < 2 or ".gate." in name or ".router." in name:
                continue
            begin, end = (start + offset for offset in tensor["data_offsets"])
            content[begin:end] = _snap(bytes(content[begin:end]))
        path.write_bytes(content)


if __name__ == "__main__":
    copy(Path(sys.argv[1]), Path(sys.argv[2]))
