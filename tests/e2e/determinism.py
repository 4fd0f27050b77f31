"""Asks for one reply again and again among random other traffic, and collects what differs."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cell import Server

FLAG = "--enable-deterministic-inference"
NEW_TOKENS = 24


def generate(server: Server, prompt: list[int], salt: str, tokens: int, seed: int = 1) -> Any:
    sampling = {"sampling_seed": seed, "top_p": 0.95, "max_new_tokens": tokens, "ignore_eos": True}
    request = {"input_ids": prompt, "sampling_params": sampling, "cache_salt": salt}
    return server.ok("/generate", request | {"return_logprob": True, "top_logprobs_num": 3})


def bits_of(reply: Any) -> str:
    """JSON keeps enough digits of a float32 to tell it from any other."""
    info = reply["meta_info"]
    return json.dumps([info["output_token_logprobs"], info["output_top_logprobs"]])


def replies_in_traffic(
    server: Server, runs: int, length: int, vocabulary: int, clients: int = 12
) -> list[Any]:
    """The prompt ends in tokens that the model generated, which another request may have cached."""
    start = random.Random(0).choices(range(vocabulary), k=length)
    prompt = start + generate(server, start, "first", NEW_TOKENS)["output_ids"]

    def run(index: int) -> Any:
        rng = random.Random(index + 1)
        other = rng.choices(range(vocabulary), k=rng.randint(1, length))
        salt = rng.choice(["shared", str(index), str(index), str(index)])
        before = rng.choice([other, other, start, prompt[: rng.randint(1, length)] + other[:9]])
        generate(server, before, salt, NEW_TOKENS if before is start else rng.randint(1, 40))
        return generate(server, prompt, salt, NEW_TOKENS)

    # Alone at first, then in a few, then in a crowd.
    replies = [run(0)]
    for count, indices in ((3, range(1, runs // 8)), (clients, range(runs // 8, runs))):
        with ThreadPoolExecutor(count) as pool:
            replies += pool.map(run, indices)
    cached = {reply["meta_info"]["cached_tokens"] for reply in replies}
    if not cached > {0}:
        raise RuntimeError(f"the runs lack a miss or a hit: {cached}")
    return replies


def count_results(replies: list[Any]) -> int:
    return len(set(map(bits_of, replies)))
