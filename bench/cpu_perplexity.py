"""How much quantisation raises perplexity, in lockstep and in llama.cpp.

Both cut the text into chunks of 512 tokens and score the second half of each. It suits models that
put no token before a text, and needs the package tokenizers.
"""

import argparse
import json
import math
import re
import statistics
import sys
import tempfile
from pathlib import Path

from peer import gguf_in, lockstep_flags, parser_for, run
from tokenizers import Tokenizer

CHUNK = 512


def lockstep_perplexity(arguments: argparse.Namespace, tokens: list[int], width: str) -> float:
    requests = [
        {
            "input_ids": tokens[first : first + CHUNK],
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": CHUNK // 2,
        }
        for first in range(0, arguments.chunks * CHUNK, CHUNK)
    ]
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        asked.write_text("".join(json.dumps(request) + "\n" for request in requests))
        run(
            *(arguments.lockstep, "generate", arguments.model, *lockstep_flags(width)),
            *("--threads", arguments.threads, "--input", asked, "--output", answered),
        )
        replies = [json.loads(line) for line in answered.read_text().splitlines()]
    scored = [reply["meta_info"]["input_token_logprobs"][1 - CHUNK // 2 :] for reply in replies]
    return math.exp(-statistics.fmean(entry[0] for entries in scored for entry in entries))


def peer_perplexity(arguments: argparse.Namespace, kind: str) -> float:
    result = run(
        *(arguments.peer / "llama-perplexity", "-m", gguf_in(arguments, kind)),
        *("-f", arguments.text, "-c", CHUNK, "--chunks", arguments.chunks, "-t", arguments.threads),
    )
    return float(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[-1])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(arguments.model / "tokenizer.json"))
    tokens = tokenizer.encode(arguments.text.read_text(), add_special_tokens=False).ids
    if len(tokens) < arguments.chunks * CHUNK:
        sys.exit(f"{arguments.text} has only {len(tokens)} tokens: ask for fewer --chunks")

    ours = {kind: lockstep_perplexity(arguments, tokens, kind) for kind in ("bf16", "int8", "int4")}
    theirs = {kind: peer_perplexity(arguments, kind) for kind in ("bf16", "Q8_0", "Q4_0")}
    for engine, values in ("lockstep", ours), ("llama.cpp", theirs):
        for kind, value in values.items():
            print(f"{engine:<10}{kind:<6}{value:9.3f}{value / values['bf16'] - 1:+9.2%}")


if __name__ == "__main__":
    main()
