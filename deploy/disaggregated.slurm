#!/usr/bin/env bash
#SBATCH --job-name=lockstep-disaggregated
#SBATCH --exclusive
#SBATCH --mem=0
#
# Starts prefill cells, decode cells and their router, with one task a GPU, and benchmarks them. It
# takes the 14 arguments of TensorRT-LLM's disaggr_torch.slurm:
#
#   LOCKSTEP_MODEL=MODEL sbatch --nodes=3 --ntasks=12 --ntasks-per-node=4 --gres=gpu:4 --segment=3 \
#     deploy/disaggregated.slurm 1 4 4 4480 true 1 8 1024 1024 true 0.7 0 0 "64 512"
#
# The two lines above take whole nodes: Slurm's default is one CPU, and its memory, for each task.
# docs/deploy.md lists the arguments and the other variables.
#
# Has run under Slurm 22.05 on three nodes that were network namespaces of one machine, with CPU
# ranks. It has never had GPUs, and that release has no --segment, so only a stand-in has set one.
set -euo pipefail

say() { echo "disaggregated.slurm: $*" >&2; }
refuse() {
  say "$*"
  exit 2
}

names=(num_ctx_servers ctx_tp_size ctx_batch_size ctx_max_num_tokens ctx_enable_attention_dp
  num_gen_servers gen_tp_size gen_batch_size gen_max_num_tokens gen_enable_attention_dp
  gen_gpu_memory_fraction eplb_num_slots mtp_size concurrency)
(($# == ${#names[@]})) || refuse "it takes ${#names[@]} arguments and has got $#: ${names[*]}"

declare -A given
for name in "${names[@]}"; do
  given[$name]=$1
  case $name in
    *_attention_dp) form='true|false' wanted='true or false' ;;
    *_fraction) form='0?\.[0-9]+|1(\.0*)?' wanted='a number from 0 to 1' ;;
    eplb_num_slots) form='0|[1-9][0-9]{0,6}' wanted='a whole number' ;;
    mtp_size) form='[0-7]' wanted='a number from 0 to 7' ;;
    concurrency) form='[1-9][0-9]{0,6}( +[1-9][0-9]{0,6})*' wanted='one or more whole numbers' ;;
    *) form='[1-9][0-9]{0,6}' wanted='a whole number above 0' ;;
  esac
  [[ $1 =~ ^($form)$ ]] || refuse "$name is '$1': it must be $wanted"
  shift
done
[[ ${SLURM_JOB_ID:-} ]] || refuse "there is no job: submit it with sbatch"
[[ ${LOCKSTEP_MODEL:-} ]] || refuse "set LOCKSTEP_MODEL to a checkpoint folder or a Hugging Face id"

program=${LOCKSTEP_PROGRAM:-lockstep}
folder=${LOCKSTEP_RESULTS:-$PWD/lockstep-$SLURM_JOB_ID} # Every node must see it.
port=${LOCKSTEP_PORT:-8333}
read -ra serve_flags <<<"${LOCKSTEP_FLAGS:-}"
read -ra bench_flags <<<"${LOCKSTEP_BENCH_FLAGS:-}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

ctx_tasks=$((given[num_ctx_servers] * given[ctx_tp_size]))
tasks=$((ctx_tasks + given[num_gen_servers] * given[gen_tp_size]))
per_node=${SLURM_NTASKS_PER_NODE:-$((tasks / ${#nodes[@]}))}
if ((${SLURM_NTASKS:-tasks} != tasks || per_node * ${#nodes[@]} != tasks)); then
  refuse "the cells have $tasks ranks, and the job has ${SLURM_NTASKS:-no} tasks on" \
    "${#nodes[@]} nodes: give --ntasks=$tasks, and every node the same share of them"
fi

segment=${SLURM_JOB_SEGMENT_SIZE:-$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/.*SegmentSize=\([0-9]*\).*/\1/p')}
if ((${segment:-0} > ${#nodes[@]})); then
  say "warning: --segment=$segment counts nodes, not tasks, and the job has ${#nodes[@]}. A cell's" \
    "nodes may be in different NVLink domains: give --segment=${#nodes[@]}"
fi
balancer=
if ((given[eplb_num_slots] > 0)); then
  balancer=", load_balancer: {num_slots: ${given[eplb_num_slots]}, layer_updates_per_iter: 1}"
fi

# section SIDE FIRST_TASK FIRST_PORT: an instance's URL names the node of its first task.
section() {
  local count=${given[num_$1_servers]} width=${given[$1_tp_size]} i
  cat <<YAML
  num_instances: $count
  tensor_parallel_size: $width
  moe_expert_parallel_size: $width
  enable_attention_dp: ${given[$1_enable_attention_dp]}
  max_batch_size: ${given[$1_batch_size]}
  max_num_tokens: ${given[$1_max_num_tokens]}
  speculative_config: {decoding_type: MTP, num_nextn_predict_layers: ${given[mtp_size]}}
  urls:
YAML
  for ((i = 0; i < count; i++)); do
    echo "    - ${nodes[($2 + i * width) / per_node]}:$(($3 + i))"
  done
}

ctx_port=$((port + 3))
gen_port=$((ctx_port + given[num_ctx_servers]))
mkdir -p "$folder"
cat >"$folder/config.yaml" <<YAML
model: '${LOCKSTEP_MODEL//\'/\'\'}'
hostname: ${nodes[0]}
port: $port
context_servers:
$(section ctx 0 "$ctx_port")
  max_seq_len: 1152
  kv_cache_config: {free_gpu_memory_fraction: 0.85, dtype: fp8}
  disable_overlap_scheduler: true
generation_servers:
$(section gen "$ctx_tasks" "$gen_port")
  max_seq_len: 2176
  kv_cache_config: {free_gpu_memory_fraction: ${given[gen_gpu_memory_fraction]}, dtype: fp8}
  cuda_graph_config:
    batch_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 2048, ${given[gen_batch_size]}]
  moe_config: {backend: WIDEEP$balancer}
YAML

# srun hands the environment to every task, so only this job's nodes can join a cell.
export LOCKSTEP_JOIN_TOKEN=${LOCKSTEP_JOIN_TOKEN:-$(head -c 24 /dev/urandom | base64)}

# On each node, a cell's first task runs all its ranks there. So that one needs all the cores and
# GPUs, and the others end at once, which must not end the step.
srun --ntasks="$tasks" --ntasks-per-node="$per_node" --distribution=block --cpu-bind=none \
  --gpu-bind=none --propagate=NONE --wait=0 --kill-on-bad-exit=1 \
  "$program" serve --dialect trtllm --config "$folder/config.yaml" "${serve_flags[@]}" &
step=$!

url=http://${nodes[0]}:$port
until no_proxy='*' "$program" status "$url" >"$folder/status.txt" 2>&1; do
  kill -0 "$step" 2>/dev/null || {
    wait "$step" || exit
    refuse "the cells were stopped before they were ready"
  }
  ! grep -q 'HTTP 401' "$folder/status.txt" || refuse "give the API key as VLLM_API_KEY, not as a flag"
  sleep 1
done

status=0
for concurrency in ${given[concurrency]}; do
  say "concurrency $concurrency"
  no_proxy='*' "$program" bench --url "$url" --max-concurrency "$concurrency" \
    --num-prompts $((concurrency * ${LOCKSTEP_ROUNDS:-10})) --input-len 1024 --output-len 1024 \
    "${bench_flags[@]}" | tee "$folder/concurrency-$concurrency.txt" || status=$?
done
sleep 1 # The cells report to the router four times a second.
no_proxy='*' "$program" status "$url" --json >"$folder/cluster.json" || status=$?
# Slurm ends the cells with the job.
exit "$status"
