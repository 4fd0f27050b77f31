"""Times lockstep and llama.cpp in turn, on DeepSeek-V2-Lite's shape with random weights.

Each round times everything, so that a busy moment of the machine falls on all alike. A figure is
the median of its timings, with the least and the most. The model's folder needs only config.json.
The file named by --gguf is written if it is missing. This needs the packages gguf and numpy.
"""

import argparse
import json
import statistics
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import bandwidth
import random_gguf
from peer import gguf_in, lockstep_flags, parser_for, run
from resident import Resident, serving

PEER_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_K_M"}
PROMPT = 512
CONTEXT = 128  # Of each sequence as decoding begins.
STEPS = {1: 16, 16: 8}  # By batch size.
PREFILL = f"prefill {PROMPT}"
COLUMNS = [*(f"batch {batch}" for batch in STEPS), PREFILL]
FLASH = ["on", "off"]  # The peer's flash attention, which alternates between rounds.
READINGS = 3  # Of the share of bandwidth, in each round.

Figures = dict[str, list[float]]  # The timings of each column, in order.


def time_peer(arguments: argparse.Namespace, kind: str, flash: str, figures: Figures) -> None:
    for batch, steps in STEPS.items():
        # The long prompt comes second, when the first has already touched every weight.
        prompts = f"{CONTEXT},{PROMPT}" if batch == 1 else CONTEXT
        output = run(
            *(arguments.peer / "llama-batched-bench", "-m", gguf_in(arguments, kind), "-fa", flash),
            *("-t", arguments.threads, "-tb", arguments.threads, "-c", 1024 * batch, "-pps"),
            *("-npp", prompts, "-ntg", steps, "-npl", batch, "--output-format", "jsonl"),
        ).stdout
        short, *long = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        figures[f"batch {batch}"].append(short["speed_tg"])
        figures[PREFILL] += [result["speed_pp"] for result in long]


def time_lockstep(servers: dict[int, Resident], ours: dict[int, Figures]) -> None:
    order = [*servers, *reversed(servers)]  # So that neither gains by going first.
    for batch, steps in STEPS.items():
        for ranks in order:
            ours[ranks][f"batch {batch}"].append(servers[ranks].decode(batch, steps))
    for ranks in order:
        ours[ranks][PREFILL].append(servers[ranks].prefill(PROMPT))


def time_reading(server: Resident, probe: bandwidth.Probe) -> tuple[float, float]:
    """Tokens a second at batch 1, and the better of the bandwidths just before and just after."""
    before = probe.bytes_per_second()
    speed = server.decode(1, STEPS[1])
    return speed, max(before, probe.bytes_per_second())


def spread(values: list[float], form: str = ".1f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(values: list[float], others: list[float]) -> list[float]:
    return [value / other for value, other in zip(values, others, strict=True)]


def show(label: str, cells: list[str]) -> None:
    print(f"{label:<24}" + "".join(f"{cell:>26}" for cell in cells), flush=True)


def report(width: str, peer: list[Figures], whole: Figures, split: Figures) -> None:
    theirs = {c: max((mode[c] for mode in peer), key=statistics.median) for c in COLUMNS}
    show(f"llama.cpp {PEER_TYPES[width]}", [spread(theirs[c]) for c in COLUMNS])
    show(f"lockstep {width}", [spread(whole[c]) for c in COLUMNS])
    gains = [statistics.median(whole[c]) / statistics.median(theirs[c]) for c in COLUMNS]
    show("  against llama.cpp", [f"{gain:.2f}x" for gain in gains])
    if split:
        show(
            "  two ranks against one", [spread(ratios(split[c], whole[c]), ".0%") for c in COLUMNS]
        )


def report_reading(config: dict[str, Any], readings: list[tuple[float, float]]) -> None:
    token_bytes = 2 * random_gguf.weights_read_by_a_token(config)
    shares = spread([speed * token_bytes / best for speed, best in readings], ".0%")
    bests = spread([best / 1e9 for _, best in readings])
    print(f"  batch 1 reads weights at {shares} of {bests} GB/s", flush=True)


def compare(arguments: argparse.Namespace, config: dict[str, Any], width: str) -> None:
    peer: list[Figures] = [defaultdict(list) for _ in FLASH]
    ours: dict[int, Figures] = {ranks: defaultdict(list) for ranks in (1, 2)}
    probe = bandwidth.Probe(arguments.threads) if width == "bf16" else None
    readings = []
    with ExitStack() as stack:
        servers = {}
        for ranks in (1, 2) if arguments.threads % 2 == 0 else (1,):
            command = serving(
                *(arguments.lockstep, "serve", arguments.model, *lockstep_flags(width)),
                *("--load-format", "dummy", "--skip-tokenizer-init", "--tp", ranks),
                *("--threads", arguments.threads // ranks, "--json-model-override-args"),
                json.dumps({"num_hidden_layers": arguments.layers}),
            )
            servers[ranks] = Resident(stack.enter_context(command), config["vocab_size"], CONTEXT)
        for turn in range(arguments.rounds):
            mode = turn % len(FLASH)
            time_peer(arguments, PEER_TYPES[width], FLASH[mode], peer[mode])
            time_lockstep(servers, ours)
            if probe:
                readings += [time_reading(servers[1], probe) for _ in range(READINGS)]
    report(width, peer, ours[1], ours[2])
    if readings:
        report_reading(config, readings)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--widths", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.rounds < len(FLASH):
        parser.error(f"--rounds {arguments.rounds} is too few: the peer needs {len(FLASH)}")
    config = json.loads((arguments.model / "config.json").read_text())
    config["num_hidden_layers"] = arguments.layers
    if not arguments.gguf.exists():
        random_gguf.write(arguments.gguf, config)

    show("tokens/s", COLUMNS)
    for width in arguments.widths:
        compare(arguments, config, width)


if __name__ == "__main__":
    main()
