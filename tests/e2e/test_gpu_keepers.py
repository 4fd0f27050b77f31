"""On a GPU, a keeper's weights outlast a killed rank and an illegal access, and can be replaced."""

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
SMALL = ("--cuda-graph-bs", 1, "--max-total-tokens", 4096)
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
        eventually(lambda: used_bytes() - empty < 16 << 20, "the GPU's memory to be free")
    assert gaps[-1] < 5


@pytest.fixture
def write_checkpoint(model_files, tmp_path):
    checkpoints = pytest.importorskip("random_checkpoint")
    config = json.loads((model_files / "DeepSeek-V2-Lite" / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "n_routed_experts": 8, "intermediate_size": 1024}
    config |= {"vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 1}

    def write(seed):
        checkpoints.write_checkpoint(tmp_path / str(seed), config, seed)
        return tmp_path / str(seed)

    return write


def test_no_file_is_read(write_checkpoint):
    checkpoint = write_checkpoint(0)
    flags = ["--model-path", checkpoint, *ON_GPU, *SMALL]
    with Cell(*flags, "--tp", 2, "--share-gpus") as cell:
        client = cell.ready()
        before = logprobs(client)
        shutil.rmtree(checkpoint)
        send(client.pids()[:1], signal.SIGKILL)
        client.once("ready", epoch=2)
        print(cell.nodes[0].log)
        assert logprobs(client) == before


def test_an_update_equals_a_fresh_start_and_sleep_frees_the_gpu(write_checkpoint):
    first, second = write_checkpoint(0), write_checkpoint(1)
    empty = used_bytes()
    with Cell("--model-path", first, *ON_GPU, *SMALL) as cell:
        client = cell.ready()
        fresh = logprobs(client)
        client.ok("/update_weights_from_disk", {"model_path": str(second)})
        assert logprobs(client) != fresh
        client.ok("/sleep", {})
        assert used_bytes() - empty < 16 << 20
        client.ok("/update_weights_from_disk", {"model_path": str(first)})
        client.ok("/wake_up", {})
        print(cell.nodes[0].log)
        assert logprobs(client) == fresh
