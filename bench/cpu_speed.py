"""Times lockstep and llama.cpp in turn, on DeepSeek-V2-Lite's shape with random weights.

Each round times everything once, so that a busy moment of the machine falls on all alike. A figure
is the median of the rounds, with the least and the most. The model's folder needs only config.json.
The file named by --gguf is written if it is missing. This needs the packages gguf and numpy.
"""

import argparse
import json
import statistics
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import random_gguf
from peer import gguf_in, lockstep_flags, parser_for, run
from resident import Resident, serving

PEER_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_K_M"}
PROMPT = 512
CONTEXT = 128  # Of each sequence as decoding begins.
STEPS = {1: 32, 16: 10}  # By batch size.
PREFILL = f"prefill {PROMPT}"
COLUMNS = [*(f"batch {batch}" for batch in STEPS), PREFILL]
FLASH = ["on", "off"]  # The peer's flash attention, which alternates between rounds.

Figures = dict[str, list[float]]  # For each column, one from each round.


def model_flags(arguments: argparse.Namespace, width: str, **shape: int) -> list[object]:
    return [
        *(arguments.model, *lockstep_flags(width), "--load-format", "dummy"),
        *("--json-model-override-args", json.dumps(shape)),
    ]


def measure_bandwidth(arguments: argparse.Namespace) -> float:
    """The best that the threads read, in bytes a second. The model is cut down to start at once."""
    shape = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 64}
    report = run(
        *(arguments.lockstep, "bench", *model_flags(arguments, "bf16", **shape), "--json"),
        *("--threads", arguments.threads, "--batch-size", 1, "--input-len", 1, "--output-len", 1),
        *("--prefill-len", 0),
    )
    return float(json.loads(report.stdout)["bytes_per_second"])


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


def time_lockstep(servers: list[tuple[Resident, Figures]]) -> None:
    for batch, steps in STEPS.items():
        for server, figures in servers:
            figures[f"batch {batch}"].append(server.decode(batch, steps))
    for server, figures in servers:
        figures[PREFILL].append(server.prefill(PROMPT))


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


def compare(arguments: argparse.Namespace, config: dict[str, Any], width: str) -> None:
    peer: list[Figures] = [defaultdict(list) for _ in FLASH]
    bandwidths = []
    with ExitStack() as stack:

        def start(ranks: int) -> tuple[Resident, Figures]:
            command = serving(
                *(arguments.lockstep, "serve", "--skip-tokenizer-init"),
                *model_flags(arguments, width, num_hidden_layers=arguments.layers),
                *("--tp", ranks, "--threads", arguments.threads // ranks),
            )
            server = Resident(stack.enter_context(command), config["vocab_size"], CONTEXT)
            return server, defaultdict(list)

        servers = [start(ranks) for ranks in (1, 2) if arguments.threads % ranks == 0]
        for turn in range(arguments.rounds):
            mode = turn % len(FLASH)
            time_peer(arguments, PEER_TYPES[width], FLASH[mode], peer[mode])
            if width == "bf16":
                bandwidths.append(measure_bandwidth(arguments) / 1e9)
            time_lockstep(servers)

    whole = servers[0][1]
    report(width, peer, whole, servers[1][1] if len(servers) > 1 else {})
    if bandwidths:
        gigabytes = 2 * random_gguf.weights_read_by_a_token(config) / 1e9
        shares = ratios([speed * gigabytes for speed in whole["batch 1"]], bandwidths)
        print(f"  batch 1 reads weights at {spread(shares, '.0%')} of {spread(bandwidths)} GB/s")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--widths", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--rounds", type=int, default=6)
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
