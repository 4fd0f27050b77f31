"""A cell names what has failed, restarts, and loses no request."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from campaign import LAYOUTS, run_faults
from cell import ROOT, eventually, run
from faults import CASES, Cell, Load, common_cause, last_words, send, wait_until_gone
from reference import check_together, request_for

COMBINE = "layers.2.moe.combine"
LONG = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 2500, "ignore_eos": True}}


def test_a_crash_is_named_on_every_node_and_streams_continue():
    fault = f"crash,rank=3,step=9,op={COMBINE}"
    with Cell("--tp", 4, "--inject-fault", fault, nodes=2) as cell:
        client = cell.ready()
        before = client.pids()
        with ThreadPoolExecutor(len(CASES)) as pool:
            list(pool.map(client.check_stream, CASES))
        cluster = client.once("ready", epoch=2)
        [incident] = cluster["incidents"]
        assert (incident["kind"], incident["ranks"]) == ("rank_crashed", [3])
        assert (incident["step"], incident["layer"], incident["op"]) == (9, 2, COMBINE)
        assert (incident["outcome"], cluster["restarts"]) == ("restarted", 1)
        for node in client.nodes:
            assert incident["message"] in node.log and incident["advice"] in node.log
        wait_until_gone(before)


@pytest.mark.parametrize(("peer", "advice"), [(1, "share a node"), (2, "between these hosts")])
def test_the_advice_for_a_lost_message_fits_the_way_that_it_took(peer, advice):
    fault = f"drop,rank=0,peer={peer},step=3"
    with Cell("--tp", 4, "--inject-fault", fault, "--stall-grace", 0, nodes=2) as cell:
        client = cell.ready()
        client.check_stream(CASES[0])
        incident = client.incident()
    assert (incident["kind"], incident["ranks"]) == ("link_stalled", [0, peer])
    assert advice in incident["advice"]


def test_a_short_part_of_the_campaign():
    outcomes, replies = run_faults(LAYOUTS[3], count=5, seed=1)
    assert len({outcome.name for outcome in outcomes}) == 5 and replies > 0


def test_sampling_penalties_and_prompt_scores_continue_across_restarts():
    sampling = {"temperature": 1, "sampling_seed": 7, "min_new_tokens": 30, "max_new_tokens": 40}
    sampling |= {"frequency_penalty": 1.5, "repetition_penalty": 1.3}
    sampling["stop_token_ids"] = list(range(100, 200))
    request = request_for(CASES[-1]) | {"sampling_params": sampling}
    # The first strikes in the middle of the prompt, and the second in the middle of the output.
    faults = ["--inject-fault", "crash,step=3", "--inject-fault", "crash,step=25,epoch=2"]
    with Cell("--chunked-prefill-size", 32, *faults) as cell:
        client = cell.ready()
        interrupted = client.ok("/generate", request)
        assert client.ok("/cluster")["restarts"] == 2
        whole = client.ok("/generate", request)
    assert interrupted["output_ids"] == whole["output_ids"] and len(whole["output_ids"]) > 30
    scores = [score for score, *_ in interrupted["meta_info"]["input_token_logprobs"][1:]]
    assert scores == pytest.approx(CASES[-1]["prompt_logprobs"], abs=2e-3)


def test_a_stall_that_ends_by_itself_needs_no_restart():
    with Cell("--tp", 2, "--stall-grace", 1000) as cell:
        client = cell.ready()
        pids = client.pids()
        with Load(client) as load:
            load.wait_for_replies()
            send(pids[1:], signal.SIGSTOP)
            client.once("stalled")
            assert client.request("/health")[0] == 503
            send(pids[1:], signal.SIGCONT)
            cluster = client.once("ready")
            load.wait_for_replies()
        assert [(one["ranks"], one["outcome"]) for one in cluster["incidents"]] == [
            ([1], "resolved")
        ]
        assert client.pids() == pids and client.request("/health")[0] == 200


def test_a_request_that_keeps_killing_the_cell_fails_alone():
    used = {token for case in CASES for token in case["prompt"] + case["tokens"]}
    poison = min(set(range(2, 250)) - used)
    with Cell("--inject-fault", f"crash,token={poison},epoch=all") as cell:
        client = cell.ready()
        with Load(client) as load:
            load.wait_for_replies()
            status, error = client.request("/generate", {"input_ids": [5, poison, 6]})
            load.wait_for_replies()
        assert status >= 500 and "on this request" in error["message"]
        assert 3 <= client.ok("/cluster")["restarts"] <= 5


def test_replays_and_restarts_are_capped():
    limits = ["--max-replays", 1, "--max-restarts", 2]
    with Cell("--tp", 2, "--inject-fault", "crash,step=8,epoch=all", *limits, nodes=2) as cell:
        client = cell.ready()
        assert "--max-replays" in client.request("/generate", LONG)[1]["message"]
        assert "--max-restarts" in client.request("/generate", LONG)[1]["message"]
        assert "giving up after 2 restart" in common_cause(client.nodes)


def test_a_lost_node_is_waited_for_and_rejoins():
    with Cell("--tp", 2, nodes=2) as cell:
        client = cell.ready()
        with Load(client) as load:
            load.wait_for_replies()
            cell.nodes[1].process.kill()
            assert client.once("recovering")["missing_nodes"] == [1]
            assert client.request("/health")[0] == 503
            # A newcomer's mistake is its own, and the cell waits on.
            assert "--tp-size" in last_words(cell.start_node(1, "--tp", 4))
            cell.start_node(1)
            load.wait_for_replies()
            [incident] = client.once("ready", epoch=2)["incidents"]
        assert (incident["kind"], incident["ranks"]) == ("node_lost", [1])


def test_a_lost_node_is_not_waited_for_forever():
    with Cell("--tp", 3, "--rejoin-timeout", 1, "--min-nodes", 3, nodes=3) as cell:
        nodes = cell.ready().nodes
        nodes[2].process.kill()
        assert "node 2 did not come back" in common_cause(nodes[:2])


def test_sigterm_to_every_node_drains():
    with Cell("--tp", 2, "--stall-timeout", 1000, "--drain-timeout", 1000, nodes=2) as cell:
        client = cell.ready()
        pids = client.pids()
        # So that the requests are certain to be open when the signal comes.
        send(pids[:1], signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            replies = pool.submit(check_together, client, CASES)

            def all_open():
                load = client.ok("/cluster")["load"]
                return load["running"] + load["waiting"] == len(CASES)

            eventually(all_open, "the requests")
            send([*(node.process.pid for node in client.nodes), *pids], signal.SIGTERM)
            client.once("draining")
            assert client.request("/health")[0] == 503
            assert client.request("/generate", LONG)[0] == 503
            send(pids[:1], signal.SIGCONT)
            replies.result()
        assert [node.wait() for node in client.nodes] == [0, 0]


def test_an_incident_is_saved_without_prompts_or_secrets(tmp_path):
    secrets = {"LOCKSTEP_JOIN_TOKEN": "hunter1", "VLLM_API_KEY": "hunter2"}
    secrets |= {"SGLANG_STORAGE_URL": "s3://me:hunter3@x", "NCCL_PLUGIN_SECRET": "hunter4"}
    prompt = [211, 213, 217, 219, 223]
    requests = json.dumps({"input_ids": prompt, "sampling_params": {"ignore_eos": True}})
    with Cell("--tp", 2, "--inject-fault", f"crash,rank=1,step=4,op={COMBINE}") as cell:
        words = ["generate", *cell.words[1:], "--incident-dir", tmp_path]
        result = run(*words, stdin=requests, env={"NCCL_DEBUG": "INFO", **secrets})
    assert result.returncode == 0 and len(json.loads(result.stdout)["output_ids"]) == 128

    [path] = tmp_path.iterdir()
    assert f"lockstep explain {path}" in result.stderr
    assert path.stat().st_mode & 0o077 == 0
    saved = json.loads(path.read_text())
    compact = json.dumps(saved, separators=(",", ":"))
    assert "hunter" not in compact and "211,213" not in compact
    assert (saved["version"], saved["outcome"]) == (1, "restarted")
    assert saved["ranks"][1]["recent_ops"][-2:] == ["layers.2.moe.experts", COMBINE]
    text = run("explain", path).stdout
    for part in (f"rank 0 waits in {COMBINE}", "injecting the fault", "--tp 2", "NCCL_DEBUG=INFO"):
        assert part in text


def test_a_verdict_does_not_depend_on_a_disk():
    with Cell("--inject-fault", "crash,step=2", "--incident-dir", "/proc/none") as cell:
        client = cell.ready()
        client.check_stream(CASES[0])
        assert client.incident()["file"] is None and "--incident-dir" in cell.nodes[0].log


SAMPLE = ROOT / "tests/cluster/incident_v1.json"


def test_an_incident_of_version_1_can_still_be_read():
    verdict = json.loads(SAMPLE.read_text())["verdict"]
    text = run("explain", SAMPLE).stdout
    assert text.startswith(f"link_stalled: {verdict['message']}\n")
    assert all(wait in text for wait in verdict["waits"]) and "Node 1 (node-1" in text


@pytest.mark.parametrize(
    ("change", "status", "part"),
    [
        ({"version": 2}, 2, "version 2"),
        ({"format": None}, 2, "no incident file"),
        ({"ranks": [{}]}, 2, "damaged"),
        ({"outcome": "\x1b[2J\x9b", "added_later": 1}, 0, "Outcome: \\x1b[2J\\x9b."),
    ],
)
def test_explain_takes_any_file(tmp_path: Path, change, status, part):
    path = tmp_path / "incident.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    result = run("explain", path)
    assert result.returncode == status and part in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        ("melt", "crash, freeze, hang, drop, device"),
        ("crash,rank=2", "0 to 1"),
        ("crash,op=layers.9.mlp", "embed, embed.reduce"),
        ("crash,step=soon", "'soon'"),
        ("drop,peer=0", "another rank"),
        ("skip,phase=ready", "rehearsal"),
    ],
)
def test_a_fault_that_could_never_strike_is_refused(fault, part):
    with Cell("--tp", 2, "--inject-fault", fault) as cell:
        assert part in last_words(cell.start_node(0))


def test_faults_cannot_come_from_a_config_file(tmp_path):
    (tmp_path / "flags.yaml").write_text("inject-fault: crash\n")
    with Cell("--config", tmp_path / "flags.yaml") as cell:
        assert "on the command line" in last_words(cell.start_node(0))
