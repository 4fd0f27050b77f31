"""`lockstep bench --url`, against lockstep and against a scripted server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cell import run

LOCAL = {"no_proxy": "127.0.0.1"}
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "a"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}


def bench(url, *flags):
    return run("bench", "--url", url, "--input-len", 5, "--output-len", 3, *flags, env=LOCAL)


@pytest.fixture
def scripted():
    """Answers each POST with the next of its `scripts`, a list of events."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            self.send_response(200)
            self.end_headers()
            for event in server.scripts.pop(0):
                self.wfile.write(f": comment\r\ndata:{json.dumps(event)}\r\n\r\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_two_thousand_streams_at_once(tiny_server):
    load = ["--num-prompts", 2000, "--max-concurrency", 2000, "--token-ids", 50, "--json"]
    result = bench(tiny_server.url, *load)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["succeeded"], report["failed"]) == (2000, 0)
    assert (report["prompt_tokens"], report["output_tokens"]) == (10_000, 6000)
    first, whole = report["first_token_ms"], report["request_ms"]
    assert 0 < first["p50"] <= first["p90"] <= first["p99"] <= first["max"] <= whole["max"]


def test_a_prompt_of_words_has_as_many_tokens(chat_server):
    result = bench(chat_server.url, "--num-prompts", 8, "--request-rate", 100, "--json")
    assert json.loads(result.stdout)["prompt_tokens"] == 40


def test_it_counts_only_output_and_reports_each_failure(scripted):
    scripted.scripts = [
        [ROLE, TOKEN, TOKEN, END],
        [TOKEN],
        [{"error": {"message": "out of cheese"}}],
    ]
    flags = ["--num-prompts", 3, "--chat", "--model", "m", "--api-key", "k", "--json"]
    result = bench(scripted.url, *flags)
    report = json.loads(result.stdout)
    assert (report["succeeded"], report["failed"], report["output_tokens"]) == (1, 2, 2)
    assert result.returncode == 1
    assert "out of cheese" in result.stderr and "no finish_reason" in result.stderr
    assert {request[:2] for request in scripted.seen} == {("/v1/chat/completions", "Bearer k")}
    assert len({body["messages"][0]["content"] for *_, body in scripted.seen}) == 3


def test_a_refusal_is_shown(tiny_server):
    result = bench(tiny_server.url, "--num-prompts", 2)
    assert result.returncode == 1 and "0 requests succeeded and 2 failed" in result.stdout
    assert "2 of the requests failed: HTTP 400" in result.stderr
    assert "--skip-tokenizer-init" in result.stderr
    assert "check --url" in bench(tiny_server.url + "/elsewhere").stderr
