"""Compares /generate's replies with transformers' stored outputs."""

import json
from collections.abc import Sequence
from typing import Any

from cell import ROOT, Server

FOLDER = ROOT / "tests" / "reference"
# Configs alone: small models with the widths that the CUDA kernels need, for `plan`.
GPU_SHAPED = FOLDER / "gpu_shaped"
TOLERANCE = 2e-3  # On logprobs, in float32.
EXACT = ("--dtype", "float32", "--skip-tokenizer-init")

Case = dict[str, Any]


def cases_of(name: str) -> list[Case]:
    cases: list[Case] = json.loads((FOLDER / f"{name}.json").read_text())["cases"]
    return cases


def request_for(case: Case) -> dict[str, Any]:
    return {
        "input_ids": case["prompt"],
        "sampling_params": {"temperature": 0, "max_new_tokens": len(case["tokens"])},
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 5,
    }


def check_reply(case: Case, reply: dict[str, Any]) -> None:
    info = reply["meta_info"]
    assert reply["output_ids"] == case["tokens"]
    top = [entry for step in info["output_top_logprobs"] for entry in step]
    expected_top = [entry for step in case["top_logprobs"] for entry in step]
    assert [entry[1] for entry in top] == [token for token, _ in expected_top]

    entries = info["input_token_logprobs"][1:] + info["output_token_logprobs"] + top
    expected = case["prompt_logprobs"] + case["logprobs"] + [value for _, value in expected_top]
    errors = [abs(entry[0] - value) for entry, value in zip(entries, expected, strict=True)]
    assert max(errors) <= TOLERANCE


def check_alone(server: Server, cases: Sequence[Case]) -> None:
    for case in cases:
        check_reply(case, server.ok("/generate", request_for(case)))


def check_together(server: Server, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """Submits all at once, and returns the replies."""
    requests = [request_for(case) for case in cases]
    lists = {key: [request[key] for request in requests] for key in requests[0]}
    replies: list[dict[str, Any]] = server.ok("/generate", lists)
    for case, reply in zip(cases, replies, strict=True):
        check_reply(case, reply)
    return replies
