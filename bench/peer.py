"""What the comparisons with other engines share."""

import argparse
import subprocess
import sys
from pathlib import Path


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama.cpp's tools")
    parser.add_argument("--gguf", type=Path, required=True, help="the model in bf16, for the peer")
    parser.add_argument("--lockstep", type=Path, default=Path("build/lockstep"))
    parser.add_argument("--threads", type=int, default=2)
    return parser


def run(*words: object) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result


def lockstep_flags(width: str) -> list[str]:
    return ["--device", "cpu", *([] if width == "bf16" else ["--quantization", width])]


def gguf_in(arguments: argparse.Namespace, kind: str) -> Path:
    """The peer's model in one of its types. It is made once, beside the one in bf16."""
    source: Path = arguments.gguf
    if kind == "bf16":
        return source
    path = source.with_suffix(f".{kind}.gguf")
    if not path.exists():
        unfinished = path.with_suffix(".part")
        run(arguments.peer / "llama-quantize", source, unfinished, kind, arguments.threads)
        unfinished.rename(path)
    return path
