#!/usr/bin/env bash
#SBATCH --job-name=lockstep
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#
# Checks the allocation with lockstep doctor, then serves on all of it:
#
#   sbatch --nodes=2 --gpus-per-node=8 deploy/slurm.sh --model-path MODEL --tp 16 --host 0.0.0.0
#
# Has run under Slurm 22.05 on two nodes that were network namespaces of one machine, with CPU
# ranks. It has never had GPUs.
set -euo pipefail

leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
cell=(--nnodes "$SLURM_JOB_NUM_NODES" --dist-init-addr "$leader:${LOCKSTEP_LEADER_PORT:-20000}")

# srun hands the environment to every node, so only this job's nodes can join.
export LOCKSTEP_JOIN_TOKEN=${LOCKSTEP_JOIN_TOKEN:-$(head -c 24 /dev/urandom | base64)}

# One task a node, which starts that node's ranks. The login shell's limit on locked memory stays
# behind, and the task gets all of the node's cores.
# shellcheck disable=SC2016  # SLURM_NODEID is for each node's own shell.
on_every_node() {
  srun --ntasks-per-node=1 --cpu-bind=none --propagate=NONE \
    bash -c 'exec "$@" --node-rank "$SLURM_NODEID"' bash "${LOCKSTEP_PROGRAM:-lockstep}" "$@"
}

on_every_node doctor "${cell[@]}" "$@"
on_every_node serve "${cell[@]}" "$@"
