"""A subscriber that follows the KV events knows what the prefix cache holds."""

import json
import random
import signal
import urllib.request
from contextlib import contextmanager, suppress
from socket import create_server

import msgspec
import pytest
import zmq
from cell import PATIENCE, eventually, free_port, run, serving
from faults import MODEL, Client, send
from reference import EXACT, FOLDER

PAGE = 4


# The members that SGLang's types or vLLM's require.
class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str | None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    dp_rank: int


@contextmanager
def connected(kind, endpoint):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.rcvtimeo, socket.linger = int(PATIENCE * 1000), 0
        socket.connect(endpoint)
        yield socket


def replay(endpoint, first=0):
    """The messages from that number on, as (topic, number, payload)."""
    with connected(zmq.DEALER, endpoint) as socket:
        socket.send_multipart([b"no", b"request", b"at all"])
        socket.send_multipart([b"", first.to_bytes(8, "big")])
        messages = []
        while (frames := socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[0] == b""
            messages.append(frames[1:])
        return messages


def cached_prefixes(endpoint, rank=0):
    """What the events so far say that each medium holds."""
    prefixes, media = {None: ()}, {}
    for number, (_, sequence, payload) in enumerate(replay(endpoint)):
        batch = msgspec.msgpack.decode(payload, type=Batch)
        assert (int.from_bytes(sequence, "big"), batch.dp_rank) == (number, rank)
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                media.clear()
            elif isinstance(event, BlockRemoved):
                for block in event.block_hashes:
                    media[event.medium].remove(prefixes[block])
            else:
                assert len(event.token_ids) == event.block_size * len(event.block_hashes)
                for index, block in enumerate(event.block_hashes):
                    tokens = event.token_ids[: (index + 1) * event.block_size]
                    prefixes[block] = (*prefixes[event.parent_block_hash], *tokens)
                    media.setdefault(event.medium, set()).add(prefixes[block])
    return {medium: held for medium, held in media.items() if held}


def generate(server, prompt, salt=""):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}, "cache_salt": salt}
    return server.ok("/generate", body)["meta_info"]["cached_tokens"]


def pages_of(prompt):
    return {tuple(prompt[:end]) for end in range(PAGE, len(prompt) + 1, PAGE)}


def two_free_ports():
    """The first of two in a row."""
    while True:
        port = free_port()
        with suppress(OSError), create_server(("127.0.0.1", port + 1)):
            return port


def test_events_follow_both_tiers_a_flush_and_a_restart(tmp_path):
    live, past = f"tcp://127.0.0.1:{free_port()}", f"ipc://{tmp_path}/replay"
    config = {"publisher": "zmq", "endpoint": live, "bind": True, "replay_endpoint": past}
    flags = ["--page-size", PAGE, "--max-total-tokens", 64, "--enable-hierarchical-cache"]
    flags += ["--hicache-ratio", 1, "--kv-events-config", json.dumps(config | {"topic": "kv"})]
    with serving(FOLDER / MODEL, *EXACT, *flags) as server, connected(zmq.SUB, live) as subscriber:
        subscriber.subscribe(b"kv")
        cell = Client(server.nodes)
        generate(cell, [9] * 16, salt="private")
        draw = random.Random(0)
        prompts = [[first] * 8 + draw.choices(range(50), k=8) for first in [1, 2, 3, 4] * 3]
        for prompt in prompts + prompts[-5:]:
            generate(cell, prompt)

        load = cell.settled_cluster()["load"]
        held = cached_prefixes(past)
        assert load["reloaded_tokens"] > 0
        assert {medium: len(pages) * PAGE for medium, pages in held.items()} == {
            "GPU": load["idle_tokens"],
            "CPU_PINNED": load["host_tokens"],
        }
        assert pages_of(prompts[-1]) <= held["GPU"]
        hosted = max(held["CPU_PINNED"], key=len)
        assert generate(cell, [*hosted, 1]) == len(hosted)
        message = subscriber.recv_multipart()
        assert replay(past, int.from_bytes(message[1], "big"))[0] == message

        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            cell.url + "/flush_cache", timeout=PATIENCE
        ).close()
        generate(cell, [9] * 16, salt="private")
        generate(cell, prompts[0])
        eventually(lambda: cached_prefixes(past) == {"GPU": pages_of(prompts[0])}, "one prompt")
        send(cell.pids(), signal.SIGKILL)
        eventually(lambda: cached_prefixes(past) == {}, "an empty cache")


@pytest.mark.parametrize(
    "layout",
    [("--tp", 2, "--dp", 2, "--enable-dp-attention"), ("--dp", 2)],
    ids=["lanes", "replicas"],
)
def test_each_data_parallel_rank_has_its_own_stream(tmp_path, layout):
    port = two_free_ports()
    past = [f"tcp://127.0.0.1:{port + rank}" for rank in range(2)]
    config = {"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/live"}
    config |= {"replay_endpoint": past[0]}
    flags = ("--page-size", PAGE, "--kv-events-config", json.dumps(config))
    with serving(FOLDER / MODEL, *EXACT, *layout, *flags) as server:
        prompts = [[first] * 8 for first in range(4)]
        generate_all = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
        server.ok("/generate", generate_all)

        def are_shared_out():
            streams = cached_prefixes(past[0]), cached_prefixes(past[1], rank=1)
            one, other = (stream.get("GPU", set()) for stream in streams)
            return one and other and one ^ other == set().union(*map(pages_of, prompts))

        eventually(are_shared_out, "each prompt to be on one rank")
        assert {path.name for path in tmp_path.iterdir()} == {"live", "live_dp1"}


def test_a_full_queue_tells_subscribers_to_forget(tmp_path):
    past = f"ipc://{tmp_path}/replay"
    config = {"publisher": "zmq", "endpoint": f"ipc://{tmp_path}/live", "replay_endpoint": past}
    flags = ("--page-size", 1, "--kv-events-config", json.dumps(config | {"max_queue_size": 1}))
    with serving(FOLDER / MODEL, *EXACT, *flags) as server:
        eventually(lambda: replay(past), "the first batch")
        generate(server, [1] * 100)
        server.nodes[0].wait_for_log("KV events were lost")
        batches = [msgspec.msgpack.decode(payload, type=Batch) for *_, payload in replay(past, 1)]
    assert AllBlocksCleared() in [batch.events[0] for batch in batches]


def test_an_endpoint_that_cannot_be_used_stops_the_launch():
    config = json.dumps({"publisher": "zmq", "endpoint": "tcp://127.0.0.1"})
    result = run("serve", FOLDER / MODEL, *EXACT, "--port", 0, "--kv-events-config", config)
    assert result.returncode != 0 and "it must be ipc://PATH or tcp://HOST:PORT" in result.stderr
