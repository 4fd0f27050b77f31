"""Runs clang-tidy on every C++ and CUDA file that the given build folders compile.

A unit that has passed is not checked again until it, a file of the project that it includes, its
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
        flags += [f"-isystem{toolkit}/include/cccl"]  # nvcc adds it by itself.
        # Without a version, Clang parses <<<...>>> as CUDA 9 did.
        flags += ["-Xclang", "-target-sdk-version=12.0"]
    return flags


def files_of(unit: Path) -> list[Path]:
    """What a translation unit stands for: the files of a unity build, or else itself."""
    return own_includes(unit) if unit.parent.name == "Unity" else [unit]


def compiled_units(builds: list[Path]) -> dict[Path, list[str]]:
    units: dict[tuple[Path, ...], tuple[Path, list[str]]] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            unit = Path(entry["file"])
            files = tuple(files_of(unit))
            if not any(file.is_relative_to(build.resolve()) for file in files):
                units.setdefault(files, (unit, clang_flags(entry["command"], unit)))
    return dict(units.values())


@cache
def own_includes(path: Path) -> list[Path]:
    folders = (ROOT / "src", ROOT / "tests", path.parent)
    names = INCLUDE.findall(path.read_text())
    candidates = dict.fromkeys(folder / name for name in names for folder in folders)
    return [candidate for candidate in candidates if candidate.is_file()]


def digest(source: Path, flags: list[str]) -> str:
    files, unread = set(files_of(source)), list(files_of(source))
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

    chosen = [path.resolve() for path in arguments.only or [ROOT]]
    sources = {
        unit: flags
        for unit, flags in compiled_units(arguments.builds).items()
        if any(file.is_relative_to(path) for file in files_of(unit) for path in chosen)
    }
    if not sources:
        parser.error("the build folders compile no such file")
    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(passes, sources, sources.values())).count(False)
    files = {file for unit in sources for file in files_of(unit)}
    print(f"clang-tidy: {len(files)} files in {len(sources)} units, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
