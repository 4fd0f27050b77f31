"""The three forms of expert exchange, and the flags that choose each."""

import json
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from reference import FOLDER, Case

FLAGS = {
    "gathered": ("--moe-a2a-backend", "none"),
    "counted": ("--moe-a2a-backend", "deepep", "--deepep-mode", "normal"),
    # Steps with more tokens in a lane than it has slots for are counted.
    "device-initiated": ("--moe-a2a-backend", "deepep"),
}


def layout_flags(exchange: str, lanes: int, width: int = 1) -> list[object]:
    ranks = lanes * width
    return ["--tp", ranks, "--dp", lanes, "--enable-dp-attention", "--ep", ranks, *FLAGS[exchange]]


def exchange_in(log: str) -> str:
    """The form that a cell says it uses."""
    if "exchange is device-initiated, through" in log and "after all" not in log:
        return "device-initiated"
    return "counted" if "sets by counted all-to-all" in log else "gathered"


@contextmanager
def editing_copy(folder: Path) -> Iterator[Callable[[str], memoryview]]:
    """Copies the small V3, and yields a function that gives a view of a tensor's bytes."""
    shutil.copytree(FOLDER / "deepseek_v3", folder)
    path = folder / "model.safetensors"
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    yield lambda name: memoryview(content)[start:][slice(*header[name]["data_offsets"])]
    path.write_bytes(content)


def skewed_copy(folder: Path, skew: str) -> list[Case]:
    """Makes a copy whose routers choose only experts 4 to 7, and returns its reference cases."""
    reference = json.loads((FOLDER / f"deepseek_v3.{skew}.json").read_text())
    with editing_copy(folder) as bytes_of:
        for name, values in reference["tensors"].items():
            bytes_of(name)[:] = struct.pack(f"<{len(values)}f", *values)
    cases: list[Case] = reference["cases"]
    return cases
