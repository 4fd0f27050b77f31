#include "config/resolve.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "base/list.h"
#include "config/balancing.h"
#include "config/peer_choice.h"
#include "config/problems.h"
#include "config/speculation.h"
#include "plan/page_pools.h"
#include "program/cache_size.h"

namespace lockstep {
namespace {

constexpr int64_t kMostRanks = 4096;
constexpr int kMostStepTokens = 1 << 20;
// Scoring a prompt needs a row of logits for each token.
constexpr int kLeastSamples = 64;

std::string divisors_of(int number) {
  std::vector<std::string> divisors;
  for (int i = 1; i <= number; ++i) {
    if (number % i == 0) divisors.push_back(std::to_string(i));
  }
  return join(divisors, ", ");
}

void resolve_types(const LayoutSettings& flags, const ModelFacts& model, Device fallback,
                   Layout& layout) {
  layout.device = flags.device.value_or(flags.float32 ? Device::kCpu : fallback);
  const bool cuda = layout.device == Device::kCuda;
  if (cuda && flags.float32) {
    fail_input("--dtype float32 runs on the CPU only: use --device cpu, or --dtype bfloat16");
  }
  layout.activation_dtype = cuda ? DType::kBF16 : DType::kF32;
  const bool fp8_cache = model.fp8_cache || (cuda && model.fp8_cache_on_cuda);
  const DType usual_cache = fp8_cache ? DType::kF8E4M3 : DType::kBF16;
  layout.cache_dtype = flags.cache_dtype.value_or(flags.float32 ? DType::kF32 : usual_cache);
  if (cuda && flags.quantization != Quantization::kNone) {
    fail_input("--quantization int8 and int4 run on the CPU only: use --device cpu, or remove it");
  }
  layout.quantization = flags.quantization;
  if (flags.deterministic) layout.numerics = Numerics::kDeterministic;
}

int32_t resolve_reported_top_k(const Settings& settings, const ModelFacts& model, CellRole role) {
  if (settings.serve.requests.routed_experts == ExpertReplies::kNone) return 0;
  if (model.experts == 0 || model.experts > UINT16_MAX) {
    fail_input("--enable-return-routed-experts needs 1 to {} routed experts, and the model has {}",
               UINT16_MAX, model.experts);
  }
  if (role != CellRole::kWhole) {
    fail_input(
        "--enable-return-routed-experts does not work with prefill and decode cells, since only KV "
        "travels between them: remove one or the other");
  }
  return model.experts_per_token;
}

void resolve_widths(const Settings& settings, const ModelFacts& model, Layout& layout) {
  const LayoutSettings& flags = settings.layout;
  const int64_t wide = int64_t{flags.tp} * (settings.dialect == Dialect::kVllm ? flags.dp : 1);
  if (wide > kMostRanks || wide * flags.pp > kMostRanks) {
    fail_input("tp {}, dp {} and pp {} make too many ranks: a cell holds at most {}", flags.tp,
               flags.dp, flags.pp, kMostRanks);
  }
  const auto width = static_cast<int>(wide);
  layout.lanes = settings.dialect == Dialect::kTrtllm && flags.dp_attention ? width
                 : resolve_replicas(settings) > 1                           ? 1
                                                                            : flags.dp;
  if (width % layout.lanes != 0) {
    fail_input("--attn-dp-size or --dp-size {} does not divide --tp-size {}: use one of {}",
               layout.lanes, width, divisors_of(width));
  }
  layout.lane_width = width / layout.lanes;
  const int sets = flags.expert_parallel ? width : flags.ep;
  if (width % sets != 0) {
    fail_input(
        "an expert-parallel size of {} does not divide the {} ranks of a stage: use one of {}",
        sets, width, divisors_of(width));
  }
  layout.expert_sets = model.experts > 0 ? sets : 1;
}

std::vector<Range> resolve_stages(const LayoutSettings& flags, int layers) {
  if (flags.pp > layers) {
    fail_input("{} pipeline stages are too many for a model of {} layers: use at most {}", flags.pp,
               layers, layers);
  }
  const std::vector<int>& given = flags.layer_partition;
  const int64_t total = std::accumulate(given.begin(), given.end(), int64_t{0});
  if (!given.empty() && (std::ssize(given) != flags.pp || total != layers)) {
    fail_input(
        "the layer partition has {} stages and {} layers, but the cell "
        "has {} stages and the model {} layers",
        given.size(), total, flags.pp, layers);
  }
  std::vector<Range> stages;
  for (int stage = 0; stage < flags.pp; ++stage) {
    const int64_t begin = stages.empty() ? 0 : stages.back().end;
    stages.push_back(given.empty() ? split(layers, flags.pp, stage)
                                   : Range{begin, begin + given[stage]});
  }
  return stages;
}

CellRole resolve_role(const Settings& settings) {
  const bool serves = settings.command == Command::kServe || settings.command == Command::kPlan;
  if (!serves && settings.layout.role != CellRole::kWhole) {
    fail_input("--disaggregation-mode is for lockstep serve, behind lockstep route: remove it");
  }
  return settings.layout.role;
}

void check_spread(const Layout& layout) {
  if (layout.world_size() % layout.nodes == 0) return;
  fail_input(
      "{} ranks cannot be spread evenly over --nnodes {}: make --tp a multiple of {}, or use {} "
      "nodes",
      layout.world_size(), layout.nodes, layout.nodes, divisors_of(layout.world_size()));
}

void check_context_length(const Settings& settings, const ModelFacts& model) {
  constexpr std::array kVariables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
                                     "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
                                     "TLLM_ALLOW_LONG_MAX_MODEL_LEN"};
  const LayoutSettings& flags = settings.layout;
  if (flags.allow_long_context || flags.context_length.value_or(0) <= model.context_length) return;
  fail_input(
      "a context length of {} is more than the model's {}: ask for at most that, give it YaRN with "
      "--json-model-override-args, or set {}=1 to go beyond what it was trained for",
      *flags.context_length, model.context_length,
      kVariables.at(static_cast<size_t>(settings.dialect)));
}

// A lane's prompt tokens in a step, where no flag says. On CUDA these are each engine's own for a
// Hopper GPU, so that a command takes the memory here that it took there.
int default_chunk(const Settings& settings, const Layout& layout) {
  constexpr int kCpuChunk = 512;
  constexpr int kCudaChunk = 8192;
  constexpr int kBatchedExchangeChunk = 256;
  const LayoutSettings& flags = settings.layout;
  if (layout.device != Device::kCuda) return kCpuChunk;
  if (settings.dialect == Dialect::kSglang) return kCudaChunk / layout.lanes;
  const bool batched = flags.batched_exchange && flags.expert_parallel && layout.lanes > 1;
  return batched ? kBatchedExchangeChunk : kCudaChunk;
}

int32_t cpu_page_size(const LayoutSettings& flags, const ModelFacts& model) {
  int32_t multiple = model.page_multiple;
  for (const WindowGroup& group : model.windows) multiple = std::lcm(multiple, group.page_size);
  return static_cast<int32_t>(round_up(flags.page_size.value_or(Limits{}.page_size), multiple));
}

Limits resolve_limits(const Settings& settings, const ModelFacts& model, const Layout& layout) {
  const LayoutSettings& flags = settings.layout;
  const bool cuda = layout.device == Device::kCuda;
  // SGLang's limits are totals over the lanes; the other dialects' are for each.
  const int sharers = settings.dialect == Dialect::kSglang ? layout.lanes : 1;
  const auto per_lane = [&](const std::optional<int>& given, int otherwise) {
    return given ? std::max(1, *given / sharers) : otherwise;
  };
  Limits limits;
  limits.page_size = cuda ? model.cuda_page_size : cpu_page_size(flags, model);
  limits.context_length = flags.context_length.value_or(model.context_length);
  limits.max_running = per_lane(flags.max_running, cuda ? 256 : 64);
  if (flags.max_micro_batch && layout.stages() > 1) {
    limits.max_running = static_cast<int>(
        std::min<int64_t>(limits.max_running, int64_t{*flags.max_micro_batch} * layout.stages()));
  }
  const int chunk = flags.chunk == -1 ? limits.context_length
                                      : per_lane(flags.chunk, default_chunk(settings, layout));
  limits.max_prompt_tokens = std::min(chunk, flags.max_prefill_tokens.value_or(chunk));
  limits.max_drafts = resolve_max_drafts(layout.speculation, limits.max_running);
  const int64_t step_tokens =
      int64_t{limits.max_prompt_tokens} + limits.max_running + limits.max_drafts;
  if (step_tokens > kMostStepTokens) {
    fail_input(
        "a step of {} tokens is too large: keep running requests and prompt tokens a step "
        "to {} for each lane",
        step_tokens, kMostStepTokens);
  }
  limits.max_step_tokens = static_cast<int32_t>(step_tokens);
  limits.max_samples =
      std::max(limits.max_decode_rows(), std::min(limits.max_step_tokens, kLeastSamples));
  limits.steps_in_flight = layout.stages() > 1 ? layout.stages() + std::max(1, flags.pp_async_depth)
                           : flags.overlap     ? 2
                                               : 1;
  return limits;
}

std::vector<int32_t> resolve_graphs(const LayoutSettings& flags, const Layout& layout) {
  if (layout.device != Device::kCuda || !flags.graphs) return {};
  // Without draft rounds, a bucket counts drafts too.
  const int32_t most = layout.speculation.has_draft_layer() ? layout.limits.max_running
                                                            : layout.limits.max_decode_rows();
  std::vector<int32_t> sizes = flags.graph_sizes;
  if (sizes.empty()) {
    const int largest = std::min(flags.largest_graph.value_or(256), most);
    for (int size = 1; size < largest; size += std::min(size, size < 64 ? 8 : 32)) {
      sizes.push_back(size);
    }
    sizes.push_back(largest);
  }
  for (int32_t& size : sizes) size = std::min(size, most);
  std::sort(sizes.begin(), sizes.end());
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

CachePolicy resolve_cache(const Settings& settings, const Layout& layout) {
  const LayoutSettings& flags = settings.layout;
  CachePolicy cache = flags.cache;
  if (flags.host_tier && !cache.reuse_prefixes) {
    fail_input(
        "--enable-hierarchical-cache extends the prefix cache, which --disable-radix-cache turns "
        "off: remove one");
  }
  if (!flags.host_tier) cache.host_ratio = 0;
  // SGLang does the same, and its operators choose their values accordingly.
  if (settings.dialect == Dialect::kSglang && layout.lanes > 1) cache.conservativeness *= 0.3;
  return cache;
}

// Every rank of a lane has the same number of pages, so the widest decides how many fit.
void size_host_tier(double gigabytes, const Model& model, Layout& layout) {
  const Limits& limits = layout.limits;
  int64_t page_bytes = 1;
  int64_t window_bytes = 0;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const Program program = model.build(layout, layout.rank_at({.stage = stage})).program;
    page_bytes = std::max(page_bytes, bytes_per_page(program, limits));
    window_bytes = std::max(window_bytes, bytes_per_window(program, limits));
  }
  auto bytes = static_cast<int64_t>(gigabytes * 1e9);
  if (window_bytes > 0) {
    layout.cache.host_windows = static_cast<int32_t>(
        std::min(bytes / kCheckpointShare / window_bytes, PoolSizes::kMostWindows));
    bytes -= layout.cache.host_windows * window_bytes;
  }
  layout.cache.host_tokens = std::max<int64_t>(1, bytes * limits.page_size / page_bytes);
}

}  // namespace

NodeSettings resolve_node(const Settings& settings) {
  NodeSettings node = settings.node;
  if (node.local_lanes) {
    if (settings.layout.dp % *node.local_lanes != 0 || node.first_lane % *node.local_lanes != 0) {
      fail_input(
          "--data-parallel-size-local {} must divide both --data-parallel-size {} and "
          "--data-parallel-start-rank {}",
          *node.local_lanes, settings.layout.dp, node.first_lane);
    }
    node.count = settings.layout.dp / *node.local_lanes;
    node.rank = node.first_lane / *node.local_lanes;
  }
  if (node.rank >= node.count) {
    fail_input("--node-rank {} is out of range: with --nnodes {} it runs from 0 to {}", node.rank,
               node.count, node.count - 1);
  }
  return node;
}

int resolve_replicas(const Settings& settings) {
  const LayoutSettings& flags = settings.layout;
  if (settings.dialect != Dialect::kSglang || flags.dp_attention || flags.dp == 1) return 1;
  if (settings.node.rank > 0) return 1;  // It may inherit --enable-dp-attention from node 0.
  const char* remedy = settings.command != Command::kServe && settings.command != Command::kPlan
                           ? "only lockstep serve runs those: add that flag, or remove this one"
                       : settings.node.count > 1 ? "those share one node: add that flag, or start "
                                                   "a cell for each and put lockstep route in front"
                       : flags.role != CellRole::kWhole
                           ? "those take no --disaggregation-mode: start a cell for each, and name "
                             "them all to lockstep route"
                       : int64_t{flags.dp} * flags.tp > kMostLocalRanks / flags.pp
                           ? "one node cannot hold so many ranks: use fewer"
                           : nullptr;
  if (remedy == nullptr) return flags.dp;
  fail_input("--dp-size {} without --enable-dp-attention asks for replicas, and {}", flags.dp,
             remedy);
}

Layout resolve_layout(const Settings& settings, const Model& whole, Device fallback) {
  const ModelFacts& model = whole.facts();
  Layout layout;
  Problems problems;
  problems.check([&] { resolve_types(settings.layout, model, fallback, layout); });
  problems.check([&] { layout.role = resolve_role(settings); });
  problems.check([&] { layout.nodes = resolve_node(settings).count; });
  const bool has_widths = problems.check([&] { resolve_widths(settings, model, layout); });
  problems.check([&] { layout.stage_layers = resolve_stages(settings.layout, model.layers); });
  if (has_widths) problems.check([&] { check_spread(layout); });
  problems.check([&] { check_context_length(settings, model); });
  problems.check([&] { layout.cache = resolve_cache(settings, layout); });
  problems.check([&] { layout.speculation = resolve_speculation(settings, model); });
  problems.check(
      [&] { layout.reported_top_k = resolve_reported_top_k(settings, model, layout.role); });
  problems.throw_if_any();
  // For `plan`. A cell asks its GPUs.
  layout.native_fp4 = layout.device == Device::kCuda && settings.gpu.ends_with("b200");
  layout.limits = resolve_limits(settings, model, layout);
  layout.limits.windows = with_run_pages(model.windows, layout);
  layout.graph_buckets = resolve_graphs(settings.layout, layout);
  resolve_communication(settings.layout, model, layout);
  layout.balancing = resolve_balancing(settings, model, layout);
  layout.groups = make_groups(layout);
  if (settings.layout.host_tier && settings.layout.host_gigabytes > 0) {
    size_host_tier(settings.layout.host_gigabytes, whole, layout);
  }
  return layout;
}

CacheBudget resolve_budget(const Settings& settings) {
  CacheBudget budget{.of_free_memory = settings.dialect == Dialect::kTrtllm,
                     .max_tokens = settings.layout.max_total_tokens,
                     .max_bytes = settings.layout.max_cache_bytes};
  budget.memory_fraction = settings.layout.memory_fraction.value_or(budget.memory_fraction);
  return budget;
}

int resolve_port(const Settings& settings) {
  return settings.serve.port.value_or(settings.dialect == Dialect::kSglang ? 30000 : 8000);
}

std::string describe(const Layout& layout) {
  const auto counted = [](int count, std::string_view noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  std::string text = fmt::format(
      "{} on {}",
      counted(layout.world_size(), layout.device == Device::kCuda ? "CUDA rank" : "CPU rank"),
      counted(layout.nodes, "node"));
  if (layout.stages() > 1) text += ", " + counted(layout.stages(), "stage");
  if (layout.lanes > 1) {
    text += fmt::format(", {} lanes of {}", layout.lanes, counted(layout.lane_width, "rank"));
  }
  if (layout.expert_sets > 1) text += ", experts in " + counted(layout.expert_sets, "set");
  if (layout.exchange == ExchangeForm::kCounted) {
    text += layout.peer_paths.exchange_tokens > 0 ? " by all-to-all" : " by counted all-to-all";
  }
  return text;
}

}  // namespace lockstep
