"""A launch that cannot work ends with one message that holds the file or value, and the remedy."""

import json
import shutil

import pytest
from cell import run
from reference import EXACT, FOLDER

TINY = FOLDER / "deepseek_v2_lite"


def refusal(model, *flags):
    result = run("serve", "--model-path", model, "--port", 0, "--device", "cpu", *EXACT, *flags)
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
    (copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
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
        ("--tp 2 4", ["'4' follows no flag"]),
        ("--tp 0", ["--tp", "0"]),
        ("--tp two", ["--tp", "two"]),
        ("--tp", ["--tp needs a value"]),
        ("--context-length 1000000", ["1000000", "2560"]),
        ("--device cuda", ["float32", "--device cpu"]),
        ("--json-model-override-args {", ["--json-model-override-args"]),
        ("--mem-fraction-statik 0.5", ["did you mean --mem-fraction-static"]),
        ("--max-num-seqs 4", ["--dialect vllm"]),
        ("--enable-two-batch-overlap", ["--enable-two-batch-overlap is refused"]),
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


@pytest.mark.parametrize(
    ("ids", "part"), [([5] * 2561, "2560"), ([5, 250], "250"), ([-1], "-1")], ids=range(3)
)
def test_a_prompt_that_cannot_be_served(tiny_server, ids, part):
    status, error = tiny_server.request("/generate", {"input_ids": ids})
    assert status == 400 and part in error["message"]
    assert tiny_server.request("/health")[0] == 200
