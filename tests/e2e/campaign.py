"""Long trials of failure handling, on CPU ranks. Each ends with an error at the first thing wrong.

    python3 tests/e2e/campaign.py faults [--count 200] [--seed 1]
    python3 tests/e2e/campaign.py overload [--minutes 20]

`faults` kills, freezes and cuts at random, under load, across three network namespaces.
`overload` runs 32 ranks with more requests than fit, very long prefills and pauses, and no fault.
"""

import argparse
import os
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from faults import Cell, Client, Load, send
from namespaces import Lan, lan

# In each, nodes 1 and 2 exchange messages in every step, so a cut between them must show.
LAYOUTS = [
    "--tp 6 --dp 2 --enable-dp-attention",
    "--tp 2 --pp 3",
    "--tp 6 --dp 3 --enable-dp-attention",
    "--tp 6 --dp 6 --enable-dp-attention --ep 6 --moe-a2a-backend deepep",
    "--tp 2 --dp 2 --enable-dp-attention --ep 2 --moe-a2a-backend deepep --pp 3",
]
RANKS, NODES, GRACE = 6, 3, 2


class Fault(NamedTuple):
    name: str
    strike: Callable[[], None]
    kind: str
    culprits: Callable[[list[int]], bool]
    mend: Callable[[], object] = lambda: None  # Once the verdict is in.


class Outcome(NamedTuple):
    name: str
    to_verdict: float  # Seconds.
    to_ready: float  # From the verdict.


def faults_for(cell: Cell, network: Lan, pids: list[int], chance: random.Random) -> list[Fault]:
    rank, node = chance.randrange(RANKS), chance.randrange(1, NODES)

    def signalling(number: signal.Signals) -> Callable[[], None]:
        return lambda: send([pids[rank]], number)

    def that_rank(ranks: list[int]) -> bool:
        return ranks == [rank]

    def that_node(ranks: list[int]) -> bool:
        return ranks == [2 * node, 2 * node + 1]

    return [
        Fault("kill a rank", signalling(signal.SIGKILL), "rank_crashed", that_rank),
        Fault("freeze a rank", signalling(signal.SIGSTOP), "rank_stalled", that_rank),
        Fault(
            "kill a node",
            cell.nodes[node].process.kill,
            "node_lost",
            that_node,
            lambda: cell.start_node(node),
        ),
        Fault(
            "cut off a node",
            lambda: network.set_plugged(node, False),
            "node_unreachable",
            that_node,
            lambda: network.set_plugged(node, True),
        ),
        Fault(
            "cut one link",
            lambda: network.set_pair(1, 2, reachable=False),
            "link_stalled",
            lambda ranks: bool(ranks) and {rank // 2 for rank in ranks} <= {1, 2},
            lambda: network.set_pair(1, 2, reachable=True),
        ),
    ]


def dealt(chance: random.Random, kinds: int) -> Iterator[int]:
    """Every kind once, in a random order, over and over."""
    while True:
        yield from chance.sample(range(kinds), kinds)


def suffer(client: Client, fault: Fault) -> Outcome:
    before = client.ok("/cluster")["incidents_total"]
    struck = time.time()
    fault.strike()
    incident = client.incident(before)
    assert incident["kind"] == fault.kind and fault.culprits(incident["ranks"]), (fault, incident)
    fault.mend()
    step = client.once("ready")["ranks"][-1]["step"]
    ready = time.time()
    # Otherwise the same requests meet fault after fault, and are in the end blamed for them.
    cluster = client.watch(lambda now: now["ranks"][-1]["step"] > step + 8, "more steps")
    assert cluster["incidents_total"] == before + 1, cluster["incidents"][-2:]
    return Outcome(fault.name, incident["time"] - struck, ready - incident["time"])


def run_faults(layout: str, count: int, seed: int) -> tuple[list[Outcome], int]:
    """The outcomes, and how many replies were checked."""
    chance = random.Random(f"{seed} {layout}")
    flags = [*layout.split(), "--stall-grace", GRACE, "--max-restarts", count]
    flags += ["--max-replays", count]
    with lan(NODES) as network, Cell(*flags, network=network) as cell:
        client = cell.ready()
        outcomes = []
        with Load(client, clients=6) as load:
            for _, kind in zip(range(count), dealt(chance, 5), strict=False):
                fault = faults_for(cell, network, client.pids(), chance)[kind]
                time.sleep(chance.random() / 4)
                outcomes.append(suffer(client, fault))
                print(f"{layout}: {outcomes[-1]}", flush=True)
        assert client.settled_cluster()["load"]["used_tokens"] == 0
        return outcomes, sum(load.replies)


def campaign(count: int, seed: int) -> None:
    shares = [len(range(index, count, len(LAYOUTS))) for index in range(len(LAYOUTS))]
    with ThreadPoolExecutor(len(LAYOUTS)) as pool:
        results = list(pool.map(run_faults, LAYOUTS, shares, [seed] * len(LAYOUTS)))
    by_name = defaultdict(list)
    for outcomes, _ in results:
        for outcome in outcomes:
            by_name[outcome.name].append(outcome)

    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} | {max(seconds):.2f}"

    print("| Fault | Times | Verdict, median | Worst | Ready again, median | Worst |")
    for name, all_of in sorted(by_name.items()):
        _, to_verdict, to_ready = map(list, zip(*all_of, strict=True))
        print(f"| {name} | {len(all_of)} | {spread(to_verdict)} | {spread(to_ready)} |")
    print(f"{sum(replies for _, replies in results)} replies were the reference's")


def overload(minutes: float) -> None:
    flags = "--tp 16 --pp 2 --dp 2 --enable-dp-attention --max-running-requests 8"
    flags += " --chunked-prefill-size 20000 --json-model-override-args"
    long_prompt = {"input_ids": [7] * 10_000, "sampling_params": {"max_new_tokens": 1}}
    with Cell(*flags.split(), '{"max_position_embeddings": 10240}', nodes=4) as cell:
        client = cell.ready()
        everyone = [node.process.pid for node in client.nodes] + client.pids()
        start, pauses = time.monotonic(), 0
        prefills: list[float] = []
        with Load(client, clients=12) as load:
            while (began := time.monotonic()) < start + 60 * minutes:
                client.ok("/generate", long_prompt)
                prefills.append(time.monotonic() - began)
                if time.monotonic() > start + 300 * pauses:
                    send(everyone, signal.SIGSTOP)
                    time.sleep(45)  # Longer than a stall and its grace together.
                    send(everyone, signal.SIGCONT)
                    pauses += 1
                load.wait_for_replies()
                assert client.ok("/cluster")["incidents"] == []
                print(
                    f"{time.monotonic() - start:.0f} s, load {os.getloadavg()[0]:.0f}", flush=True
                )
        assert not any("error" in node.log for node in client.nodes)
    print(f"no alarm: {sum(load.replies)} exact replies, {pauses} pauses of 45 s, ", end="")
    print(f"{len(prefills)} prefills of 10,000 tokens that took up to {max(prefills):.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trial", choices=["faults", "overload"])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    if arguments.trial == "faults":
        campaign(arguments.count, arguments.seed)
    else:
        overload(arguments.minutes)
    print(
        f"load average of the last 15 minutes: {os.getloadavg()[2]:.1f} on {os.cpu_count()} cores"
    )
