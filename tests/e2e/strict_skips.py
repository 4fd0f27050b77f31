"""A pytest plugin: where CI is set, only a missing GPU may skip a test. pyproject.toml loads it."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import TypeVar

import pytest

NO_GPU = "this machine has no GPU"

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)


def machine_has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def judged(report: Report) -> Report:
    if not (report.skipped and os.environ.get("CI")):
        return report
    # pytest counts an expected failure as a skip, and would not count it as a failure.
    reason = vars(report).pop("wasxfail", None) or str(report.longrepr)
    if machine_has_gpu() or NO_GPU not in reason:
        report.outcome = "failed"
        report.longrepr = f"in CI only a missing GPU may skip a test: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return judged((yield))
