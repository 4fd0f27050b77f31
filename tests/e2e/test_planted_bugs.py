"""The simulator finds bugs that this test plants in copies of the product's sources."""

import re
import shlex
import subprocess

import pytest
from cell import PATIENCE, PROGRAM, ROOT

BUILD = PROGRAM.resolve().parent

# The source, the text to replace, its replacement, and what the simulator should then say.
BUGS = {
    "the ledger frees pages that a step still uses": (
        "src/sched/lane.cc",
        "if (in_flight(job)) {",
        "if (false) {",
        "was handed out while step",
    ),
    "a restart forgets the tokens already sent": (
        "src/cluster/dispatcher.cc",
        "request.earlier_output.push_back(scored.token);",
        "static_cast<void>(scored);",
        "wrong token",
    ),
    "start-up sizes the cache by the last rank to load": (
        "src/cluster/startup.cc",
        "std::min(pages_, ",
        "std::min(INT32_MAX, ",
        "has room for",
    ),
    "diagnosis takes a GPU that has left a collective to be inside it": (
        "src/program/diagnosis.cc",
        "stamped_start(scene, rank, false)",
        "stamped_start(scene, rank, true)",
        "expected rank_stalled",
    ),
    "reports of an earlier epoch are believed": (
        "src/cluster/coordinator.cc",
        " || report.epoch != cell_.epoch",
        "",
        "false alarm|expected",
    ),
}


def simulate(program, first, count):
    command = [program, str(first), str(count)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)


def build_with(source, text, folder):
    """The simulator, with `text` in the place of one source file."""
    listing = ["ninja", "-C", BUILD, "-t", "commands", "simulate"]
    commands = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    [compiling] = [line for line in commands.splitlines() if line.endswith(source)]
    # The last command links, between two that do nothing.
    compiler, *linking = shlex.split(commands.splitlines()[-1].strip(":& "))
    flags = [word for word in shlex.split(compiling) if word.startswith(("-I", "-D", "-std"))]
    (folder / "bug.cc").write_text(text)
    linking[linking.index("-o") + 1] = folder / "simulate"
    # The linker takes nothing from a library that it has already.
    subprocess.run([compiler, *flags, folder / "bug.cc", *linking], cwd=BUILD, check=True)
    return folder / "simulate"


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds_it_and_the_seed_replays(tmp_path, bug):
    if not (BUILD / "simulate").exists():
        pytest.skip("the simulator has not been built")
    source, old, new, symptom = BUGS[bug]
    text = (ROOT / source).read_text()
    assert text.count(old) == 1, f"{source} has changed: plant this bug anew"
    flawed = build_with(source, text.replace(old, new), tmp_path)

    found = re.search(r"seed (\d+) fails: .*", simulate(flawed, 1, 2000).stdout)
    assert found and re.search(symptom, found[0])
    print(found[0])
    replay = simulate(flawed, found[1], 1).stdout
    assert found[0] in replay and replay == simulate(flawed, found[1], 1).stdout
    assert simulate(BUILD / "simulate", found[1], 1).returncode == 0
