"""What the tests that need a GPU share."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
from strict_skips import NO_GPU, machine_has_gpu


def needs_gpu() -> None:
    if not machine_has_gpu():
        pytest.skip(NO_GPU, allow_module_level=True)


@contextmanager
def sharing_gpu() -> Iterator[dict[str, str]]:
    """The environment of a private MPS daemon, without which ranks on one GPU take turns slowly."""
    control = "nvidia-cuda-mps-control"
    with tempfile.TemporaryDirectory() as folder:
        env = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run([control, "-d"], env=os.environ | env, check=True)
        try:
            yield env
        finally:
            subprocess.run([control], input=b"quit\n", env=os.environ | env, check=True)


def used_bytes() -> int:
    """Of the first GPU, by all processes."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout) << 20
