#include "cli/options/tables.h"

// TensorRT-LLM is mostly set up by a YAML file. A nested key is written here with dots.
namespace lockstep::options {
namespace {

void read_moe_backend(Settings& s, Argument& a) {
  if (a.text() == "WIDEEP") {
    wish_for(ExchangeWish::kAllToAllUnlessGraphs, s, a);
  } else {
    a.report(Fate::kNoEffect, std::string(kOwnKernels));
  }
}

OptionGroup layout_options() {
  return {
      "Layout",
      true,
      {{"--tensor-parallel-size --tp-size --tp", "N", "Ranks in a stage (default 1)",
        [](Settings& s, Argument& a) { s.layout.tp = a.count(); }},
       {"--enable-attention-dp", "", "Makes each of those ranks a lane",
        [](Settings& s, Argument& a) { s.layout.dp_attention = a.on(); }},
       {"--moe-expert-parallel-size --ep-size", "N", "Sets of ranks that the experts are dealt to",
        [](Settings& s, Argument& a) { s.layout.ep = a.count(); }},
       {"--moe-config.backend --moe-backend", "NAME", "WIDEEP selects the expert exchange",
        read_moe_backend},
       {"--pipeline-parallel-size --pp-size", "N", "Pipeline stages (default 1)",
        [](Settings& s, Argument& a) { s.layout.pp = a.count(); }}}};
}

OptionGroup limit_options() {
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

OptionGroup other_options() {
  constexpr std::string_view kNoTransfer = "KV is not moved between cells yet";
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
           no_effect("--num-instances", "N", "each instance is a cell of its own"),
           no_effect("--urls", "HOST:PORT...", "a cell's own port comes from --port"),
           no_effect("--cache-transceiver-config.backend", "NAME", kNoTransfer),
           no_effect("--cache-transceiver-config.max-tokens-in-buffer "
                     "--cache-transceiver-config.max-num-tokens",
                     "N", kNoTransfer),
           refused("--moe-config.load-balancer --moe-load-balancer", "FILE", kNoRebalancing),
           refused("--speculative-config.decoding-type", "NAME", kNoSpeculation),
           refused("--speculative-config.num-nextn-predict-layers", "N", kNoSpeculation)}};
}

}  // namespace

const Groups& trtllm() {
  static const Groups groups = {layout_options(), limit_options(), other_options()};
  return groups;
}

}  // namespace lockstep::options
