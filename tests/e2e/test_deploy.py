"""The files in deploy/ and the installation, as far as they run without a cluster."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from cell import PATIENCE, PROGRAM, ROOT, eventually, free_port, run
from reference import FOLDER

DEPLOY = ROOT / "deploy"

# Two nodes, both on loopback.
STAND_INS = {
    "scontrol": "printf '127.0.0.1\\nsecond\\n'",
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done\n'
    'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
}


def test_the_slurm_script_checks_and_then_serves(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "LOCKSTEP_PROGRAM": str(PROGRAM),
        "LOCKSTEP_LEADER_PORT": str(free_port()),
    }
    flags = ["--model-path", FOLDER / "deepseek_v2_lite", "--skip-tokenizer-init", "--tp", "2"]
    command = [DEPLOY / "slurm.sh", *flags, "--device", "cpu", "--port", "0"]
    log = tmp_path / "log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True) as job,
    ):
        try:
            eventually(lambda: "ready at" in log.read_text() or job.poll() is not None, "the cell")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    text = log.read_text()
    assert re.search(r"every node took part.*on 2 nodes.*ready at", text, re.DOTALL), text


def test_the_arguments_for_kubernetes_make_a_cell(model_files):
    text = (DEPLOY / "kubernetes.yaml").read_text()
    given = {"LWS_GROUP_SIZE": "2", "NODE_RANK": "0", "LWS_LEADER_ADDRESS": "localhost"}
    words = re.findall(r"^ *- (--\S+)$", re.sub(r"\$\((\w+)\)", lambda m: given[m[1]], text), re.M)
    model = f"--model-path={model_files / 'DeepSeek-V2'}"
    result = run("plan", *words, model)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "16 CUDA ranks on 2 nodes" in result.stdout


def test_the_installed_program_runs(tmp_path):
    install = ["cmake", "--install", PROGRAM.parent, "--prefix", tmp_path]
    subprocess.run(install, check=True, capture_output=True, timeout=PATIENCE)
    version = subprocess.check_output([tmp_path / "bin" / "lockstep", "--version"], text=True)
    assert version == run("--version").stdout
    assert os.access(tmp_path / "share" / "doc" / "lockstep" / "deploy" / "slurm.sh", os.X_OK)
