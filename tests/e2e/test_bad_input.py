"""A launch that cannot work ends with one message that holds the file or value, and the remedy."""

import json
import shutil

import pytest
from cell import run
from reference import EXACT, FOLDER

TINY = FOLDER / "deepseek_v2_lite"


def refusal(model, *flags, env=None):
    words = ("--model-path", model, "--port", 0, "--device", "cpu", *EXACT, *flags)
    result = run("serve", *words, env=env)
    assert result.returncode == 2, result.stderr
    [error] = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    return error


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.fixture
def shard(copy):
    return max(copy.glob("*.safetensors"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_missing_shard(copy, shard):
    shard.unlink()
    assert shard.name in refusal(copy)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_shard(copy, shard, kept):
    shard.write_bytes(shard.read_bytes()[:kept])
    assert shard.name in refusal(copy)


def test_a_wrong_shape(copy):
    edit_config(copy, moe_intermediate_size=23)
    message = refusal(copy)
    assert "experts" in message and "[46, 32]" in message and "[44, 32]" in message


def test_an_unknown_architecture(copy):
    edit_config(copy, model_type="mamba", architectures=["MambaForCausalLM"])
    message = refusal(copy)
    assert "mamba" in message and "deepseek_v2" in message


def test_a_quantisation_that_only_a_side_file_mentions(copy):
    (copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    assert "hf_quant_config.json" in refusal(copy)


def test_a_config_that_is_not_json(copy):
    (copy / "config.json").write_text('{"model_type": ')
    assert "config.json" in refusal(copy)


def test_a_folder_that_does_not_exist(tmp_path):
    assert str(tmp_path / "absent") in refusal(tmp_path / "absent")


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--tp 3 --nnodes 2 --dist-init-addr 127.0.0.1:1", ["3 ranks", "--nnodes 2"]),
        ("--tp 2 --nnodes 2", ["--dist-init-addr"]),
        ("--tp 2 --nnodes 2 --node-rank 2", ["--node-rank 2", "0 to 1"]),
        ("--pp 4", ["4 pipeline stages", "3 layers"]),
        ("--tp 4 --ep 3", ["3", "1, 2, 4"]),
        ("--dp 2 --tp 2 --nnodes 2", ["replicas", "lockstep route"]),
        ("--dp 3 --pp 4", ["replica-", "4 pipeline stages"]),
        ("--dialect vllm --kv-transfer-config.kv_role both", ["both", "kv_producer"]),
        ("--tp 2 4", ["'4' follows no flag"]),
        ("--tp 0", ["--tp", "0"]),
        ("--tp two", ["--tp", "two"]),
        ("--tp", ["--tp needs a value"]),
        ("--context-length 1000000", ["1000000", "2560"]),
        ("--device cuda", ["float32", "--device cpu"]),
        ("--json-model-override-args {", ["--json-model-override-args"]),
        ("--mem-fraction-statik 0.5", ["did you mean --mem-fraction-static"]),
        ("--max-num-seqs 4", ["--dialect vllm"]),
        ("--enable-lora", ["--enable-lora is refused"]),
    ],
)
def test_flags(flags, parts):
    message = refusal(TINY, *flags.split())
    assert [part for part in parts if part not in message] == [], message


def test_a_config_file_with_a_misspelt_key(tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_text("tp-size: 2\ncontext-lenght: 100\n")
    message = refusal(TINY, "--config", config)
    assert "line 2" in message and "--context-length" in message


def srun(tasks, each, task=0):
    step = {"STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": each, "PROCID": task, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in step.items()}


@pytest.mark.parametrize(
    ("prefill", "decode", "env", "parts"),
    [
        ("num_instances: 2, urls: ['localhost:0']", "tp: 1", {}, ["num_instances is 2", "lists 1"]),
        ("tp: 1", "num_instances: 0", {}, ["no decode cell"]),
        ("tp: 1", "urls: [localhost]", {}, ["generation_servers.urls", "HOST:PORT"]),
        ("tp: 1", "urls: ['192.0.2.1:80']", {}, ["192.0.2.1", "srun and 2 tasks"]),
        ("kv_cache_dtype: bf16", "kv_cache_dtype: fp8", {}, ["--kv-cache-dtype", "16", "8"]),
        ("tp: 2", "tp: 4", srun(4, "2(x2)"), ["4 tasks", "--ntasks=6"]),
        ("tp: 3", "tp: 1", srun(4, "2(x2)"), ["prefill-0", "unevenly"]),
        ("tp: 2", "tp: 2", srun(4, "2(x2)"), ["context_servers.urls must give"]),
        ("tp: 2", "tp: 2", srun(4, "2,2", task=2), ["--distribution=block"]),
    ],
)
def test_prefill_and_decode_cells_that_cannot_start(tmp_path, prefill, decode, env, parts):
    config = tmp_path / "cells.yaml"
    config.write_text(f"context_servers: {{{prefill}}}\ngeneration_servers: {{{decode}}}\n")
    message = refusal(TINY, "--dialect", "trtllm", "--config", config, env=env)
    assert [part for part in parts if part not in message] == [], message


@pytest.mark.parametrize(
    ("ids", "part"), [([5] * 2561, "2560"), ([5, 250], "250"), ([-1], "-1")], ids=range(3)
)
def test_a_prompt_that_cannot_be_served(tiny_server, ids, part):
    status, error = tiny_server.request("/generate", {"input_ids": ids})
    assert status == 400 and part in error["message"]
    assert tiny_server.request("/health")[0] == 200
