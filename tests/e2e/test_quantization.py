"""--quantization changes the answers by its rounding and nothing else, and saves what it says."""

import json
import os
import re
import runpy
import statistics
from pathlib import Path

import pytest
from cell import run, serving
from reference import EXACT, FOLDER, TOLERANCE, cases_of

ENTRIES = json.loads((FOLDER / "quantized.json").read_text())
LAYOUTS = {
    "alone": (),
    "tp3-chunked": ("--tp", 3, "--chunked-prefill-size", 17),
    "dp2-ep2-pp2": ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--ep", 2, "--pp", 2),
    "all-to-all": (
        *("--tp", 4, "--dp", 2, "--enable-dp-attention"),
        *("--ep", 4, "--moe-a2a-backend", "deepep"),
    ),
}
LLAMA = FOLDER / "llama"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("entry", ENTRIES, ids="{0[model]}-{0[width]}".format)
def test_strays_from_transformers_as_far_as_rounding_does(entry, layout, tmp_path):
    folder = FOLDER / entry["model"]
    if entry["width"] == "int4":
        runpy.run_path(FOLDER / "ternary.py")["copy"](folder, tmp_path)
        folder = tmp_path
    request = {
        "input_ids": [case["prompt"] for case in cases_of(entry["model"])[-entry["prompts"] :]],
        "sampling_params": {"max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    with serving(folder, *EXACT, "--quantization", entry["width"], *LAYOUTS[layout]) as server:
        replies = server.ok("/generate", request)
    got = [item[0] for reply in replies for item in reply["meta_info"]["input_token_logprobs"][1:]]
    if entry["width"] == "fp8":
        assert got == pytest.approx(entry["logprobs"], abs=TOLERANCE)
        assert entry["noise"] > 10 * TOLERANCE  # So unrounded weights would fail.
        return
    error = statistics.fmean(abs(a - b) for a, b in zip(got, entry["logprobs"], strict=True))
    # Two sound ways of rounding differ by about as much as either differs from the truth.
    assert entry["noise"] / 4 < error < 2 * entry["noise"]


def llama_of(layers, hidden=1024, width=4096):
    """The flags of such a model, and how many weights its projections have."""
    config = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": hidden // 8}
    flags = ["--load-format", "dummy", "--json-model-override-args", json.dumps(config)]
    return flags, layers * hidden * (4 * hidden + 3 * width)


def planned(*flags, status=0):
    result = run("plan", "--json", LLAMA, "--device", "cpu", *flags)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)["cells"][0]


def peak_memory(*flags):
    with serving(LLAMA, "--skip-tokenizer-init", *flags) as server:
        status = Path(f"/proc/{server.ok('/cluster')['ranks'][0]['pid']}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="a sanitizer's shadow memory counts too")
@pytest.mark.parametrize(("width", "bits"), [("int8", 8.5), ("int4", 5)])
def test_loading_takes_the_memory_that_plan_counts(width, bits):
    flags, weights = llama_of(layers=6, hidden=2048, width=8192)
    flags += ["--quantization", width]
    [rank] = planned(*flags)["ranks"]
    assert rank["weight_bytes"] == pytest.approx(weights * bits / 8, rel=0.01)
    assert peak_memory(*flags) - peak_memory() == pytest.approx(rank["weight_bytes"], rel=0.1)


def llama_taking(share_of_memory):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    _, weights = llama_of(1, 4096, 16384)
    return llama_of(round(share_of_memory * memory / (2 * weights)), 4096, 16384)[0]


@pytest.mark.parametrize(("share", "width"), [(1.2, "int8"), (2.2, "int4")])
def test_plan_names_the_width_that_fits(share, width):
    flags = llama_taking(share)
    assert planned(*flags, status=1)["alternatives"][0] == f"--quantization {width}"
    planned(*flags, "--quantization", width)


def test_a_model_that_does_not_fit_is_refused_before_loading():
    words = ["serve", LLAMA, "--device", "cpu", "--port", 0, "--skip-tokenizer-init"]
    result = run(*words, *llama_taking(1.1))
    assert result.returncode != 0
    # Which width fits, if any, depends on what else this machine is running.
    assert re.search("does not fit.*--quantization", result.stderr)


@pytest.mark.parametrize("layout", [(), ("--pp", 2)])
def test_weights_beyond_the_memory_fraction_are_refused_before_loading(layout):
    flags = ["--skip-tokenizer-init", *llama_of(layers=3, hidden=1024, width=16384)[0], *layout]
    crash = "crash,rank=0,phase=load"  # So a refusal after loading would never come.
    words = ["serve", LLAMA, "--device", "cpu", "--port", 0, "--inject-fault", crash]
    result = run(*words, *flags, "--mem-fraction-static", 0.0001)
    assert result.returncode != 0
    remedy = re.search(r"no memory is left.*use (--mem-fraction-static \S+)", result.stderr)
    assert remedy, result.stderr
    with serving(LLAMA, *flags, *remedy[1].split()) as server:
        assert server.ok("/get_server_info")["max_total_num_tokens"] > 0
