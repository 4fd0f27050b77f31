"""Times the first token of one long prompt: cold, cached on the device, and from the host tier.

Usage: python bench/prefix_cache.py URL, against a server with --enable-hierarchical-cache whose
--max-total-tokens holds one such prompt but not two.
"""

import argparse
import json
import random
import statistics
import time
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

ROUNDS = 5
PAUSE = 0.02  # Seconds. No request waits for the copies that the one before it left.


def timed_post(server: HTTPConnection, body: object) -> tuple[float, Any]:
    encoded = json.dumps(body).encode()
    begin = time.perf_counter()
    server.request("POST", "/generate", encoded)
    reply = server.getresponse().read()
    return time.perf_counter() - begin, json.loads(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    server = HTTPConnection(urlsplit(arguments.url).netloc, timeout=600)
    rng = random.Random(0)

    times: dict[str, list[float]] = {}
    cached: dict[str, int] = {}
    for _ in range(ROUNDS):
        first, second = (rng.choices(range(200), k=arguments.tokens) for _ in range(2))
        # The second prompt evicts the first, which in turn evicts the second as it comes back.
        for tier, ids in [("cold", first), ("device", first), ("cold", second), ("host", first)]:
            request = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
            time.sleep(PAUSE)
            elapsed, reply = timed_post(server, request)
            cached[tier] = reply["meta_info"]["cached_tokens"]
            times.setdefault(tier, []).append(elapsed)
    for tier, seconds in times.items():
        print(f"{tier:<8}{1e3 * statistics.median(seconds):8.1f} ms{cached[tier]:8} tokens cached")


if __name__ == "__main__":
    main()
