"""Runs the fuzz targets of a build side by side. Logs and findings stay in its folder fuzz/."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from seeds import ROOT, SEEDS, dictionary


def start(build: Path, name: str, runs: int | None, seconds: int) -> subprocess.Popen[bytes]:
    folder = build / "fuzz" / name
    flags = [f"-artifact_prefix={folder}/", "-max_len=4096", "-timeout=300", "-print_final_stats=1"]
    if runs:
        corpus = folder / "short-corpus"
        shutil.rmtree(corpus, ignore_errors=True)
        flags += [f"-runs={runs}", "-seed=1", "-reload=0"]
    else:
        corpus = folder / "corpus"
        flags += [f"-max_total_time={seconds}"]
    corpus.mkdir(parents=True, exist_ok=True)
    if name in SEEDS:
        for number, seed in enumerate(SEEDS[name]()):
            (corpus / f"seed-{number}").write_bytes(seed)
        (folder / "dictionary").write_text(dictionary(name))
        flags.append(f"-dict={folder}/dictionary")
    with (folder / "log").open("wb") as log:
        return subprocess.Popen([build / f"{name}_fuzz", *flags, corpus], cwd=ROOT, stderr=log)


def passes(build: Path, name: str, process: subprocess.Popen[bytes]) -> bool:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    log = (build / "fuzz" / name / "log").read_text(errors="replace")
    runs = re.search(r"number_of_executed_units: (\d+)", log)
    if process.returncode != 0 or not runs:
        print(f"{log[-8000:]}\n{name}_fuzz FAILED", flush=True)
        return False
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{name}_fuzz: no finding in {runs[1]} runs, {seconds:.0f} processor seconds", flush=True)
    return True


def main() -> int:
    known = [path.stem.removesuffix("_fuzz") for path in ROOT.glob("tests/fuzz/*_fuzz.cc")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of the preset fuzz or asan")
    parser.add_argument("names", nargs="*", default=sorted(known))
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=int, default=600, help="go on from the last corpus")
    length.add_argument("--runs", type=int, help="begin anew, with a fixed random seed")
    arguments = parser.parse_intermixed_args()
    build = arguments.build.resolve()
    running = {
        name: start(build, name, arguments.runs, arguments.seconds) for name in arguments.names
    }
    failures = [name for name, process in running.items() if not passes(build, name, process)]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
