import os
from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("pairs", "reference")

from cell import Server, serving  # noqa: E402
from reference import EXACT, FOLDER  # noqa: E402


def _folder_from(variable: str, what: str) -> Path:
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name the folder of {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def small_model() -> Path:
    return _folder_from("LOCKSTEP_SMALL_MODEL", "SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def model_files() -> Path:
    return _folder_from("LOCKSTEP_MODEL_FILES", "the published models' configs")


@pytest.fixture(scope="session")
def launch_commands() -> Path:
    return _folder_from("LOCKSTEP_LAUNCH_COMMANDS", "commands.txt") / "commands.txt"


@pytest.fixture(scope="session")
def chat_server(small_model: Path) -> Iterator[Server]:
    """SmolLM2 on one rank, in float32, under the name "smol"."""
    with serving(small_model, "--dtype", "float32", "--served-model-name", "smol") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server() -> Iterator[Server]:
    """A random DeepSeek-V2 checkpoint that has no tokenizer, in float32."""
    with serving(FOLDER / "deepseek_v2_lite", *EXACT) as server:
        yield server
