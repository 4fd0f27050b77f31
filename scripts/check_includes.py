"""Checks that each folder of src/ includes only itself and those before it in LOCKSTEP_FOLDERS."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def folder_order(root: Path) -> list[str]:
    listed = re.search(r"set\(LOCKSTEP_FOLDERS\s([^)]*)\)", (root / "CMakeLists.txt").read_text())
    if not listed:
        sys.exit("CMakeLists.txt does not set LOCKSTEP_FOLDERS")
    return listed[1].split()


def violations(root: Path) -> Iterator[str]:
    order, src = folder_order(root), root / "src"
    for path in sorted(src.rglob("*")):
        if path.suffix not in {".cc", ".h", ".cu", ".cuh", ".inc"}:
            continue
        folder, place = path.relative_to(src).parts[0], path.relative_to(root)
        if folder not in order:
            yield f"{place}: {folder} is not among LOCKSTEP_FOLDERS"
            continue
        later = order[order.index(folder) + 1 :]
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                continue
            parts = Path(include[1]).parts
            if ".." in parts:
                yield f"{place}:{number}: name {include[1]} by its path from src/"
            elif parts[0] in later and (src / include[1]).exists():
                yield f"{place}:{number}: {folder} may not include {parts[0]}, which comes after it"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).resolve().parents[1])
    found = list(violations(parser.parse_args().root))
    print("\n".join(found) or "includes: every folder keeps to the order")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
