"""In deterministic mode, a request's tokens and logprobs depend on nothing but the request."""

import pytest
from cell import run, serving
from determinism import FLAG, bits_of, count_results, generate, replies_in_traffic
from exchanges import layout_flags
from faults import CASES, Cell
from reference import EXACT, FOLDER, cases_of, check_together

V3 = FOLDER / "deepseek_v3"
SMALL = ("--chunked-prefill-size", 64, "--max-running-requests", 16, "--page-size", 4)
# Which rank of a lane sends a token to its experts depends on the token's row.
WIDE_LANES = layout_flags("device-initiated", lanes=2, width=3)


@pytest.mark.parametrize(
    ("name", "flags", "nodes"),
    [
        ("deepseek_v32", ["--max-total-tokens", 400], 1),
        ("qwen3_moe", [*layout_flags("gathered", lanes=3), "--pp", 2], 1),
        ("deepseek_v3", WIDE_LANES, 1),
        ("deepseek_v3", [*layout_flags("device-initiated", 2, 2), "--enable-two-batch-overlap"], 2),
    ],
)
def test_one_result_in_any_traffic(name, flags, nodes):
    with serving(FOLDER / name, *EXACT, *SMALL, *flags, FLAG, nodes=nodes) as server:
        check_together(server, cases_of(name))
        assert count_results(replies_in_traffic(server, 24, 50, 200)) == 1


def test_several_results_without_it():
    with serving(V3, *EXACT, *SMALL, *WIDE_LANES) as server:
        assert count_results(replies_in_traffic(server, 24, 50, 200)) > 1


def test_a_restart_changes_no_bit():
    prompt = CASES[-1]["prompt"]
    with Cell(FLAG, "--chunked-prefill-size", 16, "--inject-fault", "crash,step=45") as cell:
        client = cell.ready()
        interrupted = generate(client, prompt, "", 60)
        assert client.ok("/cluster")["restarts"] == 1
        assert bits_of(interrupted) == bits_of(generate(client, prompt, "other", 60))
        # On a GPU, generated positions have other bits than a prompt's would.
        next_turn = generate(client, prompt + interrupted["output_ids"], "other", 1)
        assert next_turn["meta_info"]["cached_tokens"] == len(prompt)


@pytest.mark.parametrize(
    ("dialect", "variable"),
    [
        ("vllm", "VLLM_BATCH_INVARIANT"),
        ("sglang", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"),
        ("trtllm", "FORCE_DETERMINISTIC"),
    ],
)
def test_each_engines_variable_turns_it_on(dialect, variable):
    for value in "01":
        result = run("plan", V3, "--dialect", dialect, "--device", "cpu", env={variable: value})
        assert ("same bits in any batch" in result.stdout) == (value == "1")


@pytest.mark.parametrize("flags", ["--enable-eplb", "--ep-num-redundant-experts 2"])
def test_experts_with_several_places_are_refused(flags):
    result = run("plan", V3, "--device", "cpu", "--tp", 2, "--ep", 2, FLAG, *flags.split())
    assert result.returncode == 1 and "each expert on one rank for good" in result.stdout
