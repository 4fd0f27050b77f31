"""Each deployment's kind of failure, injected into its own layout, gets the right verdict."""

import json
import re
from contextlib import ExitStack

import deployments
import pytest
from cell import ROOT, Node, free_port
from faults import CASES, MODEL, ON_CPU, Cell, Client, common_cause
from namespaces import two_hosts
from reference import FOLDER, cases_of, check_reply, check_together, request_for


@pytest.mark.parametrize("fault", ["skip", "resize"])
@pytest.mark.parametrize("op", ["embed.reduce", "sample.broadcast"])
def test_a_rank_that_skips_or_resizes_a_startup_collective(fault, op):
    with two_hosts("bond0") as hosts, ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            flags = deployments.tp16(
                FOLDER / "deepseek_v2_lite", f"{hosts[0].address}:20000", rank, "0.0.0.0", 40000
            )
            flags += [*ON_CPU, "--inject-fault", f"{fault},rank=11,op={op}"]
            node = Node("serve", *flags, env=deployments.TP16_ENVIRONMENT, prefix=host.prefix)
            nodes.append(stack.enter_context(node))
        cause = common_cause(nodes)
        assert cause.startswith("rank 11 on node-1 fell out of step with the group for tensor")
        assert f"entered {op} of round 3" in cause
        assert all(f"collective_mismatch: {cause}" in node.log for node in nodes)
        print(nodes[1].log)


def test_one_pairs_combine_is_lost_and_the_next_dispatch_waits(tmp_path):
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_text("".join(json.dumps(request_for(case)) + "\n" for case in CASES))
    combine = "layers.1.moe.combine"  # Layer 0 is dense.
    with two_hosts("eth0") as hosts, ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            flags = deployments.offline_ep16(FOLDER / MODEL, 12768, rank)
            flags += [
                *ON_CPU,
                f"--master-addr={hosts[0].address}",
                "--incident-dir",
                tmp_path / "i",
            ]
            flags += ["--input", requests, "--output", replies, "--stall-grace", 1]
            flags += ["--inject-fault", f"drop,rank=3,peer=11,op={combine}"]
            env = deployments.OFFLINE_EP16_ENVIRONMENT
            nodes.append(stack.enter_context(Node("generate", *flags, env=env, prefix=host.prefix)))
        assert [node.wait() for node in nodes] == [0, 0]
        [saved] = (tmp_path / "i").iterdir()
        verdict = json.loads(saved.read_text())["verdict"]
        assert (verdict["kind"], verdict["ranks"], verdict["op"]) == (
            "link_stalled",
            [3, 11],
            combine,
        )
        assert re.match(
            r"a message from rank 3 on node-0 .* to rank 11 on node-1", verdict["message"]
        )
        assert any(wait.startswith("ranks 0-7 wait in layers.2.moe.") for wait in verdict["waits"])
        assert all(verdict["message"] in node.log for node in nodes)
        print(nodes[1].log)
    for case, line in zip(CASES, replies.read_text().splitlines(), strict=True):
        check_reply(case, json.loads(line))


def test_no_imex_channel_stops_the_cell_of_two_nodes_and_not_that_of_one():
    root = ROOT / "tests/preflight/machines/gb200_without_imex"

    def flags(ranks):
        words = f"--dialect trtllm --tp_size {ranks} --ep_size {ranks} --enable_attention_dp"
        return [*words.split(), "--system-root", root]

    with Cell(*flags(8), nodes=2) as decode:
        cause = common_cause(decode.start())
        assert "no usable IMEX channel" in cause and "mknod" in cause
        print(decode.nodes[0].log)
    with Cell(*flags(4)) as prefill:
        prefill.ready().check_stream(CASES[4])


def test_an_illegal_access_in_the_first_stage_of_pp4_dp8():
    """On CPU ranks, where it is a segmentation fault. test_gpu_faults.py has it in a CUDA graph."""
    leader = f"127.0.0.1:{free_port()}"
    fault = ["--inject-fault", "device,rank=1,step=6,op=layers.0.attention.attend"]
    with ExitStack() as stack:
        launches = [
            deployments.pp4_dp8(FOLDER / "deepseek_v32", leader, rank) for rank in (3, 2, 1, 0)
        ]
        nodes = [stack.enter_context(Node("serve", *flags, *ON_CPU, *fault)) for flags in launches]
        client = Client(nodes[::-1])
        check_together(client, cases_of("deepseek_v32"))
        incident = client.incident()
    assert (incident["ranks"], incident["op"]) == ([1], "layers.0.attention.attend")
    assert "signal 11" in incident["message"]
