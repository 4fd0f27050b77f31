"""Sends hostile requests beside a plain stream, and prints that stream's worst gap between tokens.

Usage: python bench/stalls.py [OPTIONS] MODEL [FLAGS of the cell]. The model needs a tokenizer and a
chat template. It exits with 1 if a worst gap is more than 3 times the usual one.

The cell computes the hostile sequences in the same steps as the stream, and a step with 64 more
rows is slower for anyone. So the usual gap is measured beside a harmless request of the same size.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from serving import read_until, running

ALLOWED_RATIO = 3
SETTLING_SECONDS = 0.3
AMBIGUOUS = "root ::= s\ns ::= s s s s | s s s | s s | [a-z ]"
SHORT = {"prompt": "A", "max_tokens": 64}
WORDY = {"temperature": 2}  # It picks long tokens, and does not end early.
CHAT = "/v1/chat/completions"


class Attack(NamedTuple):
    name: str
    body: Callable[[int], dict[str, Any] | bytes]  # Of the round, so that no cache helps.
    sequences: int = 0  # Those that the cell gets to compute.
    path: str = "/v1/completions"


def schema_of(schema: dict[str, Any], number: int) -> dict[str, Any]:
    return SHORT | {"json_schema": schema | {"title": str(number)}}


ATTACKS = [
    Attack("nothing hostile", lambda _: SHORT, 1),
    Attack(
        "ambiguous grammar, n 64",
        lambda i: SHORT | {"ebnf": f"{AMBIGUOUS} # {i}", "n": 64, "max_tokens": 256} | WORDY,
        64,
    ),
    Attack(
        "grammar that explodes late",
        lambda i: SHORT | {"ebnf": f'root ::= "a{i}" (("b"?){{0,9999}}){{0,9999}}'},
        1,
    ),
    Attack("exponential pattern", lambda i: schema_of({"not": {"pattern": "a.{40}b"}}, i)),
    Attack("huge repetition", lambda i: SHORT | {"regex": f"((a{{999}}){{999}}){{999}}{i}"}),
    Attack("long counted pattern", lambda i: SHORT | {"regex": f"[a-z ]{{{9000 + i}}}"}, 1),
    Attack("prompt of 31,000,000 letters", lambda _: {"prompt": "a" * 31_000_000}),
    Attack("30 MB body of {},", lambda _: b'{"prompt": "A", "x": [' + b"{}," * 10**7 + b"{}]}"),
    Attack(
        "template over 300,000 messages",
        lambda _: {"messages": [{"role": "user", "content": "a"}] * 300_000},
        path=CHAT,
    ),
    Attack(
        "64 long stop strings, n 64",
        lambda _: SHORT | {"stop": [f"{'e ' * 120}{i}" for i in range(64)], "n": 64},
        64,
    ),
]


def keep_sending(
    address: str, attack: int, harmless: bool, seconds: float, out: Connection
) -> None:
    """Runs in a process of its own, so that making huge bodies does not delay the reader."""
    _, make_body, sequences, path = ATTACKS[attack]
    deadline = time.monotonic() + seconds
    outcome = "still running"
    for number in itertools.count():
        body = SHORT | {"n": sequences, "ignore_eos": True} if harmless else make_body(number)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        if (left := deadline - time.monotonic()) <= 0:
            break
        with closing(HTTPConnection(address, timeout=left)) as server, suppress(OSError):
            server.request("POST", "/v1/completions" if harmless else path, data)
            reply = server.getresponse()
            outcome = f"{reply.status} {reply.read(70).decode() if reply.status != 200 else ''}"
    out.send(outcome)


def gaps_while(address: str, is_running: Callable[[], bool]) -> list[float]:
    """Of a plain stream, in milliseconds. It begins again whenever it ends."""
    body = SHORT | {"max_tokens": 512, "ignore_eos": True, "stream": True, "logprobs": 0}
    gaps: list[float] = []
    while is_running():
        with closing(HTTPConnection(address, timeout=600)) as server:
            server.request("POST", "/v1/completions", json.dumps(body))
            events = (time.perf_counter() for line in server.getresponse() if b"logprobs" in line)
            for early, late in itertools.pairwise(events):
                gaps.append(1e3 * (late - early))
                if not is_running():
                    break
    return gaps


def measure(address: str, attack: int, harmless: bool, seconds: float) -> tuple[list[float], str]:
    time.sleep(SETTLING_SECONDS)
    if harmless and ATTACKS[attack].sequences == 0:
        deadline = time.monotonic() + seconds
        return gaps_while(address, lambda: time.monotonic() < deadline), ""
    outcome, out = multiprocessing.Pipe(duplex=False)
    sender = multiprocessing.Process(
        target=keep_sending, args=(address, attack, harmless, seconds, out)
    )
    sender.start()
    gaps = gaps_while(address, sender.is_alive)
    sender.join()
    return gaps, outcome.recv()


def drain(log: IO[str]) -> None:
    with suppress(ValueError):  # The log is closed when the server ends.
        log.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--seconds", type=float, default=10, help="of each kind of request")
    parser.add_argument("cell", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    with running(arguments.lockstep, "serve", *arguments.cell, "--port", 0) as server:
        address = urlsplit(read_until(server.stdout, r"ready at (\S+)")[1]).netloc
        threading.Thread(target=drain, args=[server.stdout], daemon=True).start()
        # All of these first, since the cell may go on with hostile work after its client has left.
        usual = {}
        for attack, (_, _, sequences, _) in enumerate(ATTACKS):
            if sequences not in usual:
                gaps = measure(address, attack, True, arguments.seconds)[0]
                usual[sequences] = statistics.median(gaps), max(gaps)
        print(f"{'Gaps in ms':<32}{'usual':>8}{'(worst)':>8}{'worst':>8}{'ratio':>7}  last answer")
        ratios = []
        for attack, (name, _, sequences, _) in enumerate(ATTACKS):
            gaps, outcome = measure(address, attack, False, arguments.seconds)
            median, usual_worst = usual[sequences]
            worst = max(gaps, default=1e3 * arguments.seconds)
            ratios.append(worst / median)
            print(
                f"{name:<32}{median:8.1f}{usual_worst:8.1f}{worst:8.1f}{ratios[-1]:7.1f}  {outcome}"
            )
    raise SystemExit(int(max(ratios) > ALLOWED_RATIO))


if __name__ == "__main__":
    main()
