#include "cli/options/tables.h"

namespace lockstep::options {
namespace {

OptionGroup vllm_layout() {
  return {
      "Layout",
      true,
      {{"--tensor-parallel-size -tp --tp-size --tp", "N",
        "Ranks in one lane of a stage (default 1)",
        [](Settings& s, Argument& a) { s.layout.tp = a.count(); }},
       {"--data-parallel-size -dp", "N", "Lanes, each of that many ranks (default 1)",
        [](Settings& s, Argument& a) { s.layout.dp = a.count(); }},
       {"--dp-size --dp", "N", "The same, with expert parallelism on, as in vLLM's offline script",
        [](Settings& s, Argument& a) {
          s.layout.dp = a.count();
          s.layout.expert_parallel = true;
        }},
       {"--enable-expert-parallel -ep", "", "Deals the experts to all ranks of a stage",
        [](Settings& s, Argument& a) { s.layout.expert_parallel = a.on(); }},
       {"--all2all-backend", "NAME",
        "naive, deepep_high_throughput (counted), or deepep_low_latency or pplx (device-initiated)",
        read_vllm_exchange},
       {"--disable-custom-all-reduce", "", "Keeps all-reduces on NCCL, and out of peer memory",
        read_no_custom_all_reduce},
       {"--pipeline-parallel-size -pp", "N", "Pipeline stages (default 1)",
        [](Settings& s, Argument& a) { s.layout.pp = a.count(); }},
       {"--data-parallel-size-local -dpl", "N", "Lanes on each node; it sets the number of nodes",
        [](Settings& s, Argument& a) { s.node.local_lanes = a.count(); }}}};
}

OptionGroup vllm_limits() {
  return {"Limits",
          true,
          {{"--max-model-len", "N", "The longest prompt and output (default: the model's)",
            [](Settings& s, Argument& a) { s.layout.context_length = a.count(2); }},
           {"--max-num-seqs", "N", "Running requests in each lane",
            [](Settings& s, Argument& a) { s.layout.max_running = a.count(); }},
           {"--max-num-batched-tokens", "N", "Prompt tokens a step in each lane",
            [](Settings& s, Argument& a) { s.layout.chunk = a.count(); }},
           {"--gpu-memory-utilization", "F", "The share of memory for weights and KV cache",
            read_memory_fraction},
           {"--block-size", "N", "Tokens in a KV page on the CPU; CUDA uses 64", read_page_size},
           {"--enable-prefix-caching", "", "Reuses cached prefixes (the default)",
            [](Settings& s, Argument& a) { s.layout.cache.reuse_prefixes = a.on(); }},
           {"--no-enable-prefix-caching", "", "Computes every prompt in full",
            [](Settings& s, Argument& a) { s.layout.cache.reuse_prefixes = !a.on(); }},
           {"--enforce-eager", "", "Launches every kernel by itself",
            [](Settings& s, Argument& a) { s.layout.graphs = !a.on(); }}}};
}

OptionGroup vllm_leftovers() {
  return {
      "Other vLLM flags",
      false,
      {{"--master-addr --data-parallel-address", "HOST", "Where node 0 waits for the others",
        [](Settings& s, Argument& a) { s.node.leader = a.text(); }},
       {"--master-port --data-parallel-rpc-port", "N", "The port there (default 29501)",
        [](Settings& s, Argument& a) {
          s.node.leader_port = static_cast<int>(a.integer(0, 65535));
        }},
       {"--data-parallel-start-rank", "N", "This node's first lane; it sets the node's rank",
        [](Settings& s, Argument& a) { s.node.first_lane = a.count(0); }},
       no_effect("--headless", "", "only node 0 ever serves"),
       no_effect("--api-server-count", "N", "one front serves the whole cell"),
       no_effect("--async-scheduling", "", "two steps are always in flight"),
       no_effect("--enable-chunked-prefill", "", "prefill is always chunked"),
       no_effect("--enable-auto-tool-choice", "", "tool calls are always parsed"),
       no_effect("--enable-prompt-tokens-details", "", "usage always reports cached tokens"),
       no_effect("--disable-log-requests", "", "prompts are never logged"),
       no_effect("--tokenizer-mode", "MODE", "the prompt encoding is chosen from the model"),
       no_effect("--compilation-config", "JSON", "everything is compiled ahead of time"),
       no_effect("--distributed-executor-backend", "NAME", "each node supervises its own ranks"),
       refused("--num-gpu-blocks-override", "N",
               "give the size in tokens, with --max-total-tokens"),
       refused("--enable-eplb", "", kNoRebalancing),
       refused("--eplb-config", "JSON", kNoRebalancing),
       refused("--enable-dbo", "", kNoOverlap),
       refused("--speculative-config", "JSON", kNoSpeculation),
       refused("--kv-transfer-config", "JSON",
               "give --disaggregation-mode prefill for a kv_producer and decode for a kv_consumer, "
               "and put lockstep route in front")}};
}

}  // namespace

const Groups& vllm() {
  static const Groups groups = {vllm_layout(), vllm_limits(), vllm_leftovers()};
  return groups;
}

}  // namespace lockstep::options
