"""Redundant experts, initial placements, and experts that move while the cell serves."""

import json
import re

import pytest
from cell import run, serving
from exchanges import layout_flags, skewed_copy
from reference import EXACT, FOLDER, cases_of, check_together

MODEL = FOLDER / "deepseek_v3"
MOVING = ["--enable-eplb", "--eplb-rebalance-num-iterations", 10]


def balance_of(server):
    return server.settled_cluster()["balance"]


def test_sixteen_ranks_even_out_though_one_is_killed_in_a_move(tmp_path):
    cases = skewed_copy(tmp_path / "model", "skewed_always")[:3] * 11
    flags = [*layout_flags("device-initiated", 16), *EXACT, "--ep-num-redundant-experts", 16]
    flags += ["--enable-eplb", "--eplb-rebalance-num-iterations", 25]
    flags += ["--inject-fault", "crash,rank=5,op=move.import"]
    with serving(tmp_path / "model", *flags, nodes=2) as server:
        seen = []
        while len(seen) < 10 and not any(0 < imbalance < 1.2 for imbalance in seen):
            check_together(server, cases)
            seen.append(balance_of(server)["imbalance"])
        cluster = server.settled_cluster()
        metrics = server.text("/metrics")
    print("imbalance:", seen)
    assert max(seen) > 2 and 0 < seen[-1] < 1.2
    [incident] = cluster["incidents"]
    assert (incident["ranks"], incident["op"]) == ([5], "move.import")
    loads = [float(load) for load in re.findall(r"rank_expert_load\{.*\} (\S+)", metrics)]
    assert loads == pytest.approx([1] * 16, abs=0.2)


@pytest.mark.parametrize(
    ("model", "exchange", "lanes", "width", "more"),
    [
        ("deepseek_v3", "gathered", 2, 2, []),
        ("deepseek_v3", "gathered", 1, 3, []),
        ("deepseek_v3", "counted", 2, 2, ["--pp", 2]),
        ("deepseek_v3_fp8", "device-initiated", 4, 1, []),
        ("granitemoe", "counted", 4, 1, []),
    ],
)
def test_moves_change_no_answer(model, exchange, lanes, width, more):
    flags = [*layout_flags(exchange, lanes, width), *EXACT, *MOVING, *more]
    with serving(FOLDER / model, *flags, "--ep-num-redundant-experts", 5) as server:
        for _ in range(3):
            check_together(server, cases_of(model))
        assert balance_of(server)["moved_experts"] > 0
        assert server.ok("/cluster")["incidents"] == []


@pytest.mark.parametrize("rounding", [["--quantization", "int4"], ["--dtype", "bfloat16"]])
def test_rounded_weights_move_unchanged(rounding):
    prompts = [case["prompt"] for case in cases_of("deepseek_v3")]
    request = {"input_ids": prompts, "return_logprob": True, "logprob_start_len": 0}
    request["sampling_params"] = {"temperature": 0, "max_new_tokens": 12}

    def logprobs(server):
        infos = [reply["meta_info"] for reply in server.ok("/generate", request)]
        return [entry[0] for info in infos for entry in info["input_token_logprobs"][1:]]

    # The one layer of experts is the last, so that no later rounding magnifies a sum's order.
    flags = [*layout_flags("counted", 4), "--skip-tokenizer-init", *rounding, *MOVING]
    flags += ["--json-model-override-args", '{"num_hidden_layers": 2}']
    with serving(MODEL, *flags, "--ep-num-redundant-experts", 4) as server:
        before = logprobs(server)
        assert balance_of(server)["moved_experts"] > 0
        assert logprobs(server) == pytest.approx(before, abs=0.02)


def test_an_initial_placement_holds_from_the_first_step(tmp_path):
    cases = skewed_copy(tmp_path / "model", "skewed_always")
    spread = [4, 0, 1, 2, 5, 3, 8, 9, 6, 10, 11, 12, 7, 13, 14, 15]
    counts = [0] * 4 + [1000] * 4 + [0] * 8
    (tmp_path / "counts.json").write_text(json.dumps({"logical_count": [[counts] * 4] * 2}))
    (tmp_path / "balancer.yaml").write_text(
        "\ufeffnum_slots: 16\r\nlayer_updates_per_iter: 0\r\ninitial_global_assignments:\r\n"
        + "".join(f"  {layer}: {spread}\r\n" for layer in (1, 2, 3, 4))
    )
    sglang = layout_flags("gathered", 4)
    trtllm = ["--dialect", "trtllm", "--tp_size", 4, "--ep_size", 4]
    for flags, imbalance in (
        ([*sglang, "--enable-expert-distribution-metrics"], 4),
        (
            [
                *sglang,
                "--init-expert-location",
                json.dumps({"physical_to_logical_map": [spread] * 4}),
            ],
            1,
        ),
        ([*sglang, "--init-expert-location", tmp_path / "counts.json"], 1),
        ([*trtllm, "--moe_load_balancer", tmp_path / "balancer.yaml"], 1),
    ):
        with serving(tmp_path / "model", *flags, *EXACT) as server:
            check_together(server, cases)
            long = {"max_new_tokens": 100, "ignore_eos": True}  # Loads come every 100 steps.
            server.ok("/generate", {"input_ids": [5], "sampling_params": long})
            balance = balance_of(server)
        assert (balance["imbalance"], balance["moved_experts"]) == (imbalance, 0)


def plan_of(*flags):
    return json.loads(run("plan", "--json", "--model-path", MODEL, *flags).stdout)["cells"][0]


@pytest.mark.parametrize(
    ("flags", "physical", "interval"),
    [
        ("--tp 6 --ep 6 --enable-eplb", 18, 1000),
        ("--tp 4 --ep 4 --ep-num-redundant-experts 4", 20, 0),
        ("--tp 4 --ep 2 --enable-eplb", 0, 0),
        ("--dialect vllm -dp 4 -ep --enable-eplb", 16, 3000),
        (
            "--dialect vllm -dp 4 -ep --enable-eplb --eplb-config "
            '{"window_size":"9","step_interval":"30","num_redundant_experts":"8"}',
            24,
            30,
        ),
        (
            "--dialect trtllm --tp_size 4 --ep_size 4 --set "
            'moe_config={"load_balancer":{"num_slots":20,"layer_updates_per_iter":1}}',
            20,
            1000,
        ),
    ],
)
def test_the_engines_flags(flags, physical, interval):
    plan = plan_of(*flags.split())
    layout = plan["layout"]
    assert (layout["physical_experts"], layout["rebalance_interval"]) == (physical, interval)
    assert ("experts are not balanced" in " ".join(plan["peer_paths"]["notes"])) == (physical == 0)
    assert ("move.send" in json.dumps(plan["ranks"][0]["passes"])) == (interval > 0)


@pytest.mark.parametrize(
    ("placement", "problem"),
    [
        ({"physical_to_logical_map": [[*range(15), 0]]}, "gives expert 15 of layer 0 no place"),
        ({"physical_to_logical_map": [[*range(16), 16]]}, "names expert 16 in layer 0"),
        ({"physical_to_logical_map": [[*range(16)], [*range(16), 0]]}, "17 experts in layer 1"),
        ({"physical_to_logical_map": [[0, 1]]}, "cannot have 2 experts"),
        ({"physical_to_logical_map": [[-1]]}, "whole numbers from 0 up"),
        ({"logical_count": [[1, 2]]}, "counts 2 experts in layer 0, but the model has 16"),
        ({"logical_count": 3}, "must have a list for each layer"),
        ({"counts": []}, "has neither physical_to_logical_map nor logical_count"),
    ],
)
def test_a_bad_placement_is_refused_with_its_cause(placement, problem):
    flags = ["--tp", 4, "--ep", 4, "--init-expert-location", json.dumps(placement)]
    assert problem in " ".join(plan_of(*flags)["problems"])


def test_a_benchmark_times_no_move_as_a_prompt():
    flags = [*layout_flags("counted", 4), *MOVING, "--ep-num-redundant-experts", 5, "--profile"]
    flags += ["--batch-size", 16, "--input-len", 8, "--output-len", 40, "--prefill-len", 16]
    result = run("bench", MODEL, "--device", "cpu", *flags)
    assert result.returncode == 0, result.stderr
    assert "nan" not in result.stdout and "moe.map" in result.stdout
