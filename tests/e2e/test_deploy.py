"""The files in deploy/ and the installation, as far as they run without a cluster."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest
from cell import PATIENCE, PROGRAM, ROOT, eventually, free_port, run
from namespaces import lan
from reference import FOLDER

DEPLOY = ROOT / "deploy"

# Two nodes, both on loopback.
STAND_INS = {
    "scontrol": "printf '127.0.0.1\\nsecond\\n'",
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done\n'
    'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
}


ARGUMENTS = ["1", "2", "4", "4480", "true", "1", "4", "16", "16", "true", "0.7", "288", "2"]


def job_of(folder, stand_ins, **variables):
    """The environment of a batch script."""
    for name, script in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    given = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "nodes", "LOCKSTEP_PROGRAM": PROGRAM}
    given |= {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_STATE_HOME": folder, **variables}
    return os.environ | {name: str(value) for name, value in given.items()}


@contextmanager
def running(command, env, log):
    """As Slurm does, it ends all that the script has started."""
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True) as job,
    ):
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_the_slurm_script_checks_and_then_serves(tmp_path):
    env = job_of(tmp_path, STAND_INS, SLURM_JOB_NUM_NODES=2, LOCKSTEP_LEADER_PORT=free_port())
    flags = ["--model-path", FOLDER / "deepseek_v2_lite", "--skip-tokenizer-init", "--tp", "2"]
    command = [DEPLOY / "slurm.sh", *flags, "--device", "cpu", "--port", "0"]
    log = tmp_path / "log"
    with running(command, env, log) as job:
        eventually(lambda: "ready at" in log.read_text() or job.poll() is not None, "the cell")
    text = log.read_text()
    assert re.search(r"every node took part.*on 2 nodes.*ready at", text, re.DOTALL), text


def test_the_disaggregated_script_serves_and_benchmarks_on_three_nodes(tmp_path):
    with lan(3) as network:
        hosts = network.hosts
        tasks = "".join(
            f"SLURM_PROCID={task} SLURM_NODEID={task // 2} "
            f'nsenter --target {hosts[task // 2].pid} --net --uts "$@" &\n'
            for task in range(6)
        )
        stand_ins = {
            "scontrol": "printf '%s\\n' " + " ".join(host.address for host in hosts),
            "srun": 'while [ "${1#-}" != "$1" ]; do shift; done\n'
            f"export SLURM_STEP_NUM_TASKS=6 SLURM_STEP_TASKS_PER_NODE='2(x3)'\n{tasks}wait",
        }
        env = job_of(
            tmp_path,
            stand_ins,
            SLURM_NTASKS=6,
            SLURM_JOB_SEGMENT_SIZE=6,
            LOCKSTEP_MODEL=FOLDER / "mtp" / "trained",
            LOCKSTEP_RESULTS=tmp_path,
            LOCKSTEP_ROUNDS=2,
            LOCKSTEP_FLAGS="--device cpu --skip-tokenizer-init",
            LOCKSTEP_BENCH_FLAGS="--token-ids 27 --input-len 40 --output-len 4",
        )
        command = [*hosts[0].prefix, DEPLOY / "disaggregated.slurm", *ARGUMENTS, "1 3"]
        with running(command, env, tmp_path / "log") as job:
            assert job.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    log = (tmp_path / "log").read_text()
    assert "counts nodes, not tasks" in log and "a decode cell on node-1 has connected" in log
    assert "they are rebalanced every 1000 steps" in log
    assert log.count("drafts up to 2 token(s) a step") == 2
    assert log.count("WIDEEP is translated") == 1
    assert (tmp_path / "concurrency-3.txt").read_text()
    cells = json.loads((tmp_path / "cluster.json").read_text())["cells"]
    assert [[rank["host"] for rank in cell["ranks"]] for cell in cells] == [
        ["node-0"] * 2,
        ["node-1"] * 2 + ["node-2"] * 2,
    ]


@pytest.mark.parametrize(
    ("position", "value", "part"),
    [
        (12, "many", "eplb_num_slots is 'many'"),
        (13, "8", "mtp_size is '8'"),
        (5, "True", "ctx_enable_attention_dp is 'True'"),
        (14, "", "concurrency is ''"),
        (7, "8", "--ntasks=10"),
    ],
)
def test_the_disaggregated_script_refuses_by_name(tmp_path, position, value, part):
    env = job_of(tmp_path, STAND_INS, SLURM_NTASKS=6, LOCKSTEP_MODEL="model")
    command = [DEPLOY / "disaggregated.slurm", *ARGUMENTS, "1"]
    command[position] = value
    result = subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 2 and part in result.stderr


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
    assert (tmp_path / "share" / "bash-completion" / "completions" / "lockstep").is_file()


@pytest.mark.parametrize("script", ["slurm.sh", "disaggregated.slurm"])
def test_a_slurm_job_takes_all_the_cores_and_memory_of_its_nodes(script):
    # sbatch reads its options up to the first command.
    head = re.split(r"^[^#]", (DEPLOY / script).read_text(), maxsplit=1, flags=re.M)[0]
    assert {"--exclusive", "--mem=0"} <= set(re.findall(r"^#SBATCH (\S+)$", head, re.M))


def test_the_image_has_nccl_and_code_for_every_deployments_gpu():
    _, build, final = re.split(r"^FROM ", (DEPLOY / "Dockerfile").read_text(), flags=re.M)
    assert {"90", "100"} <= set(re.search('ARCHITECTURES="(.*)"', build)[1].split(";"))
    assert "-DCMAKE_CUDA_ARCHITECTURES=$ARCHITECTURES" in build
    assert "libnccl-dev=$NCCL" in build
    assert all("\nARG NCCL\n" in stage and "libnccl2=$NCCL" in stage for stage in (build, final))
