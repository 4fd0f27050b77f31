"""`lockstep route` and replicas: whatever happens to a cell, a client gets the same answer."""

import re
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from cell import PATIENCE, Node, eventually, free_port, run
from faults import CASES, MODEL, ON_CPU, Client, Load, children_of, send, wait_until_gone
from reference import FOLDER, check_alone, check_reply, check_together, request_for

# The cell's one rank stops in the middle of its first request, and the cell does not notice.
STUCK = ("--inject-fault", "freeze,step=6", "--stall-timeout", 1000)
SAMPLED = {
    "input_ids": CASES[5]["prompt"],
    "sampling_params": {"seed": 7, "max_new_tokens": 40, "ignore_eos": True, "top_k": 20}
    | {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
    "return_logprob": True,
    "logprob_start_len": 0,
}


class Fleet(ExitStack):
    """Cells and routers that end with the test."""

    def start(self, *words):
        node = self.enter_context(Node(*words))
        self.callback(node.process.send_signal, signal.SIGINT)
        self.callback(node.process.send_signal, signal.SIGCONT)
        return Client([node])

    def cell(self, *flags, model=FOLDER / MODEL, base=ON_CPU):
        return self.start("serve", model, "--port", 0, *base, *flags)

    def router(self, *flags):
        # A starved cell must not be taken for a silent one, except where a test says so.
        return self.start("route", "--port", 0, "--silence-timeout", 1000, *flags)

    def over(self, cells, *flags):
        router = self.router("--worker", *(cell.url for cell in cells), *flags)
        until_cells(router, *["ready"] * len(cells))
        return router


@pytest.fixture
def fleet():
    with Fleet() as made:
        yield made


def until_cells(router, *states):
    def holds(cluster):
        return tuple(cell["state"] for cell in cluster["cells"]) == states

    return router.watch(holds, f"the cells to be {states}")


def pid_of(server):
    return server.nodes[0].process.pid


def cells_of(launcher):
    """Their leaders' pids. Each has a parent that starts it again."""
    return [pid for parent in children_of(pid_of(launcher)) for pid in children_of(parent)]


def wait_until_frozen(pid):
    eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "the rank to freeze")


def frozen_ranks(cell):
    [pid] = cell.pids()
    wait_until_frozen(pid)
    return [pid]


def text_of(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=PATIENCE) as reply:
        return reply.read().decode()


def stream_through(router, body, interrupt):
    """The last event of a stream that only ever grows. `interrupt` comes after the first."""
    events = []
    for event in router.stream(body):
        assert "error" not in event, event
        if not events:
            assert event["meta_info"]["finish_reason"] is None
            interrupt()
        events.append(event)
    for event in events:
        assert event["output_ids"] == events[-1]["output_ids"][: len(event["output_ids"])]
    return events[-1]


def test_replicas_share_the_load_and_keep_their_prefixes(fleet):
    cells = [fleet.cell(), fleet.cell()]
    router = fleet.over(cells)
    check_together(router, CASES)
    router.watch(lambda now: all(cell["routed_requests"] >= 2 for cell in now["cells"]), "both")

    def cached(case):
        body = {"input_ids": case["prompt"], "sampling_params": {"max_new_tokens": 1}}
        return router.ok("/generate", body)["meta_info"]["cached_tokens"]

    assert [cached(case) for case in (CASES[6], CASES[6], CASES[7], CASES[7])] == [95, 95, 149, 149]
    assert text_of(router.url + "/flush_cache").startswith("Cache flushed.")
    assert [cached(case) for case in (CASES[6], CASES[6], CASES[7])] == [0, 95, 0]

    metrics = text_of(router.url + "/metrics")
    assert len(re.findall(r'^lockstep:cell_ready\{.*role="worker"\} 1$', metrics, re.M)) == 2
    tokens = r"^sglang:generation_tokens_total\S* (\d+)$"
    each = [int(re.search(tokens, text_of(cell.url + "/metrics"), re.M)[1]) for cell in cells]
    assert int(re.search(tokens, metrics, re.M)[1]) == sum(each) == 8 * 20 + 7
    info = router.ok("/get_server_info")
    assert (info["port"], info["dp_size"], len(info["internal_states"])) == (router.port, 2, 2)


@pytest.mark.parametrize("fault", ["killed", "silent", "stalled", "stopped"])
def test_a_sampled_stream_continues_on_another_cell(fleet, fault):
    flags = {"stalled": ("--stall-timeout", 1, "--stall-grace", 1000)}.get(fault, ())
    first, second = fleet.cell(*STUCK, "--drain-timeout", 0, *flags), fleet.cell()
    router = fleet.over([first, second], *(("--silence-timeout", 3) * (fault == "silent")))
    number = {"killed": signal.SIGKILL, "silent": signal.SIGSTOP, "stopped": signal.SIGTERM}
    reply = stream_through(
        router, SAMPLED, lambda: fault in number and send([pid_of(first)], number[fault])
    )
    alone = second.ok("/generate", SAMPLED)
    assert reply["output_ids"] == alone["output_ids"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        got, wanted = (
            [entry[0] or 0 for entry in one["meta_info"][name]] for one in (reply, alone)
        )
        assert got == pytest.approx(wanted, abs=2e-3)
    router.watch(lambda now: now["cells"][0]["moved_requests"] > 0, "the move to be counted")


def test_the_scores_of_a_prompt_continue_on_another_cell(fleet):
    first = fleet.cell(*STUCK, "--chunked-prefill-size", 16)
    router = fleet.over([first, fleet.cell()])
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(router.ok, "/generate", request_for(CASES[-1]))
        first.watch(lambda now: now["ranks"][0]["step"] >= 5, "some chunks")
        send([pid_of(first)], signal.SIGKILL)
        check_reply(CASES[-1], reply.result())


def test_text_and_a_grammar_need_no_model_on_the_router(fleet, small_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    base = ("--device", "cpu", "--dtype", "float32", "--chat-template", template)
    first, second = (fleet.cell(*flags, model=small_model, base=base) for flags in (STUCK, ()))
    router = fleet.over([first, second], "--served-model-name", "routed")
    template.unlink()
    chat = {"messages": [{"role": "user", "content": "Hé"}]}
    assert router.ok("/tokenize", chat) == second.ok("/tokenize", chat)
    assert router.ok("/tokenize", chat)["prompt"] == "[Hé]"
    assert router.ok("/v1/models")["data"][0]["id"] == "routed"

    pattern = r" (north|south)-\d{12}é"
    body = {"text": "The way is", "sampling_params": {"seed": 1, "regex": pattern}}
    reply = stream_through(router, body, lambda: send([pid_of(first)], signal.SIGKILL))
    assert re.fullmatch(pattern, reply["text"])
    assert reply["text"] == second.ok("/generate", body)["text"]
    assert router.request("/generate", {**body, "sampling_params": {"regex": "("}})[0] == 400


def test_it_is_ready_only_while_it_can_serve_and_takes_a_cell_back(fleet):
    port = free_port()
    router = fleet.router("--worker-urls", f"127.0.0.1:{port}")
    router.watch(lambda now: "Connection refused" in now["cells"][0]["problem"], "a first call")
    assert router.request("/health")[0] == 503
    assert router.request("/generate", request_for(CASES[0]))[0] == 503
    first = fleet.cell("--port", port)
    router.once("ready")
    with Load(router) as load:
        load.wait_for_replies()
        send([pid_of(first)], signal.SIGKILL)
        assert router.once("recovering")["incidents"][0]["kind"] == "cell_lost"
        assert router.request("/health")[0] == 503
        first.nodes[0].wait()
        fleet.cell("--port", port)
        assert router.once("ready")["incidents"][0]["outcome"] == "resolved"
        load.wait_for_replies()
    assert router.request("/health_generate")[0] == 200


def test_requests_fail_with_the_reason_if_no_cell_returns(fleet):
    cell = fleet.cell(*STUCK)
    router = fleet.over([cell], "--rejoin-timeout", 0)
    events = router.stream(SAMPLED)
    next(events)
    send([pid_of(cell)], signal.SIGKILL)
    assert f"{cell.url} is unreachable" in list(events)[-1]["message"]
    router.once("failed")
    assert router.request("/generate", SAMPLED)[0] == 503


def test_a_cell_with_other_weights_or_another_role_is_refused(fleet, tmp_path):
    other = shutil.copytree(FOLDER / MODEL, tmp_path / "model")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    cells = [fleet.cell(), fleet.cell(model=other), fleet.cell("--disaggregation-mode", "decode")]
    router = fleet.router("--worker", *(cell.url for cell in cells))
    seen = until_cells(router, "ready", "refused", "refused")["cells"]
    both = rf"the digest of the weights is (\w+) on it and (?!\1)\w+ on {cells[0].url}"
    assert re.fullmatch(both, seen[1]["problem"])
    assert "--disaggregation-mode makes it a --decode" in seen[2]["problem"]
    check_alone(router, CASES[:3])


def test_a_prefill_cell_must_have_the_decode_cells_kv_format(fleet):
    prefill = ("--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", 0)
    prefill += ("--transfer-timeout", PATIENCE)
    formats = [("--kv-cache-dtype", "fp8"), ("--page-size", 4), ()]
    prefills = [fleet.cell(*prefill, *flags) for flags in formats]
    decode = fleet.cell("--disaggregation-mode", "decode", "--transfer-timeout", PATIENCE)
    named = [word for cell in prefills for word in ("--prefill", cell.url, "none")]
    router = fleet.router("--pd-disaggregation", *named, "--decode", decode.url)
    seen = until_cells(router, "refused", "refused", "ready", "ready")["cells"]
    assert re.match(r"--kv-cache-dtype is \S*8\S* on it and \S*32 on", seen[0]["problem"])
    assert seen[1]["problem"] == f"--page-size is 4 on it and 16 on {decode.url}"

    def check(case):
        reply = router.ok("/generate", request_for(case) | {"logprob_start_len": -1})
        assert reply["output_ids"] == case["tokens"]

    check(CASES[5])
    router.watch(lambda now: now["load"]["transferred_tokens"] > 0, "the transfer to be counted")
    send([pid_of(prefills[2])], signal.SIGKILL)
    check(CASES[6])
    assert until_cells(router, "refused", "refused", "unreachable", "ready")["state"] == "ready"


def test_keys_guard_the_router_and_the_link(fleet):
    cell = fleet.cell("--api-key", "inner")
    locked_out = fleet.router("--worker", cell.url)
    assert "--worker-api-key" in until_cells(locked_out, "refused")["cells"][0]["problem"]
    router = fleet.router("--worker", cell.url, "--api-key", "outer", "--worker-api-key", "inner")
    router.nodes[0].wait_for_log("ready at")
    assert (router.request("/health")[0], router.request("/cluster")[0]) == (200, 401)
    assert run("status", router.url, "--api-key", "inner").returncode == 1
    shown = run("status", router.url, "--api-key", "outer")
    assert shown.returncode == 0 and f"worker {cell.url} is ready" in shown.stdout


def test_an_abort_reaches_the_cell(fleet):
    cell = fleet.cell(*STUCK)
    router = fleet.over([cell], "--max-concurrent-requests", 1)
    events = router.stream({**SAMPLED, "rid": "mine"})
    next(events)
    assert router.request("/generate", SAMPLED)[0] == 429
    router.ok("/abort_request", {"rid": "mine"})
    assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    cell.watch(lambda now: now["load"]["running"] == 0, "the cell to drop the request")


@pytest.mark.parametrize("whom", ["router", "cell"])
def test_sigterm_drains(fleet, whom):
    cell = fleet.cell(*STUCK, "--drain-timeout", 1000)
    router = fleet.over([cell], "--drain-timeout", 1000)
    stopped = router if whom == "router" else cell

    def interrupt():
        frozen = frozen_ranks(cell)
        send([pid_of(stopped)], signal.SIGTERM)
        router.once("draining" if whom == "router" else "recovering")
        assert router.request("/health")[0] == 503
        send(frozen, signal.SIGCONT)

    check_reply(CASES[3], stream_through(router, request_for(CASES[3]), interrupt))
    assert stopped.nodes[0].wait() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_dp_alone_makes_replicas_that_end_with_their_launcher(fleet, number):
    router = fleet.cell("--dp", 2, "--tp", 2)
    cells = router.once("ready")["cells"]
    assert [len(cell["ranks"]) for cell in cells] == [2, 2]
    check_together(router, CASES)
    ranks = [rank["pid"] for cell in cells for rank in cell["ranks"]]
    replicas = children_of(pid_of(router)) + cells_of(router)
    send([pid_of(router)], number)
    assert router.nodes[0].wait() == (0 if number == signal.SIGTERM else -number)
    wait_until_gone(ranks + replicas)


def test_a_launcher_restarts_its_cells_with_a_back_off_and_goes_on_until_the_last_is_given_up(
    fleet,
):
    router = fleet.cell("--dp", 2, "--max-restarts", 2)
    launcher = router.nodes[0]
    router.once("ready")
    with Load(router) as load:
        for number, said in [
            (signal.SIGKILL, r"killed by signal 9.*again in 1 s"),
            (signal.SIGTERM, r"exited with status 0; starting it again in 1 s"),
            (signal.SIGKILL, r"killed by signal 9.*again in 2 s"),
        ]:
            [before] = router.ok("/cluster")["cells"][0]["ranks"]
            send(cells_of(router)[:1], number)
            launcher.wait_for_log(f"replica-0 .*{said}")
            router.watch(partial(is_ready_without, before["pid"]), "replica-0 to return")
        send(cells_of(router)[:1], signal.SIGKILL)
        launcher.wait_for_log(r"replica-0 .*2 time\(s\) in a row.*the other cells go on")
        load.wait_for_replies()
    send(children_of(pid_of(router)), signal.SIGKILL)
    assert launcher.wait() == 1
    assert "replica-1 was killed by signal 9" in launcher.log.splitlines()[-1]


def is_ready_without(pid, cluster):
    cell = cluster["cells"][0]
    return cell["state"] == "ready" and cell["ranks"][0]["pid"] != pid


def test_a_launchers_cell_drains_when_all_its_processes_are_signalled(fleet):
    router = fleet.cell("--dp", 2, *STUCK, "--drain-timeout", 1000)
    router.once("ready")

    def interrupt():
        busy = router.watch(lambda now: now["cells"][0]["open_requests"] == 1, "the request")
        rank = busy["cells"][0]["ranks"][0]["pid"]
        wait_until_frozen(rank)
        send([pid_of(router), *children_of(pid_of(router)), *cells_of(router)], signal.SIGTERM)
        until_cells(router, "draining", "unreachable")
        send([rank], signal.SIGCONT)

    check_reply(CASES[3], stream_through(router, request_for(CASES[3]), interrupt))
    assert router.nodes[0].wait() == 0 and "starting it again" not in router.nodes[0].log


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("", "--worker URL"),
        ("--prefill localhost:1", "--decode URL"),
        ("--worker localhost:1 --decode localhost:2", "either"),
        ("--worker https://localhost:1", "TLS"),
        ("--worker localhost:1 http://localhost:1/", "named twice"),
        ("--worker localhost:1 --tp 2", "belongs to lockstep serve"),
        ("--worker localhost:1 --service-discovery", "--service-discovery is refused"),
    ],
)
def test_bad_flags(flags, part):
    result = run("route", "--port", 0, *flags.split())
    assert result.returncode == 2 and part in result.stderr, result.stderr
