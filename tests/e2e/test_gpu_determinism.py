"""On a GPU, at the published widths, deterministic mode gives one result in any traffic."""

import json

import pytest
from cell import serving
from determinism import FLAG, bits_of, count_results, generate, replies_in_traffic
from gpu import needs_gpu, sharing_gpu

needs_gpu()

DUMMY = "--device cuda --share-gpus --load-format dummy --skip-tokenizer-init"
SMALL = "--max-running-requests 64 --chunked-prefill-size 1024 --max-total-tokens 65536"
LAYERS = {"num_hidden_layers": 3}
NARROWED = LAYERS | {"first_k_dense_replace": 1, "n_routed_experts": 16, "vocab_size": 16384}
EXCHANGE = "--tp 4 --attn-dp-size 2 --ep 4 --moe-a2a-backend deepep"


def serving_cut(folder, flags, env=None):
    changes = NARROWED if "V3" in folder.name else LAYERS
    words = [*f"{DUMMY} {SMALL} {flags}".split(), "--json-model-override-args", json.dumps(changes)]
    return serving(folder, *words, nodes=2 if "--nnodes" in flags else 1, env=env)


@pytest.mark.parametrize("flags", [FLAG, ""])
def test_a_thousand_runs(model_files, flags):
    with serving_cut(model_files / "DeepSeek-V2-Lite", flags) as server:
        results = count_results(replies_in_traffic(server, 1000, 700, 16000, clients=48))
    print(f"1,000 runs with '{flags}' give {results} results")
    assert results == 1 if flags else results > 1


@pytest.mark.parametrize(
    ("name", "flags", "length"),
    [
        ("DeepSeek-V2-Lite", "--quantization fp8 --kv-cache-dtype fp8", 700),
        ("DeepSeek-V2-Lite", "--max-total-tokens 4096 --schedule-conservativeness 0.01", 700),
        ("DeepSeek-V3", "", 8300),
        ("DeepSeek-V3.2", "", 2300),
        ("Qwen3-30B-A3B", "", 700),
        ("DeepSeek-V2-Lite", "--tp 4 --chunked-prefill-size 2048", 1200),
        ("DeepSeek-V2-Lite", "--tp 3 --attn-dp-size 3 --moe-a2a-backend none", 300),
        ("DeepSeek-V3", EXCHANGE, 300),
        ("DeepSeek-V3", f"{EXCHANGE} --nnodes 2", 300),
    ],
)
def test_layouts(model_files, name, flags, length):
    with sharing_gpu() as env, serving_cut(model_files / name, f"{flags} {FLAG}", env) as server:
        assert count_results(replies_in_traffic(server, 48, length, 16000, clients=24)) == 1


@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "DeepSeek-V3.2", "Qwen3-30B-A3B"])
def test_a_restart_changes_no_bit(model_files, name):
    prompt = list(range(2000))
    with serving_cut(model_files / name, f"{FLAG} --inject-fault crash,step=200") as server:
        interrupted = generate(server, prompt, "", 300)
        assert server.ok("/cluster")["restarts"] == 1
        assert bits_of(interrupted) == bits_of(generate(server, prompt, "other", 300))
