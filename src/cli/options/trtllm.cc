#include "cli/options/tables.h"

// TensorRT-LLM is mostly set up by a YAML file. A nested key is written here with dots.
namespace lockstep::options {
namespace {

void read_trtllm_moe_backend(Settings& s, Argument& a) {
  if (a.text() == "WIDEEP") {
    wish_for(RequestedExchange::kLowLatency, s, a);
  } else {
    a.report(FlagStatus::kNoEffect, std::string(kOwnKernels));
  }
}

bool in_section(const Settings& s, Argument& a) {
  if (!s.instances.in_section) {
    a.report(FlagStatus::kNoEffect, "it is read only with context_servers and generation_servers");
  }
  return s.instances.in_section;
}

OptionGroup trtllm_layout() {
  return {
      "Layout",
      true,
      {{"--tensor-parallel-size --tp-size --tp", "N", "Ranks in a stage (default 1)",
        [](Settings& s, Argument& a) { s.layout.tp = a.count(); }},
       {"--enable-attention-dp", "", "Makes each of those ranks a lane",
        [](Settings& s, Argument& a) { s.layout.dp_attention = a.on(); }},
       {"--moe-expert-parallel-size --ep-size", "N", "Sets of ranks that the experts are dealt to",
        [](Settings& s, Argument& a) { s.layout.ep = a.count(); }},
       {"--moe-config.backend --moe-backend", "NAME",
        "WIDEEP selects the device-initiated exchange", read_trtllm_moe_backend},
       {"--pipeline-parallel-size --pp-size", "N", "Pipeline stages (default 1)",
        [](Settings& s, Argument& a) { s.layout.pp = a.count(); }}}};
}

OptionGroup trtllm_limits() {
  return {"Limits",
          true,
          {{"--max-seq-len", "N", "The longest prompt and output (default: the model's)",
            [](Settings& s, Argument& a) { s.layout.context_length = a.count(2); }},
           {"--max-batch-size", "N", "Running requests in each lane",
            [](Settings& s, Argument& a) { s.layout.max_running = a.count(); }},
           {"--max-num-tokens", "N", "Prompt tokens a step in each lane",
            [](Settings& s, Argument& a) { s.layout.chunk = a.count(); }},
           {"--kv-cache-config.free-gpu-memory-fraction --free-gpu-memory-fraction "
            "--kv-cache-free-gpu-memory-fraction",
            "F", "The share for the KV cache of what is free after loading", read_memory_fraction},
           {"--kv-cache-config.dtype", "TYPE", "The same as --kv-cache-dtype", read_cache_dtype},
           {"--kv-cache-config.enable-block-reuse", "", "Reuses cached prefixes (the default)",
            [](Settings& s, Argument& a) { s.layout.cache.reuse_prefixes = a.on(); }},
           {"--disable-overlap-scheduler", "", "Keeps one step in flight instead of two",
            [](Settings& s, Argument& a) { s.layout.overlap = !a.on(); }},
           {"--cuda-graph-config.batch-sizes --cuda-graph-batch-sizes", "N...",
            "The decode batch sizes to capture",
            [](Settings& s, Argument& a) { s.layout.graph_sizes = a.counts(); }},
           {"--cuda-graph-config.max-batch-size", "N", "The largest of the default sizes",
            [](Settings& s, Argument& a) { s.layout.largest_graph = a.count(); }}}};
}

OptionGroup trtllm_leftovers() {
  constexpr std::string_view kOwnTransfer =
      "KV always moves over UCX, in pieces that lockstep sizes";
  return {"Other TensorRT-LLM flags",
          false,
          {{"--hostname", "ADDRESS", "The same as --host",
            [](Settings& s, Argument& a) { s.serve.host = a.text(); }},
           no_effect("--backend", "NAME", kOwnKernels),
           {"--print-iter-log", "", "Logs every decode step, not every 40th",
            [](Settings& s, Argument& a) {
              if (a.on()) s.serve.decode_log_interval = 1;
            }},
           no_effect("--cuda-graph-config.enable-padding --cuda-graph-padding-enabled", "",
                     "batches are always padded to a captured size"),
           {"--num-instances", "N", "In context_servers or generation_servers: how many such cells",
            [](Settings& s, Argument& a) {
              if (in_section(s, a)) s.instances.count = static_cast<int>(a.integer(0, 1024));
            }},
           {"--urls", "HOST:PORT...", "There too: each cell's own HTTP port (default: free ones)",
            [](Settings& s, Argument& a) {
              if (in_section(s, a)) s.instances.urls = a.words;
            }},
           no_effect("--router.type", "NAME", "requests go to cells by prefix and load"),
           no_effect("--cache-transceiver-config.backend", "NAME", kOwnTransfer),
           no_effect("--cache-transceiver-config.max-tokens-in-buffer "
                     "--cache-transceiver-config.max-num-tokens",
                     "N", kOwnTransfer),
           refused("--moe-config.load-balancer --moe-load-balancer", "FILE", kNoRebalancing),
           refused("--speculative-config.decoding-type", "NAME", kNoSpeculation),
           refused("--speculative-config.num-nextn-predict-layers", "N", kNoSpeculation)}};
}

}  // namespace

const Groups& trtllm() {
  static const Groups groups = {trtllm_layout(), trtllm_limits(), trtllm_leftovers()};
  return groups;
}

}  // namespace lockstep::options
