"""The simulator finds bugs that this test plants in copies of the product's sources."""

import json
import os
import re
import shlex
import subprocess
from itertools import chain
from pathlib import Path

import pytest
from cell import PATIENCE, PROGRAM, ROOT

BUILD = PROGRAM.resolve().parent

# The source, the text to replace, its replacement, and what the simulator should then say. All go
# into one program, where BUG is true for the one that is chosen.
BUGS = {
    "the ledger frees pages that a step still uses": (
        "src/sched/lane.cc",
        "if (in_flight(job)) {",
        "if (!BUG && in_flight(job)) {",
        "was handed out while step",
    ),
    "a restart forgets the tokens already sent": (
        "src/cluster/dispatcher.cc",
        "scheduler_->submit(id, request);",
        "Request copy = request; if (BUG) copy.earlier_output = {}; scheduler_->submit(id, copy);",
        "wrong token",
    ),
    "start-up sizes the cache by the last rank to load": (
        "src/cluster/startup.cc",
        ": pools_.within(",
        ": (BUG ? PoolSizes{INT32_MAX, INT32_MAX} : pools_).within(",
        "has room for",
    ),
    "diagnosis takes a GPU that has left a collective to be inside it": (
        "src/program/diagnosis.cc",
        "stamped_group(cell, rank, false)",
        "stamped_group(cell, rank, BUG)",
        "expected rank_stalled",
    ),
    "a paused cell goes on planning steps": (
        "src/cluster/coordinator_commands.cc",
        "set_frozen(paused_ || ",
        "set_frozen((!BUG && paused_) || ",
        "paused or asleep",
    ),
    "reports of an earlier epoch are believed": (
        "src/cluster/coordinator.cc",
        " || report.epoch != cell_.epoch",
        " || (!BUG && report.epoch != cell_.epoch)",
        "false alarm|expected",
    ),
}


def simulate(program, first, count, bug=""):
    command = [program, str(first), str(count)]
    options = {"cwd": ROOT, "env": os.environ | {"BUG": bug}, "timeout": PATIENCE}
    return subprocess.run(command, capture_output=True, text=True, **options)


def planted_units():
    """The text and the flags of each translation unit with a bug."""
    copies = {}
    for bug, (source, old, new, _) in BUGS.items():
        text = (ROOT / source).read_text()
        assert text.count(old) == 1, f"{source} has changed: plant this bug anew"
        chosen = f'(std::string_view(std::getenv("BUG")) == "{bug}")'
        copies[str(ROOT / source)] = text.replace(old, new.replace("BUG", chosen))
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        unity = unit.parent.name == "Unity"
        files = re.findall(r'#include "(.*)"', unit.read_text()) if unity else [str(unit)]
        if copies.keys() & files:
            text = "".join(copies.get(file) or Path(file).read_text() for file in files)
            yield text, re.findall(r"(?<= )(?:-I|-D|-std)\S+", entry["command"])


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    if not (BUILD / "simulate").exists():
        pytest.skip("the simulator has not been built")
    folder = tmp_path_factory.mktemp("bugs")
    listing = ["ninja", "-C", BUILD, "-t", "commands", "simulate"]
    commands = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    # The last command links, between two that do nothing.
    compiler, *linking = shlex.split(commands.splitlines()[-1].strip(":& "))
    linking[linking.index("-o") + 1] = folder / "simulate"
    linking = [word for word in linking if word != "-O2"]
    texts, flags = zip(*planted_units(), strict=True)
    (source := folder / "planted.cc").write_text("".join(texts))  # One unit compiles sooner.
    # The linker takes nothing from a library that it has already.
    subprocess.run([compiler, *chain(*flags), source, *linking], cwd=BUILD, check=True)
    return folder / "simulate"


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds_it_and_the_seed_replays(flawed, bug):
    found = re.search(r"seed (\d+) fails: .*", simulate(flawed, 1, 2000, bug).stdout)
    assert found and re.search(BUGS[bug][-1], found[0])
    print(found[0])
    replay = simulate(flawed, found[1], 1, bug).stdout
    assert found[0] in replay and replay == simulate(flawed, found[1], 1, bug).stdout
    assert simulate(BUILD / "simulate", found[1], 1).returncode == 0
