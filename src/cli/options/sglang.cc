#include "cli/options/tables.h"

namespace lockstep::options {
namespace {

void read_sglang_moe_backend(Settings& s, Argument& a) {
  if (a.one_of({"none", "deepep", "mooncake"}) == "none") return;
  s.layout.expert_parallel = true;
  wish_for(RequestedExchange::kLowLatency, s, a);
}

void read_chunk(Settings& s, Argument& a) {
  s.layout.chunk = a.text() == "-1" ? -1 : a.count();
}

void read_write_policy(Settings& /*s*/, Argument& a) {
  if (a.one_of({"write_back", "write_through", "write_through_selective"}) != "write_back") {
    a.report(FlagStatus::kTranslated,
             "a page goes to the host tier when the device needs its room");
  }
}

OptionGroup sglang_layout() {
  return {
      "Layout",
      true,
      {{"--tp-size --tp --tensor-parallel-size", "N", "Ranks in a stage, across nodes (default 1)",
        [](Settings& s, Argument& a) { s.layout.tp = a.count(); }},
       {"--dp-size --dp --data-parallel-size", "N",
        "Replicas of those ranks; with the next flag, lanes that they divide into",
        [](Settings& s, Argument& a) { s.layout.dp = a.count(); }},
       {"--enable-dp-attention", "", "Gives each lane its own requests and KV cache",
        [](Settings& s, Argument& a) { s.layout.dp_attention = a.on(); }},
       {"--ep-size --ep --expert-parallel-size", "N", "Sets of ranks that the experts are dealt to",
        [](Settings& s, Argument& a) { s.layout.ep = a.count(); }},
       {"--enable-ep-moe", "", "Deals the experts to all ranks of a stage",
        [](Settings& s, Argument& a) { s.layout.expert_parallel = a.on(); }},
       {"--moe-a2a-backend", "NAME",
        "none, or deepep or mooncake: --enable-ep-moe, with the device-initiated exchange",
        read_sglang_moe_backend},
       {"--deepep-mode", "MODE", "auto, low_latency, or normal: always the counted all-to-all",
        [](Settings& s, Argument& a) {
          s.layout.deepep_normal = a.one_of({"auto", "low_latency", "normal"}) == "normal";
        }},
       {"--disable-custom-all-reduce", "", "Keeps all-reduces on NCCL, and out of peer memory",
        read_no_custom_all_reduce},
       {"--enable-deepep-moe", "", "The same as --moe-a2a-backend deepep",
        [](Settings& s, Argument& a) {
          if (!a.on()) return;
          s.layout.expert_parallel = true;
          wish_for(RequestedExchange::kLowLatency, s, a);
        }},
       {"--pp-size --pp --pipeline-parallel-size", "N", "Pipeline stages (default 1)",
        [](Settings& s, Argument& a) { s.layout.pp = a.count(); }},
       {"--pp-async-batch-depth", "N",
        "Micro-batches in flight beyond one a stage (at least 1 is used)",
        [](Settings& s, Argument& a) {
          s.layout.pp_async_depth = static_cast<int>(a.integer(0, 64));
        }},
       {"--pp-max-micro-batch-size", "N", "The most requests in a lane's micro-batch",
        [](Settings& s, Argument& a) { s.layout.max_micro_batch = a.count(); }}}};
}

OptionGroup sglang_limits() {
  return {"Limits",
          true,
          {{"--context-length", "N", "The longest prompt and output (default: the model's)",
            [](Settings& s, Argument& a) { s.layout.context_length = a.count(2); }},
           {"--max-running-requests", "N", "Over all lanes (default 256 a lane, or 64 on the CPU)",
            [](Settings& s, Argument& a) { s.layout.max_running = a.count(); }},
           {"--max-queued-requests", "N", "Waiting requests beyond which clients get a 429",
            [](Settings& s, Argument& a) { s.serve.max_queued = a.count(0); }},
           {"--chunked-prefill-size", "N",
            "Prompt tokens a step, over all lanes; -1 for no limit (default 8192 a lane, or 512 on "
            "the CPU)",
            read_chunk},
           {"--max-prefill-tokens", "N", "A further limit on prompt tokens a step, for each lane",
            [](Settings& s, Argument& a) { s.layout.max_prefill_tokens = a.count(); }},
           {"--mem-fraction-static", "F",
            "The share of memory for weights and KV cache (default 0.9)", read_memory_fraction},
           {"--page-size", "N", "Tokens in a KV page on the CPU (default 16); CUDA uses 64",
            read_page_size},
           {"--disable-overlap-schedule", "", "Keeps one step in flight instead of two",
            [](Settings& s, Argument& a) { s.layout.overlap = !a.on(); }},
           {"--disable-cuda-graph", "", "Launches every kernel by itself",
            [](Settings& s, Argument& a) { s.layout.graphs = !a.on(); }},
           {"--cuda-graph-bs", "N...", "The decode batch sizes to capture",
            [](Settings& s, Argument& a) { s.layout.graph_sizes = a.counts(); }},
           {"--cuda-graph-max-bs", "N", "The largest of the default sizes (default 256)",
            [](Settings& s, Argument& a) { s.layout.largest_graph = a.count(); }}}};
}

OptionGroup cache_options() {
  return {
      "Prefix cache",
      true,
      {{"--disable-radix-cache", "", "Computes every prompt in full",
        [](Settings& s, Argument& a) { s.layout.cache.reuse_prefixes = !a.on(); }},
       {"--schedule-policy", "NAME", "fcfs (default), or lpm: the longest cached prefix first",
        [](Settings& s, Argument& a) {
          s.layout.cache.longest_prefix_first = a.one_of({"fcfs", "lpm"}) == "lpm";
        }},
       {"--schedule-conservativeness", "F",
        "Scales the room kept for output on admission; times 0.3 under DP attention (default 1)",
        [](Settings& s, Argument& a) { s.layout.cache.conservativeness = a.number(0, 1000); }},
       {"--enable-hierarchical-cache", "", "Keeps evicted prefixes in host memory",
        [](Settings& s, Argument& a) { s.layout.host_tier = a.on(); }},
       {"--hicache-ratio", "F", "That tier's size, in device pools (default 2)",
        [](Settings& s, Argument& a) { s.layout.cache.host_ratio = a.number(0, 1000); }},
       {"--hicache-size", "GB", "Its size for each rank, which overrides the ratio unless it is 0",
        [](Settings& s, Argument& a) { s.layout.host_gigabytes = a.number(0, 1e6); }},
       {"--hicache-write-policy", "NAME", "write_back, which stands in for the others",
        read_write_policy}}};
}

OptionGroup sglang_leftovers() {
  return {"Other SGLang flags",
          false,
          {{"--base-gpu-id", "N", "The GPU of this node's first rank",
            [](Settings& s, Argument& a) { s.node.first_gpu = a.count(0); }},
           no_effect("--enable-metrics", "", "/metrics is always on"),
           no_effect("--enable-cache-report", "", "usage always reports cached tokens"),
           no_effect("--hicache-io-backend", "NAME", kOwnKernels),
           no_effect("--hicache-mem-layout", "NAME", kOwnKernels),
           no_effect("--load-balance-method", "NAME",
                     "requests go to the lane that holds their prefix, or else the least loaded"),
           no_effect("--tokenizer-worker-num", "N", "tokenising runs on threads of the front"),
           {"--decode-log-interval", "N", "Decode steps between a lane's log lines (default 40)",
            [](Settings& s, Argument& a) { s.serve.decode_log_interval = a.count(); }},
           no_effect("--log-requests", "", "prompts are never logged"),
           no_effect("--stream-interval", "N", "tokens are sent as soon as they exist"),
           no_effect("--attention-backend", "NAME", kOwnKernels),
           no_effect("--moe-dense-tp-size", "N", "dense layers always stay within their lane"),
           no_effect("--enable-dp-lm-head", "", "the head always stays within its lane"),
           no_effect("--disaggregation-transfer-backend", "NAME", "KV always moves over UCX"),
           no_effect("--disaggregation-ib-device", "NAME", "UCX_NET_DEVICES chooses the devices"),
           refused("--hicache-storage-backend", "NAME", "a storage tier is not built; remove it"),
           refused("--enable-eplb", "", kNoRebalancing),
           refused("--ep-num-redundant-experts", "N", kNoRebalancing),
           refused("--enable-two-batch-overlap", "", kNoOverlap),
           refused("--speculative-algorithm", "NAME", kNoSpeculation),
           refused("--speculative-num-steps", "N", kNoSpeculation),
           refused("--speculative-eagle-topk", "N", kNoSpeculation),
           refused("--speculative-num-draft-tokens", "N", kNoSpeculation),
           refused("--enable-deterministic-inference", "",
                   "results that are independent of the batch are not promised; remove it")}};
}

}  // namespace

const Groups& sglang() {
  static const Groups groups = {sglang_layout(), sglang_limits(), cache_options(),
                                sglang_leftovers()};
  return groups;
}

}  // namespace lockstep::options
