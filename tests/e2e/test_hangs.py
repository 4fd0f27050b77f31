"""Nothing hangs, nothing is left behind, and what is merely slow raises no alarm."""

import fcntl
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import exchanges
import pytest
from cell import PATIENCE, PROGRAM, Server, eventually, free_port
from faults import (
    CASES,
    MODEL,
    Cell,
    Load,
    children_of,
    common_cause,
    last_words,
    ranks_of,
    send,
    wait_until_gone,
)
from namespaces import lan
from reference import FOLDER, check_reply, check_together, request_for

QUICK = ("--stall-timeout", 1, "--stall-grace", 0)
ATTENTION = "layers.1.attention"


@pytest.mark.parametrize("role", ["leader", "follower", "rank"])
@pytest.mark.parametrize("phase", ["verify", "connect", "rehearse", "load", "ready"])
def test_no_process_outlives_a_kill(phase, role):
    # One rank is stuck, or stopped, so that the cell stays in that phase.
    fault = f"{'hang' if role == 'leader' else 'freeze'},rank=2,phase={phase}"
    flags = ["--tp", 4, "--inject-fault", fault, "--max-restarts", 0, "--stall-timeout", 1000]
    with Cell(*flags, nodes=2) as cell, ThreadPoolExecutor(1) as pool:
        client = cell.client()
        pool.submit(client.request, "/generate", request_for(CASES[0]))
        cell.nodes[1].wait_for_log("injecting the fault")
        supervisors = [node.process.pid for node in client.nodes]
        eventually(lambda: all(len(ranks_of(pid)) == 2 for pid in supervisors), "the ranks")
        ranks = [rank for pid in supervisors for rank in ranks_of(pid)]
        children = [child for pid in supervisors for child in children_of(pid)]
        assert len(children) == 8  # Each rank has its keeper.
        victim = {"leader": supervisors[0], "follower": supervisors[1], "rank": ranks[1]}[role]
        send([victim], signal.SIGKILL)
        wait_until_gone(supervisors + children)
        assert all(node.wait() != 0 for node in client.nodes)


def test_restarts_leave_no_shared_memory_or_descriptors():
    def shared(pids):
        rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        return [row for row in rows if int(row[4]) in pids]

    with Cell("--tp", 2, "--max-restarts", 50) as cell:
        client = cell.ready()
        leader = cell.nodes[0].process.pid
        ranks, held = [], []
        for epoch in range(1, 11):
            client.once("ready", epoch)
            links = []
            for descriptor in Path(f"/proc/{leader}/fd").iterdir():
                with suppress(FileNotFoundError):
                    links.append(str(descriptor.readlink()))
            held.append(sum(link.startswith(("/memfd", "pipe")) for link in links))
            ranks += client.pids()
            assert shared(ranks)
            assert "/dev/shm" not in Path(f"/proc/{ranks[-1]}/maps").read_text()
            send(ranks[-1:] if epoch < 10 else [leader], signal.SIGKILL)
        wait_until_gone(ranks)
        eventually(lambda: not shared(ranks), "the segments to go")
        assert len(set(held)) == 1
        # Its ports are free at once.
        cell.start_node(0, "--port", client.port)
        cell.ready().check_stream(CASES[0])


@pytest.mark.parametrize("loaded", [False, True], ids=["idle", "loaded"])
@pytest.mark.parametrize("fault", ["stop", "cut"])
def test_a_frozen_rank_or_a_cut_link_is_named_and_survived(fault, loaded):
    with lan(2) as network, Cell("--tp", 4, "--stall-grace", 1, network=network) as cell:
        client = cell.ready()
        with Load(client) if loaded else nullcontext():
            if fault == "stop":
                send(client.pids()[3:], signal.SIGSTOP)
            else:
                network.set_plugged(1, False)
            incident = client.incident()
            expected = ("rank_stalled", [3]) if fault == "stop" else ("node_unreachable", [2, 3])
            assert (incident["kind"], incident["ranks"]) == expected
            assert incident["hosts"] == ["node-1"]
            if fault == "cut":
                client.once("recovering")
                assert client.request("/health")[0] == 503
                network.set_plugged(1, True)
            client.once("ready", epoch=2)
            client.check_stream(CASES[1])
        assert incident["kind"] in cell.nodes[1].log


def test_a_node_that_is_cut_off_as_it_joins_names_the_cause():
    with lan(2) as network, Cell("--tp", 2, "--stall-timeout", 1, network=network) as cell:
        follower = cell.start()[1]
        # No pause between looks: the leader's first pulse comes within a tenth of a second.
        deadline = time.monotonic() + PATIENCE
        while "joined the cell" not in follower.log:
            assert time.monotonic() < deadline
        network.set_plugged(1, False)
        eventually(
            lambda: "lost the connection" in follower.log or "unreachable" in follower.log,
            "it to notice",
        )
        assert "node_unreachable: node 0" in follower.log
        network.set_plugged(1, True)


@pytest.mark.parametrize("layout", ["--tp 4", "--pp 4"])
def test_a_wedged_thread_is_named_and_not_those_that_wait_for_it(layout):
    fault = f"hang,rank=1,step=3,op={ATTENTION}.norm"
    with Cell(*layout.split(), "--inject-fault", fault, "--max-restarts", 0, *QUICK) as cell:
        client = cell.ready()
        events = list(client.stream(request_for(CASES[0])))
        cause = last_words(cell.nodes[0])
        assert re.match(f"rank 1 on \\S+ stalled in step 3 at {ATTENTION}.norm", cause)
        assert events[-1]["error"]["message"] == cause
        assert re.search(r"ranks? [-\d, ]+ waits? in \S+ of step 3 for rank 1", cell.nodes[0].log)


def test_a_wedged_leader_turns_unhealthy_and_exits_if_it_lasts():
    faults = ["--inject-fault", "hang,rank=leader,step=2,seconds=5"]
    faults += ["--inject-fault", "hang,rank=leader,step=30"]
    with Cell(*faults, "--stall-timeout", 1, "--stall-grace", 8) as cell:
        client = cell.ready()
        pids = client.pids()
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(client.check_stream, CASES[0])
            assert client.once("stalled")["incidents"][0]["kind"] == "leader_stalled"
            stream.result()
            assert client.once("ready")["incidents"][0]["outcome"] == "resolved"
            stream = pool.submit(client.check_stream, CASES[0])
            assert "has not come back" in last_words(cell.nodes[0])
            assert stream.exception()
        wait_until_gone(pids)


def test_slow_loading_shows_progress_and_is_no_stall():
    with Cell("--tp", 2, "--inject-fault", "slow,rank=1,seconds=20", *QUICK) as cell:
        client = cell.ready()
        assert len(set(re.findall(r"loading weights: (\d+)%", cell.nodes[0].log))) > 1
        assert client.ok("/cluster")["incidents"] == []


def test_stopped_loading_is_named_with_file_and_offset():
    with Cell("--tp", 2, "--inject-fault", "hang,rank=1,phase=load", *QUICK, nodes=2) as cell:
        cause = common_cause(cell.start())
    offset, tensor = re.search(
        r"rank 1 .*model.safetensors at byte (\d+) \((\S+)\)\)", cause
    ).groups()
    assert int(offset) == place_of(tensor, FOLDER / MODEL / "model.safetensors")


def place_of(tensor, path):
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    return start + json.loads(content[8:start])[tensor]["data_offsets"][0]


def test_a_pause_of_all_processes_is_no_stall():
    with Cell("--tp", 4, nodes=2) as cell:
        client = cell.ready()
        everyone = [node.process.pid for node in client.nodes] + client.pids()
        with Load(client) as load:
            load.wait_for_replies()
            send(everyone, signal.SIGSTOP)
            time.sleep(6)
            send(everyone, signal.SIGCONT)
            load.wait_for_replies()
        assert client.ok("/cluster")["incidents"] == []
        assert not any("error" in node.log for node in client.nodes)


# One attention op over this prompt takes far longer than the tests below allow for anything.
ENDLESS = ["--load-format", "dummy", "--chunked-prefill-size", -1, "--threads", 1]
ENDLESS += ["--json-model-override-args", '{"max_position_embeddings": 200000}']


def test_a_long_op_is_work_until_the_watchdog_timeout():
    with Cell(*ENDLESS, *QUICK, "--watchdog-timeout", 5, "--max-restarts", 0) as cell:
        status, error = cell.ready().request("/generate", {"input_ids": [7] * 190_000})
        assert status >= 500 and "attend: busy, but with no progress for 5 s" in error["message"]


def test_a_stopped_rank_does_not_hold_up_the_exit():
    with Cell("--tp", 2) as cell:
        pids = cell.ready().pids()
        send(pids, signal.SIGSTOP)
        assert cell.nodes[0].stop() == 0
        wait_until_gone(pids)


def test_a_full_log_pipe_holds_up_no_verdict(tmp_path):
    port = free_port()
    words = [PROGRAM, *Cell("--tp", 2, "--port", port, "--incident-dir", tmp_path).words]
    words += ["--inject-fault", "crash,step=3", "--max-restarts", 0]
    reader, writer = os.pipe()
    with subprocess.Popen(map(str, words), stderr=writer) as process:
        try:
            with open(reader, closefd=False) as log:
                next(line for line in log if "ready at" in line)
            os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
            status, error = Server([], port).request("/generate", request_for(CASES[0]))
            assert status >= 500 and "rank 0" in error["message"]
            assert process.wait(PATIENCE) == 1
        finally:
            process.kill()
            os.close(reader)
            os.close(writer)


@pytest.mark.parametrize("value", [b"\xc0\x7f", b"\x80\x7f"], ids=["nan", "infinity"])
@pytest.mark.parametrize("exchange", [None, *exchanges.FLAGS])
def test_logits_that_are_not_finite_fail_their_request_only(tmp_path, exchange, value):
    # From one token's embedding the value spreads to the router, the cache and the logits.
    model = shutil.copytree(FOLDER / MODEL, tmp_path / "model")
    weights = model / "model.safetensors"
    used = {token for case in CASES for token in case["prompt"] + case["tokens"]}
    token = min(set(range(2, 250)) - used)
    with weights.open("r+b") as file:
        file.seek(place_of("model.embed_tokens.weight", weights) + token * 40 * 2)
        file.write(value)
    poisoned = request_for(CASES[-1]) | {"input_ids": [*CASES[-1]["prompt"], token, 5]}
    layout = exchanges.layout_flags(exchange, 2) if exchange else []
    with Cell("--model-path", model, *layout, "--max-total-tokens", 400) as cell:
        client = cell.ready()
        with Load(client):
            for _ in range(4):
                status, error = client.request("/generate", poisoned)
                assert status >= 500 and "not finite" in error["message"]
                check_reply(CASES[-1], client.ok("/generate", request_for(CASES[-1])))
        check_together(client, CASES)
        cluster = client.settled_cluster()
        assert cluster["incidents"] == [] and cluster["load"]["used_tokens"] == 0
