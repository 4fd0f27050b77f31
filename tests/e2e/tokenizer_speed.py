"""Compares lockstep's processor time for tokenising with that of `tokenizers`, on one thread.

    python tests/e2e/tokenizer_speed.py MODEL_FOLDER

lockstep's figure is for the whole /tokenize request, with its HTTP and JSON.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cell import ROOT, serving
from tokenizers import Tokenizer

MEGABYTE = 10**6


def fastest(action: Callable[[], object], pid: int) -> float:
    """The least processor time, in milliseconds, that process `pid` spends during `action`."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    times = []
    for _ in range(3):
        start = time.clock_gettime(clock.value)
        action()
        times.append(1e3 * (time.clock_gettime(clock.value) - start))
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    reference = Tokenizer.from_file(str(model / "tokenizer.json"))
    code = "".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.cc")))
    prose = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    samples = {
        "C++": code,
        "prose": prose,
        "Chinese": "今天的天气很好，我们去公园。",
        "one letter": "a",
    }

    print(f"{'ms':<12}{'MB':>4}{'lockstep':>10}{'tokenizers':>12}")
    with serving(model, "--load-format", "dummy", "--max-total-tokens", 1024) as server:
        for name, sample in samples.items():
            for size in (MEGABYTE // 4, MEGABYTE):
                data = sample.encode()
                text = (data * (size // len(data) + 1))[:size].decode(errors="ignore")
                ours = partial(server.ok, "/tokenize", {"prompt": text})
                theirs = partial(reference.encode_batch_fast, [text])
                assert ours()["tokens"] == theirs()[0].ids
                times = fastest(ours, server.nodes[0].process.pid), fastest(theirs, os.getpid())
                print(f"{name:<12}{size / MEGABYTE:>4.2f}{times[0]:>10.0f}{times[1]:>12.0f}")


if __name__ == "__main__":
    main()
