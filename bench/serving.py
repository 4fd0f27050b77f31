"""Runs one load offline and then as streams through HTTP, and compares the two.

Usage: python bench/serving.py [OPTIONS] MODEL [FLAGS of both cells]. It needs nvidia-smi, whose
"utilization" is the share of time in which a kernel was running.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

TOKEN_IDS = 10_000


def read_until(log: IO[str] | None, pattern: str) -> re.Match[str]:
    lines = []
    for line in log or ():
        if match := re.search(pattern, line):
            return match
        lines.append(line)
    raise SystemExit(f"lockstep ended without saying {pattern!r}:\n{''.join(lines[-20:])}")


@contextmanager
def running(*words: object) -> Iterator[subprocess.Popen[str]]:
    command = [str(word) for word in words]
    pipe, merged = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(command, stdout=pipe, stderr=merged, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def offline_seconds(arguments: argparse.Namespace, cell: list[str]) -> float:
    rng = random.Random(0)
    sampling = {"max_new_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}
    with tempfile.NamedTemporaryFile("w") as requests, tempfile.TemporaryDirectory() as folder:
        for _ in range(arguments.streams):
            prompt = rng.choices(range(TOKEN_IDS), k=arguments.tokens)
            print(json.dumps({"input_ids": prompt, "sampling_params": sampling}), file=requests)
        requests.flush()
        files = ("--input", requests.name, "--output", f"{folder}/replies")
        with running(arguments.lockstep, "generate", *cell, *files) as process:
            read_until(process.stdout, "started in")
            start = time.perf_counter()
            read_until(process.stdout, "answered .* 0 of them with an error")
            return time.perf_counter() - start


def streamed(arguments: argparse.Namespace, cell: list[str]) -> tuple[float, float]:
    """The seconds that it takes, and the GPU's idle share while all streams decode."""
    query = ("--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100")
    samples: list[tuple[float, int]] = []

    def watch(lines: IO[str]) -> None:
        samples.extend((time.perf_counter(), int(line)) for line in lines)

    with running(arguments.lockstep, "serve", *cell, "--port", 0) as server:
        url = read_until(server.stdout, r"ready at (\S+)")[1]
        load = [arguments.lockstep, "bench", "--json", f"--url={url}", f"--token-ids={TOKEN_IDS}"]
        load += [f"--{flag}={arguments.streams}" for flag in ("num-prompts", "max-concurrency")]
        load += [f"--{flag}={arguments.tokens}" for flag in ("input-len", "output-len")]
        with running("nvidia-smi", *query) as monitor:
            watcher = threading.Thread(target=watch, args=[monitor.stdout])
            watcher.start()
            report = json.loads(subprocess.run(load, stdout=subprocess.PIPE, check=True).stdout)
            end = time.perf_counter()
            monitor.terminate()
            watcher.join()
    # A sample looks back by up to a second.
    begin = end - report["seconds"] + report["first_token_ms"]["max"] / 1000 + 1
    busy = statistics.fmean(percent for when, percent in samples if begin < when < end - 1)
    return report["seconds"], 1 - busy / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1024, help="of each prompt, and each output")
    parser.add_argument("cell", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    cell = [*arguments.cell, "--max-running-requests", str(arguments.streams)]

    tokens = arguments.streams * arguments.tokens
    offline = offline_seconds(arguments, cell)
    online, idle = streamed(arguments, cell)
    print(f"Offline {tokens / offline:8.0f} output tokens/s")
    print(f"HTTP    {tokens / online:8.0f} output tokens/s, {offline / online:.1%} of that")
    print(f"The GPU idles {idle:.1%} of the time while the streams decode")


if __name__ == "__main__":
    main()
