"""The manual matches the program."""

import json
import re
import shlex
import subprocess

import pytest
from cell import PATIENCE, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S))
    lines = blocks.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize(("page", "count"), [("README.md", 3), ("docs/migrating.md", 3)])
def test_every_launch_command_passes_plan(model_files, page, count):
    launches = [words[2:] for words in commands_in(page) if words[0].endswith("lockstep")]
    assert len(launches) == count
    for flags in launches:
        local = [word.replace("deepseek-ai", str(model_files)) for word in flags]
        local = [word for word in local if not word.startswith(("--input=", "--output="))]
        if "--rehearse" in local:
            local = local[: local.index("--rehearse")]
        result = run("plan", *local)
        assert result.returncode == 0, result.stdout + result.stderr


def test_moving_keeps_every_argument():
    commands = commands_in("docs/migrating.md")
    assert len(commands) == 8
    for before, after in zip(commands[::2], commands[1::2], strict=True):
        first = next(index for index, word in enumerate(before) if word.startswith("--"))
        kept = " ".join(before[first:]).replace("disaggr_torch", "deploy/disaggregated")
        assert kept in " ".join(after)


def test_the_readmes_request_is_answered(chat_server):
    [curl] = [words for words in commands_in("README.md") if words[0] == "curl"]
    words = [word.replace("http://127.0.0.1:30000", chat_server.url) for word in curl]
    reply = subprocess.run([*words, "--noproxy", "*"], capture_output=True, timeout=PATIENCE)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"]


def test_the_flag_reference_is_current():
    """Regenerate it with `build/lockstep flags > docs/flags.md`."""
    assert (ROOT / "docs" / "flags.md").read_text() == run("flags").stdout


def test_every_link_leads_to_a_page_and_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(names) > 20
    folders = (ROOT, ROOT / "src", ROOT / "src" / "backend")
    assert [name for name in names if not any((top / name).exists() for top in folders)] == []
