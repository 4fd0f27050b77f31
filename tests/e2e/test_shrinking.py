"""A cell serves on without a node that it has lost, and grows again when the node returns."""

import json
import shutil

import pytest
from cell import eventually, run
from faults import CASES, MODEL, Cell, Load, children_of
from reference import FOLDER, check_together

QUICK = ("--rejoin-timeout", 0.2, "--stall-timeout", 2)
EXPERTS = "--enable-dp-attention --ep 4 --moe-a2a-backend deepep --enable-eplb"


def once_without(client, nodes):
    cluster = client.watch(
        lambda now: (now["state"], now["left_out_nodes"]) == ("ready", nodes), f"all but {nodes}"
    )
    return [(rank["node"], rank["stage"], rank["lane"]) for rank in cluster["ranks"]]


@pytest.mark.parametrize(
    ("layout", "smaller"),
    [
        (f"--tp 4 --dp 4 {EXPERTS}", [(0, 0, 0), (2, 0, 1), (3, 0, 2)]),
        ("--tp 2 --pp 2", [(0, 0, 0), (2, 0, 0), (3, 0, 0)]),
    ],
)
def test_four_nodes_lose_one_and_get_it_back(layout, smaller):
    with Cell(*layout.split(), *QUICK, nodes=4) as cell:
        client = cell.ready()
        whole = once_without(client, [])
        with Load(client, clients=3, cases=CASES[:6]) as load:
            load.wait_for_replies()
            cell.nodes[1].process.kill()
            assert once_without(client, [1]) == smaller
            load.wait_for_replies()
            assert client.request("/health") == (200, {"degraded": True, "left_out_nodes": [1]})
            assert "lockstep:left_out_nodes" in client.text("/metrics")
            cell.start_node(1)
            assert once_without(client, []) == whole
            load.wait_for_replies()
        assert client.request("/health") == (200, None)
        assert [one["kind"] for one in client.ok("/cluster")["incidents"]] == ["node_lost"]


def test_a_node_whose_rank_keeps_failing_is_left_out():
    faults = ["--inject-fault", "crash,rank=2,step=6,epoch=all", "--max-restarts", 4]
    with Cell("--tp", 3, *faults, nodes=3) as cell:
        client = cell.ready()
        client.check_stream(CASES[2])
        once_without(client, [2])
        assert [one["ranks"] for one in client.ok("/cluster")["incidents"]] == [[2]] * 3
        eventually(lambda: not children_of(cell.nodes[2].process.pid), "its keeper to end")


def test_a_cell_that_cannot_grow_serves_on_as_it_was(tmp_path):
    model = shutil.copytree(FOLDER / MODEL, tmp_path / "model")
    with Cell("--tp", 2, *QUICK, nodes=2) as cell:
        cell.start_node(0, "--model-path", model)
        client = cell.ready()
        cell.nodes[1].process.kill()
        once_without(client, [1])
        shutil.rmtree(model)
        cell.start_node(1)
        cell.nodes[0].wait_for_log("node 1 is left out until it is started again")
        check_together(client, CASES)
        assert once_without(client, [1]) == [(0, 0, 0)]


def test_plan_says_which_losses_a_cell_survives(model_files):
    def plan(nodes, *flags):
        words = ["plan", model_files / "DeepSeek-V3", "--nnodes", nodes, "--gpu", "h100"]
        words += [f"--{size}={8 * nodes}" for size in ("tp", "dp", "ep")]
        return run(*words, "--enable-dp-attention", "--moe-a2a-backend", "deepep", *flags).stdout

    # Its 671 billion bytes of weights pass the 640 GB of one node, with room on three.
    smaller = json.loads(plan(4, "--json"))["cells"][0]["smaller_layouts"]
    assert (smaller[0]["nodes"], smaller[0]["lanes"]) == (3, 24) and smaller[-1]["nodes"] > 1
    assert "It needs all its nodes: --min-nodes asks for all." in plan(3, "--min-nodes", 3)


def test_whole_stages_are_dropped_first():
    words = [
        "plan",
        FOLDER / MODEL,
        "--json",
        "--device",
        "cpu",
        "--tp",
        2,
        "--pp",
        4,
        "--nnodes",
        4,
    ]
    smaller = json.loads(run(*words).stdout)["cells"][0]["smaller_layouts"]
    assert [(one["stages"], one["lane_width"]) for one in smaller] == [(3, 2), (2, 2), (1, 2)]
