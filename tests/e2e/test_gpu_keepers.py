"""On a GPU, a keeper's weights outlast a killed rank and an illegal access."""

import itertools
import json
import re
import shutil
import signal
import sys
import time

import pytest
from cell import eventually
from faults import Cell, send
from gpu import needs_gpu, used_bytes
from reference import FOLDER

needs_gpu()
sys.path.append(str(FOLDER))

pytestmark = pytest.mark.filterwarnings("default")

ON_GPU = ("--device", "cuda", "--dtype", "bfloat16", "--disable-radix-cache")
UNKEPT = re.compile("loading its weights|cannot be kept|stay writable")


def greedy(tokens):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"input_ids": list(range(5, 45)), "sampling_params": sampling, "return_logprob": True}


def logprobs(client):
    return client.ok("/generate", greedy(4))["meta_info"]["output_token_logprobs"]


def test_with_40_gb_the_next_token_comes_within_5_seconds(model_files):
    flags = ["--model-path", model_files / "DeepSeek-V2-Lite", "--load-format", "dummy", *ON_GPU]
    flags += ["--json-model-override-args", '{"num_hidden_layers": 38}', "--log-level", "debug"]
    flags += ["--inject-fault", "device,step=30,op=layers.1.attention.attend"]
    empty = used_bytes()
    with Cell(*flags) as cell:
        client, node = cell.ready(), cell.nodes[0]
        before, times, killed = logprobs(client), [], False
        for event in client.stream(greedy(400)):
            times.append(time.monotonic())
            if len(event["output_ids"]) >= 100 and not killed:
                send(client.pids(), signal.SIGKILL)
                killed = True
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(times))
        print(node.log, "the longest gaps:", gaps[-3:])
        assert len(event["output_ids"]) == 400
        assert logprobs(client) == before
        kinds = [incident["kind"] for incident in client.ok("/cluster")["incidents"]]
        assert kinds == ["device_fault", "rank_crashed"]
        assert float(re.search(r"holds (\S+) GiB of weights", node.log)[1]) >= 40
        assert not UNKEPT.search(node.log)
        node.process.kill()
        eventually(lambda: used_bytes() <= empty, "the GPU's memory to be free")
    assert gaps[-1] < 5


@pytest.fixture
def checkpoint(model_files, tmp_path):
    checkpoints = pytest.importorskip("random_checkpoint")
    config = json.loads((model_files / "DeepSeek-V2-Lite" / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "n_routed_experts": 8, "intermediate_size": 1024}
    config |= {"vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 1}
    checkpoints.write_checkpoint(tmp_path / "model", config)
    return tmp_path / "model"


def test_no_file_is_read(checkpoint):
    flags = ["--model-path", checkpoint, *ON_GPU, "--cuda-graph-bs", 1, "--max-total-tokens", 4096]
    with Cell(*flags, "--tp", 2, "--share-gpus") as cell:
        client = cell.ready()
        before = logprobs(client)
        shutil.rmtree(checkpoint)
        send(client.pids()[:1], signal.SIGKILL)
        client.once("ready", epoch=2)
        print(cell.nodes[0].log)
        assert logprobs(client) == before
