"""`lockstep bench` counts what it should. How fast it is, no test judges."""

import json

from cell import run
from reference import FOLDER

TINY = ("--model-path", FOLDER / "deepseek_v2_lite", "--device", "cpu", "--load-format", "dummy")
SHORT = ("--input-len", 20, "--output-len", 8, "--prefill-len", 100)


def test_each_run_has_its_tokens_ceiling_and_experts():
    result = run("bench", *TINY, *SHORT, "--tp", 2, "--batch-size", 1, 32, "--json")
    assert result.returncode == 0, result.stderr
    runs = json.loads(result.stdout)["results"]
    decodes = {each["batch_size"]: each for each in runs if each["kind"] == "decode"}
    assert {size: each["tokens"] for size, each in decodes.items()} == {1: 8, 32: 256}
    assert decodes[1]["experts_touched"] == [6, 6]  # Two MoE layers, and six experts a token.
    assert min(decodes[32]["experts_touched"]) > 12
    assert decodes[32]["ceiling_tokens_per_second"] > decodes[1]["ceiling_tokens_per_second"] > 0
    assert [each["prompt_tokens"] for each in runs if each["kind"] == "prefill"] == [100]


def test_the_trace_holds_the_ops_end_to_end(tmp_path):
    trace = tmp_path / "trace.json"
    result = run("bench", *TINY, *SHORT, "--batch-size", 2, "--profile", "--trace", trace)
    assert result.returncode == 0 and "floor/op" in result.stdout
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert any(event["name"].startswith("layers.2.") for event in events)
    assert all(event["dur"] > 0 for event in events)


def test_flags_for_a_running_server_need_its_url():
    result = run("bench", *TINY, "--num-prompts", 5)
    assert result.returncode == 2 and "--url" in result.stderr
