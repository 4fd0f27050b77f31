"""`bench --rehearse` runs one rank of any launch, and counts what its links would carry."""

import json

import deployments
import pytest
from cell import run
from exchanges import FLAGS, layout_flags
from reference import EXACT, FOLDER

MODEL = FOLDER / "deepseek_v3"
CONFIG = json.loads((MODEL / "config.json").read_text())
ROW = 4 * CONFIG["hidden_size"]  # Bytes of a token, in float32.
MOE_LAYERS = CONFIG["num_hidden_layers"] - CONFIG["first_k_dense_replace"]
SMALL = (*EXACT, "--max-total-tokens", 4096, "--input-len", 16, "--output-len", 2)


def rehearse(rank, *flags):
    result = run("bench", "--rehearse", rank, "--json", *flags, *SMALL)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["cells"]


def decode_step(rank, *flags, tokens=32):
    [cell] = rehearse(rank, "--model-path", MODEL, *flags, "--batch-size", tokens)
    return cell | cell["steps"][0]


def test_a_gathered_exchange_brings_each_node_the_others_tokens_once():
    step = decode_step(5, *layout_flags("gathered", 8), "--nnodes", 2)
    both_ways = 2 * MOE_LAYERS * 32 * ROW
    # Four ranks share what comes from the other node's four, and pass on three quarters of all.
    assert step["bytes_between_nodes"] == both_ways * 4 / 4
    assert step["bytes_within_node"] == both_ways * 8 * 3 / 4
    links = 2 * MOE_LAYERS * 30e-6 + step["bytes_between_nodes"] / 45e9
    assert step["projected_link_seconds"] == pytest.approx(links)
    assert step["projected_tokens_per_second"] == pytest.approx(8 * 32 / (step["seconds"] + links))


@pytest.mark.parametrize("exchange", FLAGS)
def test_skew_reaches_the_experts_and_only_a_routed_exchanges_links(exchange):
    even, hot = (decode_step(1, *layout_flags(exchange, 4), "--routing-skew", x) for x in (1, 1.6))
    assert (even["routing_skew"], hot["routing_skew"]) == pytest.approx((1, 1.6), rel=0.08)
    assert even["experts_touched"] == [CONFIG["n_routed_experts"] // 4] * MOE_LAYERS
    assert even["bytes_between_nodes"] == 0
    assert (hot["bytes_within_node"] > even["bytes_within_node"]) == (exchange != "gathered")


def test_a_stage_sends_its_hidden_state_and_residual():
    for rank in (0, 1):
        step = decode_step(rank, "--pp", 2, "--nnodes", 2, tokens=3)
        assert (step["bytes_between_nodes"], step["bytes_within_node"]) == (2 * 3 * ROW, 0)


def test_the_deployments_rehearse_from_their_own_commands(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(deployments.disaggregated_config(MODEL))
    for rank, flags, cells in [
        (9, deployments.tp16(MODEL, "node0:20000", 0, "0.0.0.0", 40000), 1),
        (15, deployments.offline_ep16(MODEL, 12768, 0), 1),
        (3, ["--dialect", "trtllm", "--config", config], 2),
        (31, deployments.pp4_dp8(FOLDER / "deepseek_v32", "node0:20000", 0), 1),
    ]:
        found = rehearse(rank, *flags, "--prefill-len", 64)
        assert [cell["rank"] for cell in found] == [rank] * cells
        for cell in found:
            assert [step["kind"] for step in cell["steps"]] == ["decode", "decode", "prefill"]
            assert all(step["bytes_within_node"] > 0 for step in cell["steps"])


def test_the_report_labels_its_projection_and_a_bad_rank_is_refused():
    words = ["bench", MODEL, "--tp", 2, *SMALL, "--rehearse"]
    text = run(*words, 1).stdout
    assert "The projection is no measurement" in text and "attention.reduce" in text
    result = run(*words, 2)
    assert result.returncode == 2 and "the ranks run from 0 to 1" in result.stderr


def test_the_account_bounds_the_scratch_of_a_wide_cell(model_files):
    """In one round, the experts of 16 lanes of 8,192 tokens would take over 20 GiB."""
    flags = "--dialect vllm -dp 16 -ep --nnodes 2 --gpu h200 --max-num-batched-tokens 8192 --json"
    [cell] = json.loads(run("plan", model_files / "DeepSeek-V3", *flags.split()).stdout)["cells"]
    rank = cell["ranks"][0]
    # A token has eight routed outputs with their hidden rows, and one of the shared expert.
    token = 8 * (2 * 7168 + 3 * 2048) + 2 * 7168
    rounded_norm = 8192 * (7168 + 7168 // 128 * 4)  # The lane's own tokens in FP8, with scales.
    assert rank["scratch_bytes"] == pytest.approx(16384 * token + rounded_norm, rel=0.01)
    assert cell["ok"] and rank["total_bytes"] < cell["device"]["bytes"]
