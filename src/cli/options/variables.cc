#include "cli/options/tables.h"

// A name that ends in "*" stands for every variable that begins so. The first match counts.
namespace lockstep::options {
namespace {

void read_exchange_variable(Settings& s, Argument& a) {
  if (s.dialect == Dialect::kVllm) {
    read_vllm_exchange(s, a);
  } else {
    a.report(FlagStatus::kNoEffect, "it is read only with --dialect vllm");
  }
}

void read_vllm_key(Settings& s, Argument& a) {
  s.serve.api_key = a.text();
}

OptionGroup cell_variables() {
  return {
      "Environment of the cell",
      true,
      {{"SGLANG_PP_LAYER_PARTITION VLLM_PP_LAYER_PARTITION", "N,N,...", "The layers of each stage",
        [](Settings& s, Argument& a) { s.layout.layer_partition = a.counts(); }},
       {"VLLM_ALL2ALL_BACKEND", "NAME", "The same as --all2all-backend", read_exchange_variable}}};
}

OptionGroup node_variables() {
  constexpr std::string_view kNoPython = "lockstep runs neither Python nor PyTorch";
  return {
      "Environment of a node",
      false,
      {{"LOCKSTEP_JOIN_TOKEN", "KEY", "A secret that every node must hold to join the cell",
        [](Settings& s, Argument& a) { s.failures.join_token = a.text(); }},
       {"VLLM_API_KEY", "KEY", "The same as --api-key", read_vllm_key},
       {"VLLM_LOGGING_LEVEL TLLM_LOG_LEVEL", "LEVEL", "The same as --log-level", read_log_level},
       {"NCCL_*", "VALUE", "Passed on to NCCL, which CUDA ranks use"},
       {"UCX_*", "VALUE", "Passed on to UCX, which CPU ranks use"},
       {"CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING", "VALUE", "Passed on to CUDA"},
       no_effect("GLOO_SOCKET_IFNAME", "NAME",
                 "each node uses the interface by which it reaches --dist-init-addr"),
       no_effect("TORCH_DISTRIBUTED_DEBUG", "LEVEL",
                 "collectives are always checked against each other before they run"),
       no_effect("VLLM_ATTENTION_BACKEND", "NAME", kOwnKernels),
       no_effect("NVSHMEM_*", "VALUE", "lockstep does not use NVSHMEM"),
       no_effect("VLLM_WORKER_MULTIPROC_METHOD PYTORCH_CUDA_ALLOC_CONF TORCH_USE_CUDA_DSA", "VALUE",
                 kNoPython),
       no_effect("SGLANG_* VLLM_* TRTLLM_* TLLM_*", "VALUE",
                 "it tunes another engine's internals")}};
}

}  // namespace

const Groups& variables() {
  static const Groups groups = {cell_variables(), node_variables()};
  return groups;
}

}  // namespace lockstep::options
