"""Runs clang-tidy on every C++ and CUDA file that the given build folders compile.

A file that has passed is not checked again until it, a header of the project that it includes, its
flags or .clang-tidy change.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-22"
PASSES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lockstep" / "tidy"
INCLUDE = re.compile(r'^\s*#\s*include "([^"]+)"', re.MULTILINE)


def clang_flags(command: str, source: Path) -> list[str]:
    """Those flags of a GCC or nvcc command that decide what the source means."""
    words = shlex.split(command.replace("-isystem ", "-isystem").replace("-isystem=", "-isystem"))
    flags = [word for word in words if word.startswith(("-I", "-D", "-isystem", "-std="))]
    if source.suffix == ".cu":
        toolkit = Path(words[0]).parents[1]
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"]
        flags += [f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
        # Without a version, Clang parses <<<...>>> as CUDA 9 did.
        flags += ["-Xclang", "-target-sdk-version=12.0"]
    return flags


def compiled_sources(builds: list[Path]) -> dict[Path, list[str]]:
    sources: dict[Path, list[str]] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            source = Path(entry["file"])
            generated = source.is_relative_to(build.resolve())
            if source.is_relative_to(ROOT) and not generated:
                sources.setdefault(source, clang_flags(entry["command"], source))
    return sources


@cache
def own_includes(path: Path) -> list[Path]:
    folders = (ROOT / "src", ROOT / "tests", path.parent)
    candidates = (folder / name for name in INCLUDE.findall(path.read_text()) for folder in folders)
    return [candidate for candidate in candidates if candidate.is_file()]


def digest(source: Path, flags: list[str]) -> str:
    files, unread = {source}, [source]
    while unread:
        found = set(own_includes(unread.pop())) - files
        files |= found
        unread += found
    texts = [path.read_text() for path in (ROOT / ".clang-tidy", *sorted(files))]
    defines = [flag for flag in flags if not flag.startswith(("-I", "-isystem"))]
    return hashlib.sha256(json.dumps([TIDY, defines, texts]).encode()).hexdigest()


def passes(source: Path, flags: list[str]) -> bool:
    stamp = PASSES / digest(source, flags)
    if stamp.exists():
        return True
    result = subprocess.run(
        [TIDY, "--quiet", source, "--", *flags], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path, help="configured build folders")
    parser.add_argument("--only", nargs="+", type=Path, help="check just these files or folders")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()

    sources = compiled_sources(arguments.builds)
    chosen = [path.resolve() for path in arguments.only or [ROOT]]
    sources = {path: sources[path] for path in sources if any(map(path.is_relative_to, chosen))}
    if not sources:
        parser.error("the build folders compile no such file")
    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(passes, sources, sources.values())).count(False)
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
