"""Keepers hold the weights through a restart, so that new ranks read no checkpoint."""

import re
import shutil
import signal
from pathlib import Path

import pytest
from exchanges import layout_flags, skewed_copy
from faults import CASES, MODEL, Cell, keepers_of, last_words, send, wait_until_gone
from reference import FOLDER, cases_of, check_together, request_for

LOADS = re.compile(r"rank (\d+).* loading its weights")
MOVING = ["--enable-eplb", "--eplb-rebalance-num-iterations", 10, "--ep-num-redundant-experts", 4]


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FOLDER / MODEL, tmp_path / "model")


def kill_a_rank(client):
    epoch = client.ok("/cluster")["epoch"]
    send(client.pids()[-1:], signal.SIGKILL)
    client.once("ready", epoch + 1)


@pytest.mark.parametrize(
    ("name", "layout", "nodes"),
    [
        (MODEL, "--tp 2 --pp 2", 2),
        ("deepseek_v3_fp8", "--tp 2 --ep 2", 1),
        ("formats/glm_nvfp4", "", 1),
    ],
)
def test_a_stream_goes_on_without_the_checkpoint(tmp_path, name, layout, nodes):
    folder = shutil.copytree(FOLDER / name, tmp_path / "model")
    faults = ["--inject-fault", "crash,step=5", "--inject-fault", "device,step=8,epoch=2"]
    with Cell("--model-path", folder, *layout.split(), *faults, nodes=nodes) as cell:
        client = cell.ready()
        shutil.rmtree(folder)
        client.check_stream(cases_of(name)[-1])
        assert client.ok("/cluster")["restarts"] == 2


def test_packed_weights_are_kept_read_only_and_no_keeper_maps_them(model):
    with Cell("--model-path", model, "--dtype", "bfloat16", "--quantization", "int4") as cell:
        client = cell.ready()
        before = client.ok("/generate", request_for(CASES[3]))["meta_info"]
        shutil.rmtree(model)
        kill_a_rank(client)
        after = client.ok("/generate", request_for(CASES[3]))["meta_info"]
        assert after["output_token_logprobs"] == before["output_token_logprobs"]

        def mappings(pid):
            lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
            return [line.split()[1] for line in lines if "lockstep-weights" in line]

        [rank], [keeper] = client.pids(), keepers_of(cell.nodes[0].process.pid)
        assert (mappings(rank), mappings(keeper)) == (["r--s"], [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_only_the_rank_of_a_lost_keeper_loads_again(number):
    with Cell("--tp", 3) as cell:
        client, node = cell.ready(), cell.nodes[0]
        keeper = keepers_of(node.process.pid)[1]
        send([keeper], number)
        client.check_stream(CASES[2])
        assert client.ok("/cluster")["incidents"] == []
        kill_a_rank(client)
        wait_until_gone([keeper])
        kill_a_rank(client)
        client.check_stream(CASES[2])
        assert LOADS.findall(node.log) == ["1"]
        assert "the keeper of rank 1's weights" in node.log


def test_a_rank_loads_no_other_checkpoint_than_its_peers_hold(model):
    with Cell("--model-path", model, "--tp", 2, "--max-restarts", 1) as cell:
        client, node = cell.ready(), cell.nodes[0]
        weights = model / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\x80\x3f")
        send(keepers_of(node.process.pid)[:1] + client.pids()[:1], signal.SIGKILL)
        assert f"the weight files in {model} have changed" in last_words(node)


def test_experts_that_have_moved_are_kept_where_they_are(tmp_path):
    cases = skewed_copy(tmp_path / "model", "skewed_always")
    flags = ["--model-path", tmp_path / "model", *layout_flags("counted", 4), *MOVING]
    with Cell(*flags) as cell:
        client = cell.ready()
        check_together(client, cases)
        assert client.settled_cluster()["balance"]["moved_experts"] > 0
        shutil.rmtree(tmp_path / "model")
        kill_a_rank(client)
        check_together(client, cases)


@pytest.mark.parametrize(("name", "op"), [(MODEL, "move.import"), ("formats/awq", "move.export")])
def test_only_the_experts_of_a_broken_move_are_read_again(name, op):
    cases = cases_of(name)
    flags = ["--model-path", FOLDER / name, *layout_flags("counted", 4), *MOVING]
    faults = [f"--inject-fault=crash,rank={rank},op={op}" for rank in range(4)]
    with Cell(*flags, *faults) as cell:
        client = cell.ready()
        check_together(client, cases)
        client.once("ready", epoch=2)
        check_together(client, cases)
        log = cell.nodes[0].log
    counts = [int(count) for count in re.findall(r"loading (\d+) matrices of experts", log)]
    # An expert has three, and two steps may be in flight.
    assert counts and set(counts) <= {3, 6} and not LOADS.search(log)
