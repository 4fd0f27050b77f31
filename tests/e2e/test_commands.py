"""`lockstep status`, --version and completion."""

import json
import re
import subprocess

import pytest
from cell import PATIENCE, PROGRAM, ROOT, Node, free_port, run
from mock_cell import showing, stalled_cell


def test_status_shows_a_ready_cell(tiny_server):
    text = run("status", tiny_server.url)
    assert text.returncode == 0
    assert text.stdout.startswith(f"{tiny_server.url} is ready, in epoch 1\n")
    cluster = json.loads(run("status", tiny_server.url + "/", "--json").stdout)
    assert cluster["ranks"][0]["pid"] == tiny_server.ok("/cluster")["ranks"][0]["pid"]


def test_status_fits_an_incident_among_320_ranks_on_a_screen():
    cell = stalled_cell()
    cell["incidents"][0]["advice"] += "\x1b[2J"
    with showing(cell) as address:
        result = run("status", address)
    assert result.returncode == 1
    assert "node 21 (gpu-21), step 412, layers.4.moe.dispatch: ranks 168-175\n" in result.stdout
    assert "rank_stalled (open): rank 171 on gpu-21 has stopped" in result.stdout
    assert "\x1b" not in result.stdout and len(result.stdout.splitlines()) < 50


def test_status_watches_a_cell_change():
    cell = stalled_cell()
    with showing(cell) as address, Node("status", address, "--watch") as watcher:
        watcher.wait_for_log("is stalled")
        cell["state"] = "ready"
        watcher.wait_for_log("is ready")


def test_status_names_a_server_that_is_not_there():
    url = f"http://127.0.0.1:{free_port()}"
    result = run("status", url)
    assert result.returncode == 1 and url in result.stderr


def test_the_version_has_what_a_bug_report_needs():
    form = (
        r"lockstep \d+\.\d+\.\d+ \(cpu(, cuda)?\)\ncommit: ([0-9a-f]{12,}(-dirty)?|unknown)\n"
        r"build: [0-9a-f]{12}\nbuilt with: \w+ [\d.]+(, [\w-]+ \d[\w.-]*)+\n"
        r"the version of UCX: [\d.]+\n"
    )
    assert re.match(form, run("--version").stdout)


def test_every_command_has_help():
    listed = re.findall(r"^  (\w+)  ", run("--help").stdout, re.MULTILINE)
    assert {"serve", "download", "explain", "flags", "help"} <= set(listed)
    for command in [*listed, "complete", "rank", "keeper", "receiver"]:
        for words in ([command, "--help"], [command, "-h"], ["help", command]):
            result = run(*words)
            assert (result.returncode, result.stderr) == (0, ""), words
            assert result.stdout.startswith(f"Usage: lockstep {command}"), words


def test_help_takes_a_dialect_and_names_a_misspelt_command():
    assert "--max-num-seqs" in run("help", "serve", "--dialect", "vllm").stdout
    result = run("help", "downlod")
    assert result.returncode == 2 and "did you mean lockstep download?" in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ro", "route"),
        ("--help", "--help"),
        ("help do", "doctor download"),
        ("serve --mem-f", "--mem-fraction-static"),
        ("serve --max-num", ""),
        ("serve --dialect vllm --max-num-se", "--max-num-seqs"),
        ("serve --dialect = vllm --max-num-se", "--max-num-seqs"),
        ("serve --dialect t", "trtllm"),
        ("serve --device c", "cpu cuda"),
        ("serve --enable-ep-", "--enable-ep-moe"),
        ("serve --config f", ""),
        ("route --worker-", "--worker-urls --worker-api-key --worker-startup-timeout-secs"),
    ],
)
def test_bash_completes_from_the_option_tables(line, expected):
    script = f"""source {ROOT}/src/cli/completion.bash
        COMP_WORDS=(lockstep "$@") COMP_CWORD=$#
        _lockstep {PROGRAM} && echo "${{COMPREPLY[@]:0:3}}" """
    command = ["bash", "-c", script, "bash", *line.split()]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE).strip() == expected
