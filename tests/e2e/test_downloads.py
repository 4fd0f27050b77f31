"""A node that downloads the model is waited for, and is named if it dies."""

import time
from contextlib import ExitStack, contextmanager

import pytest
from cell import Node, Server, free_port
from mock_hub import MODEL, slow_hub
from reference import FOLDER

CHECKPOINT = FOLDER / "deepseek_v2_lite"
TIMEOUT = 4


@contextmanager
def cell_of(nodes, tmp_path, timeout=TIMEOUT):
    """Yields the hub, and a function that starts a node with the model from it or from a folder."""
    words = ["serve", "--device", "cpu", "--port", 0, "--skip-tokenizer-init", "--tp", nodes]
    words += ["--nnodes", nodes, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    words += ["--dist-timeout", timeout]
    with slow_hub(CHECKPOINT, tmp_path) as hub, ExitStack() as stack:

        def start(rank, model=CHECKPOINT):
            flags = ["--node-rank", rank, "--model-path", model]
            return stack.enter_context(Node(*words, *flags, env=hub.env))

        yield hub, start


@pytest.mark.parametrize("slow", [[0], [1], [0, 1]], ids=["leader", "follower", "one_cache"])
def test_a_download_may_outlast_the_join_timeout(tmp_path, slow):
    with cell_of(3, tmp_path) as (hub, start):
        nodes = [start(rank, MODEL if rank in slow else CHECKPOINT) for rank in range(3)]
        nodes[2].wait_for_log(rf"node {slow[0]} \(.*\) is downloading the model: .* of ")
        if 1 in slow:
            nodes[0].wait_for_log(r"node 1 \(.*\) is downloading the model")
        time.sleep(TIMEOUT + 0.5)
        hub.hurry.set()
        request = {
            "input_ids": [5, 6],
            "sampling_params": {"max_new_tokens": 2, "ignore_eos": True},
        }
        assert len(Server(nodes).ok("/generate", request)["output_ids"]) == 2
        assert not any("silent" in node.log for node in nodes)


def test_a_node_that_dies_while_it_downloads_is_named_and_may_come_back(tmp_path):
    with cell_of(2, tmp_path / "0", 60) as first, cell_of(2, tmp_path / "1", 60) as second:
        cells = list(enumerate([first, second]))  # In each, the node of that number dies.
        dying = [start(rank, MODEL) for rank, (_, start) in cells]
        waiting = [start(1 - rank) for rank, (_, start) in cells]
        for victim, witness in zip(dying, waiting, strict=True):
            witness.wait_for_log("is downloading the model")
            victim.process.kill()
        for rank, (hub, start) in cells:
            waiting[rank].wait_for_log(rf"node {rank} \(.*\) has been silent for 10 s")
            hub.hurry.set()
            again = start(rank, MODEL)
            (waiting[rank] if rank else again).wait_for_log("ready at")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_download_ends_when_another_node_cannot_start(tmp_path, failing):
    with cell_of(2, tmp_path) as (_, start):
        downloading = start(1 - failing, MODEL)
        start(failing, tmp_path / "absent")
        assert downloading.wait() == 2
        cause = downloading.log.splitlines()[-1]
    assert f"node {failing}" in cause and "absent" in cause and "does not exist" in cause
