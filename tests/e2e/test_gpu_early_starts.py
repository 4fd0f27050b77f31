"""Kernels that start while an all-reduce or an exchange still waits must not read its results.

Ranks that take turns on one GPU start them as if each had its own, and a peer is then late by a
whole time slice. Under MPS they start none early.
"""

import json

import pytest
from cell import serving
from determinism import bits_of, generate
from gpu import needs_gpu, sharing_gpu

needs_gpu()

FLAGS = """--device cuda --share-gpus --load-format dummy --skip-tokenizer-init --cuda-graph-bs 1
    --max-running-requests 8 --chunked-prefill-size 512 --max-total-tokens 8192
    --context-length 4096"""
NARROWED = {"num_hidden_layers": 3, "n_routed_experts": 16, "vocab_size": 16384}
V3 = NARROWED | {"first_k_dense_replace": 1}
V4 = NARROWED | {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1}
EXCHANGE = "--tp 2 --attn-dp-size 2 --ep 2 --moe-a2a-backend deepep"


@pytest.mark.parametrize("layout", ["--tp 2", EXCHANGE], ids=["all-reduce", "exchange"])
@pytest.mark.parametrize(
    ("name", "changes"), [("DeepSeek-V3", V3), ("DeepSeek-V4-Flash", V4)], ids=["V3", "V4"]
)
def test_they_change_no_bit(model_files, name, changes, layout):
    words = [*f"{FLAGS} {layout}".split(), "--json-model-override-args", json.dumps(changes)]

    def replies(env):
        with serving(model_files / name, *words, env=env) as server:
            prompts = [list(range(length)) for length in (3, 12, 60, 200)]
            return [bits_of(generate(server, prompt, str(len(prompt)), 12)) for prompt in prompts]

    with sharing_gpu() as env:
        held = replies(env)
    assert replies(None) == held
