"""Operators' own launch commands run on CPU ranks and give transformers' answers."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import deployments
import pytest
from cell import PATIENCE, Node, Server, eventually, free_port, serving
from faults import wait_until_gone
from namespaces import two_hosts
from reference import (
    EXACT,
    FOLDER,
    TOLERANCE,
    cases_of,
    check_alone,
    check_reply,
    check_together,
    request_for,
)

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


def cells_once_all_have_transferred(router):
    def probe():
        cells = router.settled_cluster()["cells"]
        return all(cell["load"]["transferred_tokens"] > 0 for cell in cells) and cells

    return eventually(probe, "every cell to report a transfer")


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_four_prefill_and_eight_decode_ranks_match_one_rank(tmp_path, cache):
    name = "deepseek_v3"
    cases = cases_of(name)
    config = tmp_path / "config.yaml"
    config.write_text(deployments.disaggregated_config(FOLDER / name, free_port()))
    flags = ("--dialect", "trtllm", "--config", config, "--port", 0, *ON_CPU)
    flags += ("--transfer-timeout", PATIENCE)  # So that a busy machine makes none fail.
    flags += ("--kv-cache-dtype", "auto") if cache == "auto" else ()
    batch = {
        "input_ids": [case["prompt"] for case in cases],
        "sampling_params": {"temperature": 0, "max_new_tokens": 20},
        "return_logprob": True,
    }
    with serving(FOLDER / name, *EXACT, "--kv-cache-dtype", cache) as single:
        expected = single.ok("/generate", batch)
    with Node("serve", *flags) as launcher:
        router = Server([launcher])
        for reply, alone in zip(router.ok("/generate", batch), expected, strict=True):
            assert reply["output_ids"] == alone["output_ids"]
            got, wanted = (
                [entry[0] for entry in one["meta_info"]["output_token_logprobs"]]
                for one in (reply, alone)
            )
            assert got == pytest.approx(wanted, abs=TOLERANCE)
        check_together(router, cases if cache == "auto" else cases_of(f"{name}.fp8_cache"))
        cells = cells_once_all_have_transferred(router)
        assert [(cell["role"], len(cell["ranks"])) for cell in cells] == [
            ("prefill", 4),
            ("decode", 8),
        ]
        prefill, decode = (cell["load"] for cell in cells)
        assert prefill["failed_transfers"] == decode["failed_transfers"] == 0
        assert launcher.stop() == 0
    wait_until_gone([rank["pid"] for cell in cells for rank in cell["ranks"]])


def test_any_number_of_instances(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("context_servers: {num_instances: 2}\ngeneration_servers: {num_instances: 3}")
    flags = ("--dialect", "trtllm", "--config", config, "--port", 0, *ON_CPU)
    with Node("serve", FOLDER / MODEL, *flags) as launcher:
        router = Server([launcher])
        check_together(router, cases_of(MODEL))
        prompts = [case["prompt"][::-1] for case in cases_of(MODEL)]
        router.ok("/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 2}})
        cells = cells_once_all_have_transferred(router)
        assert [cell["role"] for cell in cells] == ["prefill"] * 2 + ["decode"] * 3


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
