"""CI's own checks fail when they should."""

import os
import shutil
import subprocess
import sys

import pytest
from cell import PATIENCE, PROGRAM, ROOT


def outcome(*command, ci=""):
    env = os.environ | {"CI": ci}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE)
    return done.returncode, done.stdout


def check_includes(root):
    return outcome(sys.executable, ROOT / "scripts/check_includes.py", root)


def test_includes_keep_to_the_order_of_folders():
    status, output = check_includes(ROOT)
    assert status == 0, output


@pytest.mark.parametrize(
    ("file", "include", "complaint"),
    [
        ("base/new.h", '"plan/step.h"', "src/base/new.h:1: base may not include plan"),
        ("backend/cuda/new.cu", "<cli/help.h>", "backend may not include cli"),
        ("sched/new.cc", '"../cluster/leader.h"', "by its path from src/"),
        ("unlisted/new.cc", '"base/error.h"', "unlisted is not among LOCKSTEP_FOLDERS"),
    ],
)
def test_a_wrong_include_is_found(tmp_path, file, include, complaint):
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    planted = shutil.copytree(ROOT / "src", tmp_path / "src") / file
    planted.parent.mkdir(exist_ok=True)
    planted.write_text(f"#include {include}\n")
    status, output = check_includes(tmp_path)
    assert status == 1 and complaint in output and len(output.splitlines()) == 1


@pytest.mark.parametrize(
    ("source", "status_in_ci"),
    [
        ("def test(): pytest.skip('no browser')", 1),
        ("@pytest.mark.skipif(True, reason='no model')\ndef test(): pass", 1),
        ("@pytest.mark.xfail\ndef test(): raise ValueError", 1),
        ("pytest.importorskip('no_such_module')", 2),
        ("import gpu\ngpu.needs_gpu()", 0),
    ],
)
def test_in_ci_pytest_may_skip_only_for_a_gpu(tmp_path, source, status_in_ci):
    (tmp_path / "test_planted.py").write_text(f"import pytest\n{source}\n")
    (tmp_path / "test_sound.py").write_text("def test(): pass\n")
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", tmp_path]
    command += ["-p", "no:cacheprovider"]
    assert outcome(*command)[0] == 0
    status, output = outcome(*command, ci="true")
    assert status == status_in_ci and ("only a missing GPU" in output) == (status != 0)


def test_in_ci_a_unit_test_may_skip_only_for_a_gpu():
    program = PROGRAM.parent / "planted_skips"
    assert outcome(program)[0] == 0
    assert outcome(program, "--gtest_filter=*ForAGpu", ci="true")[0] == 0
    status, output = outcome(program, "--gtest_filter=*ForAFile", ci="true")
    assert status == 1 and "only a missing GPU may skip a test: a file is missing" in output
    assert "[  SKIPPED ]" not in output  # ctest would go by that, and not by the status.
