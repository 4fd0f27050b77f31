"""Times lockstep and llama.cpp in turn, on DeepSeek-V2-Lite's shape with random weights.

The model's folder needs only config.json. The file named by --gguf is written if it is missing,
which needs the packages gguf and numpy.
"""

import argparse
import json
from typing import Any

import random_gguf
from peer import gguf_in, lockstep_flags, parser_for, run

PEER_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_K_M"}
PROMPT = 512
CONTEXT = 128  # Of each sequence as decoding begins.
STEPS = 24
BATCH = 16
PEER_RUNS = 2  # The better counts, since the first also maps the weights.


def time_lockstep(arguments: argparse.Namespace, width: str, ranks: int) -> list[Any]:
    """The results for batch 1 (the best of three), for BATCH, and for the prompt."""
    report = run(
        *(arguments.lockstep, "bench", arguments.model, "--json", "--load-format", "dummy"),
        *("--json-model-override-args", json.dumps({"num_hidden_layers": arguments.layers})),
        *(*lockstep_flags(width), "--tp", ranks, "--threads", arguments.threads // ranks),
        *("--batch-size", 1, BATCH, 1, 1, "--input-len", CONTEXT, "--output-len", STEPS),
        *("--prefill-len", PROMPT),
    )
    parsed = json.loads(report.stdout)
    first, together, *others, prompt = parsed["results"]
    alone = max([first, *others], key=lambda result: result["tokens_per_second"])
    return [alone | {"bandwidth": parsed["bytes_per_second"]}, together, prompt]


def time_peer(arguments: argparse.Namespace, kind: str) -> list[float]:
    """Tokens a second, in the same order. Flash attention is on or off, as suits each."""

    def batched(flash: str, prompt: int, steps: int, batches: list[int]) -> list[Any]:
        output = run(
            *(arguments.peer / "llama-batched-bench", "-m", gguf_in(arguments, kind), "-fa", flash),
            *("-t", arguments.threads, "-tb", arguments.threads, "-c", 1024 * max(batches)),
            *("-npp", prompt, "-ntg", steps, "-npl", ",".join(map(str, batches)), "-pps"),
            "--output-format",
            "jsonl",
        ).stdout
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def speeds(flash: str) -> list[float]:
        *alone, together = batched(flash, CONTEXT, STEPS, [1] * PEER_RUNS + [BATCH])
        prompts = batched(flash, PROMPT, 1, [1] * PEER_RUNS)
        return [
            max(result["speed_tg"] for result in alone),
            together["speed_tg"],
            max(result["speed_pp"] for result in prompts),
        ]

    return [max(pair) for pair in zip(speeds("on"), speeds("off"), strict=True)]


def show(label: str, speeds: list[float], against: list[float] | None = None) -> None:
    cells = [f"{speed:.1f}" for speed in speeds]
    for i, other in enumerate(against or []):
        cells[i] += f" ({speeds[i] / other:.2f}x)"
    print(f"{label:<26}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--widths", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    arguments = parser.parse_args()
    if not arguments.gguf.exists():
        config = json.loads((arguments.model / "config.json").read_text())
        random_gguf.write(arguments.gguf, config | {"num_hidden_layers": arguments.layers})

    print(f"{'tokens/s':<26}{'batch 1':>18}{f'batch {BATCH}':>18}{f'prefill {PROMPT}':>18}")
    for width in arguments.widths:
        theirs = time_peer(arguments, PEER_TYPES[width])
        show(f"llama.cpp {PEER_TYPES[width]}", theirs)
        results = time_lockstep(arguments, width, 1)
        ours = [result["tokens_per_second"] for result in results]
        show(f"lockstep {width}", ours, theirs)
        if arguments.threads % 2 == 0:
            split = time_lockstep(arguments, width, 2)
            show("  as two ranks, against one", [r["tokens_per_second"] for r in split], ours)
        share = ours[0] / results[0]["ceiling_tokens_per_second"]
        print(
            f"  batch 1 reads {share:.0%} of {results[0]['bandwidth'] / 1e9:.1f} GB/s", flush=True
        )


if __name__ == "__main__":
    main()
