"""`lockstep plan` reads other engines' flags as they do, and says what would come of them."""

import json
import re

import deployments
import pytest
from cell import run
from reference import FOLDER, GPU_SHAPED

TINY = GPU_SHAPED / "deepseek_v3"


def plan(*words, env=None, status=0):
    result = run("plan", "--json", *words, env=env)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)["cells"]


def widths(cell):
    return tuple(cell["layout"][key] for key in ("stages", "lanes", "lane_width", "expert_sets"))


def fates(cell):
    return {flag["name"]: flag["fate"] for flag in cell["flags"]}


def assert_all_accounted_for(cell, words, env):
    flags = {str(word).partition("=")[0] for word in words if str(word).startswith("--")}
    assert flags | set(env) <= set(fates(cell))
    assert all(flag["note"] for flag in cell["flags"] if flag["fate"] != "honoured")
    assert cell["verified"]


V4 = GPU_SHAPED / "v4"
MTP = "--speculative-algorithm NEXTN"


@pytest.mark.parametrize(
    ("model", "flags", "fate", "note"),
    [
        (V4, "--page-size 64", "no effect", "holds 256 tokens"),
        (V4, "--device cpu --page-size 64", "translated", "holds 128 tokens"),
        (V4, "--device cpu --dialect vllm --block-size 384", "honoured", ""),
        (TINY, "--dialect vllm --block-size 16", "no effect", "holds 64 tokens"),
        (TINY, "--page-size 64", "honoured", ""),
        (TINY, "--device cpu --cuda-graph-max-bs 8", "no effect", "no graphs"),
        (GPU_SHAPED / "llama", "--tp 2 --ep 2", "no effect", "no experts"),
        (V4, "--speculative-num-steps 2", "no effect", "no method"),
        (V4, f"{MTP} --speculative-num-steps 2", "honoured", ""),
        (V4, f"{MTP} --speculative-num-steps 9", "translated", "at most 7"),
        (V4, f"{MTP} --speculative-draft-model-path {V4}/", "honoured", ""),
        (V4, f"{MTP} --speculative-ngram-max-trie-depth 4", "no effect", "n-grams"),
    ],
)
def test_a_flags_fate_is_what_the_layout_makes_of_it(model, flags, fate, note):
    last = plan(model, *flags.split())[0]["flags"][-1]
    assert last["fate"] == fate and note in last["note"]


VLLM = "--dialect vllm"
TRTLLM = "--dialect trtllm --set speculative_config.max_draft_len=2"
VLLM_MTP = f'{VLLM} -sc {{"method":"mtp","num_speculative_tokens":2}}'


@pytest.mark.parametrize(
    ("flags", "depth", "idle"),
    [
        (f'{VLLM} -sc {{"method":"none","num_speculative_tokens":2}}', 0, "tokens"),
        (f"{VLLM} --spec-tokens 2 --spec-method none", 0, "tokens"),
        (f"{VLLM} --spec-method mtp --spec-tokens 0", 0, "method tokens"),
        (f"{VLLM} --spec-model {V4}", 3, ""),
        (f"{VLLM} --spec-model ngram --spec-tokens 9", 9, ""),
        (f"{VLLM} --spec-method ngram --spec-model {V4}", 7, "model"),
        (f"{VLLM} --spec-tokens 2 --spec-tokens None", 0, "tokens tokens"),
        (f'{VLLM} --spec-tokens 2 -sc {{"method":"mtp"}}', 2, ""),
        (f'{VLLM} -sc.method mtp -sc {{"method":"ngram"}}', 3, "method"),
        (f"{VLLM_MTP} -sc null", 0, "method tokens"),
        (f'{VLLM_MTP} -sc {{"method":"ngram"}}', 7, "method tokens"),
        (f"{MTP} --speculative-num-steps 2 --speculative-algorithm NONE", 0, "algorithm steps"),
        (f"--speculative-draft-model-path {V4}", 0, "path"),
        (f"{MTP} --speculative-draft-model-path=", 3, "path"),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 0", 0, "algorithm tokens"),
        (TRTLLM, 0, "len"),
        (
            f"{TRTLLM} --set speculative_config.decoding_type=MTP --set speculative_config=null",
            0,
            "len type config",
        ),
    ],
)
def test_empty_and_contradictory_settings_for_speculation(flags, depth, idle):
    """`idle` has the last word of each flag or key that has no effect."""
    [cell] = plan(V4, *flags.split())
    names = [flag["name"] for flag in cell["flags"] if flag["fate"] == "no effect"]
    assert [re.split(r"[-_.]", name)[-1] for name in names] == idle.split()
    assert cell["layout"]["speculation_depth"] == depth


@pytest.mark.parametrize("method", ["mtp", "none"])
def test_ngram_as_the_draft_model_of_another_method_is_refused(method):
    [cell] = plan(V4, *VLLM.split(), "--spec-method", method, "--spec-model", "ngram", status=1)
    assert fates(cell)["--spec-model"] == "refused"


def test_dsparks_one_step_is_a_whole_block():
    flags = "--speculative-num-steps 1 --speculative-algorithm DSPARK"
    [cell] = plan(
        FOLDER / "v4/dspark", "--device", "cpu", *flags.split(), "--speculative-num-draft-tokens", 5
    )
    assert cell["layout"]["speculation_depth"] == 4


def test_tp16(model_files):
    words = deployments.tp16(model_files / "DeepSeek-V2-Lite", "a:20000", 0, "0.0.0.0", 40000)
    [cell] = plan(*words, env=deployments.TP16_ENVIRONMENT)
    assert_all_accounted_for(cell, words, deployments.TP16_ENVIRONMENT)
    assert widths(cell) == (1, 1, 16, 1)
    assert [rank["node"] for rank in cell["ranks"]] == [0] * 8 + [1] * 8
    assert {rank["kv_bytes_per_token"] for rank in cell["ranks"]} == {27 * 576 * 2}


def test_offline_ep16(model_files):
    words = deployments.offline_ep16(model_files / "DeepSeek-V3", 12768, 0)
    [cell] = plan(*words, "--gpu", "h200", env=deployments.OFFLINE_EP16_ENVIRONMENT)
    assert_all_accounted_for(cell, words, deployments.OFFLINE_EP16_ENVIRONMENT)
    assert widths(cell) == (1, 2, 8, 16)
    assert cell["layout"]["exchange"] == "all_to_all"
    assert fates(cell)["VLLM_ALL2ALL_BACKEND"] == "translated"
    assert [rank["experts"] for rank in cell["ranks"]] == [[i, i + 16] for i in range(0, 256, 16)]


def test_separate_prefill_and_decode(model_files, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(deployments.disaggregated_config(model_files / "DeepSeek-R1"))
    prefill, decode = plan("--dialect", "trtllm", "--config", config, "--gpu", "gb200")
    assert (prefill["role"], widths(prefill)) == ("prefill", (1, 4, 1, 4))
    assert (decode["role"], widths(decode)) == ("decode", (1, 8, 1, 8))
    assert decode["lane_limits"]["running_requests"] == 1024
    assert decode["ranks"][0]["kv_bytes_per_token"] == 61 * 656  # FlashMLA's FP8 entry.


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [("dtype: fp8", "dtype: auto", "make them the same"), ("instances: 1", "instances: 2", "urls")],
)
def test_prefill_and_decode_must_fit_together(tmp_path, old, new, part):
    config = tmp_path / "config.yaml"
    config.write_text(deployments.disaggregated_config(TINY).replace(old, new, 1))
    assert part in plan("--dialect", "trtllm", "--config", config, status=1)[1]["problems"][0]


def test_pp4_dp8(model_files):
    words = deployments.pp4_dp8(model_files / "DeepSeek-V3.2", "a:20000", 0)
    [cell] = plan(*words, "--gpu", "h800")
    assert_all_accounted_for(cell, words, {})
    assert widths(cell) == (4, 8, 1, 1)
    limits = cell["lane_limits"]
    assert (limits["running_requests"], limits["prompt_tokens_per_step"]) == (640, 4096)
    assert limits["steps_in_flight"] == 5
    assert sorted({end - begin for begin, end in (r["layers"] for r in cell["ranks"])}) == [15, 16]


def test_a_model_that_does_not_fit_gets_layouts_that_do(model_files):
    model = model_files / "DeepSeek-V3"
    [cell] = plan(model, "--tp", 8, status=1)
    assert "no memory is left" in cell["problems"][0]
    assert cell["alternatives"]
    plan(model, *cell["alternatives"][0].split())


@pytest.mark.parametrize(
    ("model", "change", "refusal"),
    [
        (TINY, {"kv_lora_rank": 256}, "attend on CUDA: CUDA attention needs kv_lora_rank"),
        (TINY, {"hidden_size": 60}, "has 60 columns, but the GPU needs a multiple of 8"),
        (TINY, {"n_routed_experts": 516}, "516 experts, but the GPU takes at most 512"),
        (TINY, {"vocab_size": 2**19 + 8}, "a vocabulary of at most 524288 tokens"),
        (GPU_SHAPED / "llama", {"head_dim": 96}, "a head_dim of 64 or 128, not 96"),
        (V4, {"hc_mult": 2}, "an hc_mult of 4"),
        (V4, {"index_head_dim": 64}, "the CUDA indexer needs an index_head_dim"),
        (V4, {"o_lora_rank": 48}, "has groups of 48 rows"),
    ],
)
def test_shapes_that_the_cuda_kernels_lack_are_refused_only_for_a_gpu(model, change, refusal):
    words = [model, "--json-model-override-args", json.dumps(change)]
    [cell] = plan(*words, "--gpu", "h200", status=1)
    [problem] = cell["problems"]
    assert problem.startswith("cannot run ") and refusal in problem and "--device cpu" in problem
    # Only those groups depend on the layout: a rank with one of them has a plain product.
    assert bool(cell["alternatives"]) == ("o_lora_rank" in change)
    for flags in cell["alternatives"]:
        plan(*words, *flags.split())
    plan(*words, "--device", "cpu")


def test_an_impossible_layout_gets_possible_ones():
    [cell] = plan(TINY, "--tp", 8, "--dp", 3, "--enable-dp-attention", status=1)
    assert "--dp-size 3 does not divide --tp-size 8" in cell["problems"][0]
    assert cell["alternatives"]
    for flags in cell["alternatives"]:
        plan(TINY, *flags.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tp-size 8 --dp-size 2 --enable-dp-attention", (1, 2, 4, 1)),
        ("--dialect vllm --tensor-parallel-size 8 --data-parallel-size 2", (1, 2, 8, 1)),
        ("--dialect vllm -tp 2 -dp 2 -pp 2 --enable-expert-parallel", (2, 2, 2, 4)),
        ("--dialect trtllm --tp_size 8 --enable_attention_dp --ep_size 4", (1, 8, 1, 4)),
        ("--tp=2 --tp 4 --moe-a2a-backend deepep", (1, 1, 4, 4)),
        ("--tensor-par 3 --pipeline 2", (2, 1, 3, 1)),
        ("--attn-dp-size 4 --tp 8 --dp-size 1 --moe-a2a-backend megamoe", (1, 4, 2, 8)),
        ("--dialect vllm -tp 2 -dp 2 -ep --no-enable-expert-parallel", (1, 2, 2, 1)),
        ("--dialect trtllm --moe_tensor_parallel_size 2 --tp_size 8", (1, 1, 8, 4)),
    ],
)
def test_each_dialect_has_its_own_meanings(flags, expected):
    assert widths(plan(TINY, *flags.split())[0]) == expected


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--tp 8 --attn-cp-size 4", 8),
        ("--tp 8 --dcp-size 2", 8),
        ("--dialect vllm -tp 4 -dcp 2", 4),
        ("--dialect vllm -tp 4 -pcp 2", 8),
        ("--dialect trtllm --tp_size 2 --cp_size 3", 6),
    ],
)
def test_context_parallelism_runs_on_the_same_gpus_as_tensor_parallelism(flags, ranks):
    [cell] = plan(TINY, *flags.split())
    assert widths(cell) == (1, 1, ranks, 1)
    assert cell["flags"][-1]["fate"] == "translated"
    assert "context parallelism is not built" in cell["flags"][-1]["note"]


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--tp 16", 8192),
        ("--tp 16 --attn-dp-size 16", 512),
        ("--tp 16 --dp 2 --enable-dp-attention", 4096),
        ("--tp 8 --attn-dp-size 8 --chunked-prefill-size 32768", 4096),
        ("--tp 2 --dp 4", 8192),
        ("--dialect vllm -dp 16 -ep", 8192),
        ("--dialect vllm -dp 16 -ep --all2all-backend deepep_high_throughput", 8192),
        ("--dialect vllm -dp 16 -ep --all2all-backend deepep_low_latency", 256),
        ("--dialect vllm -dp 8 -ep --all2all-backend nixl_ep --max-num-batched-tokens 2K", 2048),
        ("--dialect trtllm --tp_size 8 --enable_attention_dp", 8192),
    ],
)
def test_a_lane_gets_the_prompt_tokens_that_its_engine_would_give_it(flags, tokens):
    assert plan(TINY, *flags.split())[0]["lane_limits"]["prompt_tokens_per_step"] == tokens


def test_dp_without_dp_attention_is_replicas():
    [cell] = plan(TINY, "--tp", 4, "--dp", 2, "--max-running-requests", 10)
    assert (cell["replicas"], widths(cell)) == (2, (1, 1, 4, 1))
    assert cell["lane_limits"]["running_requests"] == 10
    assert "2 replicas behind one port, each of 4" in run("plan", TINY, "--tp", 4, "--dp", 2).stdout


def test_the_environment_can_partition_layers():
    [cell] = plan(TINY, "--pp", 2, env={"SGLANG_PP_LAYER_PARTITION": "1,3"})
    assert [rank["layers"] for rank in cell["ranks"]] == [[0, 1], [1, 4]]


def test_the_command_line_wins_over_a_config_file(tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_bytes(b"\xef\xbb\xbftp-size: 4\r\npp_size: 2\r\ncuda-graph-bs: [1, 4]\r\n")
    [cell] = plan(TINY, "--tp", 2, "--config", config)
    assert widths(cell) == (2, 1, 2, 1)
    assert cell["layout"]["graph_buckets"] == [1, 4]


def test_what_is_not_built_is_refused_by_name():
    [cell] = plan(TINY, "--enable-lora", "--speculative-algorithm", "EAGLE3", status=1)
    assert fates(cell)["--enable-lora"] == fates(cell)["--speculative-algorithm"] == "refused"


def test_the_text_has_a_row_for_each_rank_and_hides_the_key():
    text = run("plan", TINY, "--tp", 3, "--api-key", "hunter2").stdout
    assert "hunter2" not in text
    assert "Verifier: passed" in text
    assert sum(line.split()[1:5] == ["0", "0", "0", "0-3"] for line in text.splitlines()) == 3
