"""Times n-gram drafting beside plain decoding, on a text to rewrite and on text without repeats.

Usage: python bench/ngram_speed.py PROGRAM MODEL [FLAG...]

Two servers take turns, so that both meet the same disturbances. Each figure is from the median
round, for one user, without the prompt.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROUNDS = 5
TOKENS = 200
START_SECONDS = 600

CODE = """def summarise(rows):
    totals = {}
    for row in rows:
        if row.amount is None:
            continue
        key = (row.region, row.product)
        totals[key] = totals.get(key, 0) + row.amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for (region, product), amount in ranked[:10]:
        lines.append(f"{region:<12}{product:<20}{amount:>10.2f}")
    if len(ranked) > 10:
        lines.append(f"and {len(ranked) - 10} more")
    return lines
"""
PROSE = (
    "The harbour was quiet when the ferry came in. A few gulls sat on the railings, and the man in "
    "the ticket office had already pulled down his blind. Marta carried her bag up the steep lane "
    "behind the fish market, past the chapel and the closed bakery, to the house where her aunt "
    "had lived for forty years. The key was under the third flowerpot, as the letter had promised. "
    "Inside, the clock had stopped and the rooms smelled of salt and old paper. Marta opened the "
    "shutters one by one, and then sat down to write a list of all that had to be done."
)
TASKS = {
    "rewrite code": f"Rename `totals` to `sums` in this function. Give only the code.\n\n{CODE}",
    "rewrite prose": f"Repeat this text, with the name Marta changed to Ingrid.\n\n{PROSE}",
    "no repeats": "Write a long story about a lighthouse keeper.",
}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (ready := re.search(r"ready at (\S+)", Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.2)
            yield ready[1]
        finally:
            server.terminate()


def chat(url: str, prompt: str, tokens: int) -> tuple[float, Any]:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
    data = json.dumps(body | {"max_tokens": tokens}).encode()
    begin = time.perf_counter()
    with OPENER.open(f"{url}/v1/chat/completions", data, timeout=START_SECONDS) as reply:
        answer = json.load(reply)
    return time.perf_counter() - begin, answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program")
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    command = [arguments.program, "serve", arguments.model, "--port", "0", *flags]
    with (
        serving(command) as plain,
        serving([*command, "--speculative-algorithm", "NGRAM"]) as ngram,
    ):
        print(f"{'':<15}{'tokens':>7}{'plain/s':>9}{'n-gram/s':>9}{'ratio':>7}  same text")
        for name, prompt in TASKS.items():
            rates: dict[str, list[float]] = {plain: [], ngram: []}
            texts = set()
            for url in rates:
                chat(url, prompt, 1)  # The prefix cache then has the prompt.
            for url in [plain, ngram] * ROUNDS:
                seconds, answer = chat(url, prompt, TOKENS)
                tokens = answer["usage"]["completion_tokens"]
                rates[url].append(tokens / seconds)
                texts.add(answer["choices"][0]["message"]["content"])
            before, after = (statistics.median(each) for each in rates.values())
            figures = f"{tokens:>7}{before:>9.1f}{after:>9.1f}{after / before:>7.2f}"
            print(f"{name:<15}{figures}  {len(texts) == 1}", flush=True)


if __name__ == "__main__":
    main()
