"""An FP8 KV cache changes the answers by its rounding, and by nothing else."""

import pytest
from cell import serving
from reference import EXACT, FOLDER, cases_of, check_alone, check_together


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "qwen3"])
@pytest.mark.parametrize("flags", [(), ("--tp", 2, "--chunked-prefill-size", 5)], ids=["1", "tp2"])
def test_fp8_matches_transformers_with_its_cache_rounded_alike(name, flags):
    cases = cases_of(f"{name}.fp8_cache")
    with serving(FOLDER / name, *EXACT, "--kv-cache-dtype", "fp8_e4m3", *flags) as server:
        check_alone(server, cases)
        check_together(server, cases)
