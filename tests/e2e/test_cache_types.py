"""A narrower KV cache changes the answers by its rounding, and by nothing else."""

import runpy

import pytest
from cell import serving
from reference import EXACT, FOLDER, cases_of, check_alone, check_together, request_for


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "qwen3"])
@pytest.mark.parametrize("flags", [(), ("--tp", 2, "--chunked-prefill-size", 5)], ids=["1", "tp2"])
def test_fp8_matches_transformers_with_its_cache_rounded_alike(name, flags):
    cases = cases_of(f"{name}.fp8_cache")
    with serving(FOLDER / name, *EXACT, "--kv-cache-dtype", "fp8_e4m3", *flags) as server:
        check_alone(server, cases)
        check_together(server, cases)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "qwen3"])
def test_fp8_neither_clamps_outliers_nor_flushes_small_values(name, tmp_path):
    runpy.run_path(FOLDER / "outliers.py")["copy"](FOLDER / name, tmp_path)
    with serving(tmp_path, *EXACT, "--kv-cache-dtype", "fp8") as server:
        check_together(server, cases_of(f"{name}.fp8_outliers"))


def test_a_bfloat16_cache_does_not_let_float32_round_the_inputs_of_products():
    def logprobs(*flags):
        with serving(FOLDER / "llama", "--skip-tokenizer-init", *flags) as server:
            able = "AVX512_VNNI_BF16" in server.nodes[0].log
            reply = server.ok("/generate", request_for(cases_of("llama")[-1]))
        return able, reply["meta_info"]["input_token_logprobs"]

    able, rounded = logprobs()
    _, exact = logprobs("--dtype", "float32", "--kv-cache-dtype", "bf16")
    assert (exact != rounded) == able  # Only a processor with AVX-512 BF16 ever rounds them.
