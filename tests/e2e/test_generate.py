"""`lockstep generate`: one prompt, or a file of requests."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from cell import Node, eventually, run
from reference import EXACT, FOLDER, cases_of, check_reply, request_for

CASES = cases_of("deepseek_v3")
TINY = ("--model-path", FOLDER / "deepseek_v3", "--device", "cpu", *EXACT)


def lines_for(cases):
    return [json.dumps(request_for(case)) for case in cases]


def check_lines(cases, text):
    for case, line in zip(cases, text.splitlines(), strict=True):
        check_reply(case, json.loads(line))


def test_a_prompt_is_continued_on_standard_output(small_model):
    case = cases_of("smollm2")[0]
    flags = ["--dtype", "float32", "--temperature", 0, "--max-tokens", len(case["tokens"])]
    result = run(
        "generate", small_model, *flags, "--chat", "--prompt", case["messages"][0]["content"]
    )
    assert (result.returncode, result.stdout) == (0, case["text"] + "\n")


def test_standard_input_with_a_byte_order_mark_crlf_and_blank_lines():
    result = run("generate", *TINY, stdin="\ufeff" + "\r\n \r\n".join(lines_for(CASES)))
    assert result.returncode == 0
    check_lines(CASES, result.stdout)


def test_a_bad_line_gets_an_error_line_and_the_rest_go_on():
    good = lines_for(CASES[:2])
    lines = [good[0], "{not json", "", '{"input_ids": [9999]}', good[1]]
    result = run("generate", *TINY, stdin="\n".join(lines))
    first, *errors, last = map(json.loads, result.stdout.splitlines())
    assert [error["error"]["line"] for error in errors] == [2, 4]
    assert "9999" in errors[1]["error"]["message"]
    check_reply(CASES[0], first)
    check_reply(CASES[1], last)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_run_resumes(tmp_path, how):
    cases = CASES * 40
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_text("\n".join(lines_for(cases)))
    words = ("generate", *TINY, "--input", requests, "--output", replies)
    with Node(*words, "--max-running-requests", 1) as node:
        eventually(lambda: replies.exists() and b"\n" in replies.read_bytes(), "a first reply")
        node.process.send_signal(how)
        assert node.wait() != 0
    kept = replies.read_text().rpartition("\n")[0]
    with replies.open("a") as file:
        file.write('{"a line that was cut')

    other = tmp_path / "other.jsonl"
    other.write_text(lines_for(CASES)[1])
    assert "another input" in run(*words, "--input", other).stderr

    result = run(*words)
    assert result.returncode == 0 and "resuming" in result.stderr
    assert replies.read_text().startswith(kept)
    check_lines(cases, replies.read_text())
    assert set(tmp_path.iterdir()) == {requests, replies, other}


STORED = Path(__file__).parent / "data" / "batches"
LLAMA = ("--device", "cpu", *EXACT)


@pytest.fixture
def stored(tmp_path):
    """An interrupted run of the tiny Llama: copies of its folder, its input and its output."""

    def copy(marker_format):
        model = shutil.copytree(FOLDER / "llama", tmp_path / "model")
        requests = shutil.copy(STORED / "requests.jsonl", tmp_path)
        replies = Path(shutil.copy(STORED / "replies.jsonl", tmp_path))
        shutil.copy(STORED / f"marker-{marker_format}", f"{replies}.incomplete")
        return model, replies, ("generate", model, *LLAMA, "--input", requests, "--output", replies)

    return copy


@pytest.mark.parametrize("marker_format", [1, 2])
def test_a_run_that_an_earlier_release_left_resumes(stored, marker_format):
    """Each marker is as the first release of its format wrote it. Never write them again."""
    _, replies, words = stored(marker_format)
    kept = replies.read_text()
    result = run(*words)
    assert result.returncode == 0 and "resuming after 1 of 3" in result.stderr, result.stderr
    assert replies.read_text().startswith(kept)
    ids = [json.loads(line)["output_ids"] for line in replies.read_text().splitlines()]
    assert ids == [case["tokens"][:4] for case in cases_of("llama")[:3]]


def change_a_weight(model):
    shard = max(model.glob("*.safetensors"))
    *rest, low, high = shard.read_bytes()
    shard.write_bytes(bytes([*rest, low ^ 1, high]))


def change_the_temperature(model):
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.25}')


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_a_weight, "set of weights"),
        (change_the_temperature, "default temperature (none, now 0.25)"),
        ("--load-format dummy", "set of weights"),
        ("--random-seed 5", "--random-seed (none, now 5)"),
        ("--quantization int8", "--quantization"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype"),
        ("--context-length 64", "context length"),
        ('--json-model-override-args {"rope_theta":5}', "model config"),
    ],
)
def test_a_resume_that_would_give_other_replies_is_refused(stored, change, named):
    model, replies, words = stored(2)
    if callable(change):
        change(model)
    result = run(*words, *([] if callable(change) else change.split()))
    assert result.returncode == 2 and f"another {named}" in result.stderr, result.stderr
    assert replies.read_bytes() == (STORED / "replies.jsonl").read_bytes()


def test_a_resumed_run_draws_the_seeds_of_a_whole_one(tmp_path):
    line = {"input_ids": [5], "sampling_params": {"temperature": 5, "max_new_tokens": 6}}
    replies = tmp_path / "replies.jsonl"
    words = ("generate", *TINY, "--random-seed", 1, "--max-running-requests", 1)
    lines = "\n".join([json.dumps(line)] * 4)
    crash = ("--inject-fault", "crash,rank=0,step=16", "--max-restarts", 0)
    assert run(*words, "--output", replies, *crash, stdin=lines).returncode == 1
    assert "resuming" in run(*words, "--output", replies, stdin=lines).stderr
    resumed, whole = (
        [tuple(json.loads(reply)["output_ids"]) for reply in text.splitlines()]
        for text in (replies.read_text(), run(*words, stdin=lines).stdout)
    )
    assert resumed == whole and len(set(whole)) == 4


def test_a_batch_waits_through_a_recovery():
    """Bad lines are answered at once, so the run reaches them while the cell is recovering."""
    good = lines_for(CASES[:1])
    lines = good + ["{}"] * 30_000 + good
    crash = ("--inject-fault", "crash,rank=0,step=1")
    result = run("generate", *TINY, *crash, stdin="\n".join(lines))
    assert result.returncode == 0 and "recovered" in result.stderr, result.stderr
    first, *errors, last = result.stdout.splitlines()
    assert len(errors) == 30_000
    check_lines(CASES[:1] * 2, f"{first}\n{last}")


def test_a_json_list_is_refused_as_a_whole():
    result = run("generate", *TINY, stdin=json.dumps([{"input_ids": [5]}], indent=2))
    assert (result.returncode, result.stdout) == (2, "") and "one request a line" in result.stderr


def test_the_input_is_never_overwritten(tmp_path):
    requests = tmp_path / "requests.jsonl"
    requests.write_text(lines_for(CASES)[0])
    assert run("generate", *TINY, "--input", requests, "--output", requests).returncode == 2
    assert requests.read_text() == lines_for(CASES)[0]
