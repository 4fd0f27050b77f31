"""Operators' own launch commands run on CPU ranks and give transformers' answers."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import deployments
import pytest
from cell import PATIENCE, Node, Server, free_port
from namespaces import two_hosts
from reference import EXACT, FOLDER, cases_of, check_alone, check_reply, check_together, request_for

MODEL = "deepseek_v2_lite"
ON_CPU = ("--device", "cpu", *EXACT)
CRAMPED = ("--chunked-prefill-size", 24, "--max-total-tokens", 176, "--page-size", 4)


def check_tp16(port, cramped):
    server = Server([], port)
    ranks = server.ok("/cluster")["ranks"]
    assert [rank["node"] for rank in ranks] == [0] * 8 + [1] * 8
    assert len({rank["pid"] for rank in ranks}) == 16
    cases = cases_of(MODEL)
    check_alone(server, cases[-1:])
    replies = check_together(server, cases[:5] * 3 + cases)
    assert (sum(reply["meta_info"]["total_retractions"] for reply in replies) > 0) == cramped


def tp16_node(leader, node, host, port, cramped, prefix=()):
    flags = [*deployments.tp16(FOLDER / MODEL, leader, node, host, port), *ON_CPU]
    flags += CRAMPED if cramped else ()
    return Node("serve", *flags, env=deployments.TP16_ENVIRONMENT, prefix=prefix)


@pytest.mark.parametrize("cramped", [False, True], ids=["roomy", "chunked-and-retracted"])
def test_tp16_on_two_nodes_over_loopback(cramped):
    leader = f"127.0.0.1:{free_port()}"
    with (
        tp16_node(leader, 1, "127.0.0.1", 0, cramped) as follower,
        tp16_node(leader, 0, "127.0.0.1", 0, cramped) as head,
    ):
        check_tp16(Server([head]).port, cramped)
        assert head.stop() == 0
        assert follower.wait() == 0


@pytest.mark.parametrize("cramped", [False, True], ids=["roomy", "chunked-and-retracted"])
def test_tp16_across_two_network_namespaces(cramped):
    with two_hosts("bond0") as hosts:
        leader = f"{hosts[0].address}:20000"
        with (
            tp16_node(leader, 1, "0.0.0.0", 40000, cramped, hosts[1].prefix),
            tp16_node(leader, 0, "0.0.0.0", 40000, cramped, hosts[0].prefix) as head,
        ):
            # The client has to be inside node 0's namespace too.
            client = f"import {__name__}; {__name__}.check_tp16({Server([head]).port}, {cramped})"
            subprocess.run(
                [*hosts[0].prefix, sys.executable, "-c", client],
                cwd=Path(__file__).parent,
                timeout=PATIENCE,
                check=True,
            )


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
def test_offline_ep16_on_two_nodes(tmp_path, lanes):
    cases = cases_of("deepseek_v3")
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_text("".join(json.dumps(request_for(case)) + "\n" for case in cases))
    port = free_port()

    def node(rank):
        flags = deployments.offline_ep16(FOLDER / "deepseek_v3", port, rank, lanes)
        flags += [*ON_CPU, "--input", requests, "--output", replies]
        return Node("generate", *flags, env=deployments.OFFLINE_EP16_ENVIRONMENT)

    with node(1) as follower, node(0) as head:
        assert (head.wait(), follower.wait()) == (0, 0)
        assert "experts in 16 sets" in head.log
    for case, line in zip(cases, replies.read_text().splitlines(), strict=True):
        check_reply(case, json.loads(line))


def test_pp4_dp8_on_four_nodes():
    name = "deepseek_v32"
    leader = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                Node("serve", *deployments.pp4_dp8(FOLDER / name, leader, rank), *ON_CPU)
            )
            for rank in range(4)
        ]
        server = Server(nodes)
        assert len(server.ok("/cluster")["ranks"]) == 32
        check_together(server, cases_of(name) * 3)
