"""`lockstep generate`: one prompt, or a file of requests."""

import json
import signal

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


def test_the_input_is_never_overwritten(tmp_path):
    requests = tmp_path / "requests.jsonl"
    requests.write_text(lines_for(CASES)[0])
    assert run("generate", *TINY, "--input", requests, "--output", requests).returncode == 2
    assert requests.read_text() == lines_for(CASES)[0]
