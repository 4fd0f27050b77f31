"""Real NCCL ranks, which share one GPU, are named when they fail and are recovered from."""

import json
import re
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import deployments
import pytest
from cell import Node, free_port
from faults import Cell, Client, send
from gpu import needs_gpu

needs_gpu()

TOKENS = 120
OP = "layers.1.attention.attend"


def test_a_device_fault_a_kill_and_a_freeze_under_one_stream(model_files):
    model = model_files / "DeepSeek-V2-Lite"
    flags = f"""--model-path {model} --load-format dummy --device cuda --dtype bfloat16
        --tp 2 --dp 2 --enable-dp-attention --pp 2 --cuda-graph-bs 1 4 --max-running-requests 8
        --chunked-prefill-size 512 --max-total-tokens 4096 --stall-grace 1 --share-gpus
        --inject-fault device,rank=0,step=10,op={OP}"""
    layers = ["--json-model-override-args", '{"num_hidden_layers": 4}']
    request = {"input_ids": list(range(5, 45))}
    request["sampling_params"] = {"max_new_tokens": TOKENS, "ignore_eos": True}
    blows = [(40, 3, signal.SIGKILL), (80, 1, signal.SIGSTOP)]  # After so many tokens.
    struck = []
    with Cell(*flags.split(), *layers, nodes=2) as cell:
        client = cell.ready()
        output = []
        for event in client.stream(request):
            assert event["output_ids"][: len(output)] == output
            output = event["output_ids"]
            if blows and len(output) >= blows[0][0]:
                _, rank, number = blows.pop(0)
                send([client.pids()[rank]], number)
                struck.append(time.time())
        assert len(output) == TOKENS
        incidents = client.ok("/cluster")["incidents"]
        print(cell.nodes[0].log)
        print(
            "verdicts after",
            [one["time"] - at for one, at in zip(incidents[1:], struck, strict=False)],
        )
        verdicts = [(one["kind"], one["ranks"]) for one in incidents]
        assert verdicts == [("device_fault", [0]), ("rank_crashed", [3]), ("rank_stalled", [1])]
        check_device_fault(incidents[0], step=10, op=OP)


def over_peer_memory(model_files, *flags, nodes=1):
    """Two lanes, with the device-initiated exchange in layers 1 and 2."""
    changes = {"num_hidden_layers": 3, "vocab_size": 8192, "eos_token_id": 1}
    words = f"""--model-path {model_files / "DeepSeek-V2-Lite"} --load-format dummy --device cuda
        --dtype bfloat16 --dp 2 --enable-dp-attention --moe-a2a-backend deepep --cuda-graph-bs 1
        --max-running-requests 8 --chunked-prefill-size 512 --max-total-tokens 4096
        --stall-grace 1 --share-gpus --json-model-override-args"""
    return Cell(*words.split(), json.dumps(changes), *flags, nodes=nodes)


def greedy(tokens):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"input_ids": list(range(5, 45)), "sampling_params": sampling}


def test_a_kill_and_a_freeze_while_kernels_wait_on_peer_memory(model_files):
    blows = [(10, 3, signal.SIGKILL), (25, 1, signal.SIGSTOP)]
    with over_peer_memory(model_files, "--tp", 4) as cell:
        client = cell.ready()
        for event in client.stream(greedy(40)):
            if blows and len(event["output_ids"]) >= blows[0][0]:
                _, rank, number = blows.pop(0)
                send([client.pids()[rank]], number)
        assert len(event["output_ids"]) == 40
        log = cell.nodes[0].log
        print(log)
        verdicts = [(one["kind"], one["ranks"]) for one in client.ok("/cluster")["incidents"]]
    assert verdicts == [("rank_crashed", [3]), ("rank_stalled", [1])]
    assert "all-reduces of up to 4.0 MiB go through peer memory" in log
    assert "exchange is device-initiated" in log
    assert "after all" not in log
    assert re.search(r"ranks 2-3 wait in layers.1.moe.dispatch of step \d+ for ranks 0-1", log)


@pytest.mark.parametrize("op", ["layers.2.moe.dispatch", "layers.1.moe.combine"])
def test_a_write_to_peer_memory_that_never_arrives_is_placed(model_files, op):
    flags = ["--tp", 4, "--disable-cuda-graph", "--inject-fault"]
    with over_peer_memory(model_files, *flags, f"drop,rank=3,peer=0,step=3,op={op}") as cell:
        client = cell.ready()
        assert len(client.ok("/generate", greedy(5))["output_ids"]) == 5
        print(cell.nodes[0].log)
        [incident] = client.ok("/cluster")["incidents"]
    assert (incident["kind"], incident["ranks"]) == ("link_stalled", [0, 3])
    assert (incident["step"], incident["op"]) == (3, op)
    assert re.search("from rank 3 .* to rank 0 ", incident["message"])


def test_all_ranks_leave_peer_memory_if_one_node_must(model_files):
    def logprobs(env):
        with over_peer_memory(model_files, "--tp", 2, "--pp", 2, nodes=2) as cell:
            cell.start_node(1, env=env)
            reply = cell.ready().ok("/generate", greedy(6) | {"return_logprob": True})
            warned = re.search("after all, .* rank [23] has NCCL_P2P_DISABLE", cell.nodes[0].log)
        assert bool(warned) == bool(env)
        return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]

    assert logprobs({"NCCL_P2P_DISABLE": "1"}) == pytest.approx(logprobs({}), abs=0.02)


def check_device_fault(incident, step, op):
    assert (incident["step"], incident["op"]) == (step, op)
    assert "illegal memory access" in incident["message"]
    steps = json.loads(Path(incident["file"]).read_text())["steps"]
    assert [one["graph"] for one in steps if one["step"] == step] == [1]


def test_an_illegal_access_in_a_graph_of_pp4_dp8(model_files):
    """The deployment's own 32 ranks, with a model and limits that fit on one GPU."""
    op = "layers.0.attention.attend"
    flags = f"""--load-format dummy --skip-tokenizer-init --cuda-graph-bs 1 --stall-timeout 10
        --max-running-requests 16 --chunked-prefill-size 512
        --max-total-tokens 1024 --context-length 1024 --share-gpus
        --inject-fault device,rank=1,step=3,op={op} --json-model-override-args""".split()
    flags.append('{"num_hidden_layers": 4, "vocab_size": 8192, "eos_token_id": 1}')
    env = {"NCCL_MAX_NCHANNELS": "1", "NCCL_BUFFSIZE": "1048576"}
    model, leader = model_files / "DeepSeek-V2-Lite", f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        launches = [deployments.pp4_dp8(model, leader, rank) for rank in (3, 2, 1, 0)]
        nodes = [stack.enter_context(Node("serve", *one, *flags, env=env)) for one in launches]
        client = Client(nodes[::-1])
        sampling = {"max_new_tokens": 3, "ignore_eos": True}
        reply = client.ok("/generate", {"input_ids": [5, 6, 7], "sampling_params": sampling})
        print(client.nodes[0].log)
        assert len(reply["output_ids"]) == 3
        [incident] = client.ok("/cluster")["incidents"]
        assert (incident["kind"], incident["ranks"]) == ("device_fault", [1])
        check_device_fault(incident, step=3, op=op)
