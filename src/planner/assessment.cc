#include "planner/assessment.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "config/balancing.h"
#include "config/flag_outcomes.h"
#include "config/peer_choice.h"
#include "config/resolve.h"
#include "config/smaller_layout.h"
#include "program/cache_size.h"
#include "program/cost.h"
#include "program/cuda_checks.h"
#include "program/verifier.h"

namespace lockstep {
namespace {

struct GpuModel {
  std::string_view name;
  int64_t mebibytes;  // That a process can allocate.
};
constexpr std::array kGpuModels = {GpuModel{"h100", 81'079},  GpuModel{"h200", 143'155},
                                   GpuModel{"h20", 97'280},   GpuModel{"h800", 81'079},
                                   GpuModel{"b200", 182'632}, GpuModel{"gb200", 188'416}};

constexpr size_t kMostAlternatives = 3;

DeviceReport device_of(const Settings& settings, const Layout& layout) {
  if (layout.device == Device::kCpu) {
    return {.name = "this machine",
            .total_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
            .sharers = static_cast<int32_t>(layout.ranks_of_node(0).size())};
  }
  const auto* card = std::find_if(kGpuModels.begin(), kGpuModels.end(), [&](const GpuModel& known) {
    return known.name == settings.gpu;
  });
  return {.name = std::string(card->name), .total_bytes = card->mebibytes << 20};
}

DeviceReport empty_device_of(const Settings& settings, const Layout& layout) {
  DeviceReport device = device_of(settings, layout);
  device.free_bytes = device.total_bytes;
  return device;
}

PoolSizes pools_of(const Settings& settings, const Layout& layout, const Program& program) {
  return resolve_budget(settings).estimate_pools(layout, program,
                                                 empty_device_of(settings, layout));
}

void check_kernels(const Layout& layout, const Program& program) {
  if (layout.device == Device::kCuda) cuda::check_ops(program, layout.limits);
}

void assess_losses(const Settings& settings, const Model& model, LaunchEstimate& result) {
  const Layout& layout = result.layout.value();
  if (layout.nodes == 1) return;
  result.obstacle_to_shrinking = obstacle_to_shrinking(settings, layout);
  const DeviceReport device = empty_device_of(settings, layout);
  for (int nodes = layout.nodes - 1; nodes > 0; --nodes) {
    if (auto shape = resolve_smaller_shape(settings, model, layout, nodes, device)) {
      result.smaller.push_back(std::move(*shape));
    }
  }
}

RankEstimate assess_rank(const Layout& layout, const Program& program) {
  const auto exchanged = [&](LaneRows rows) {
    return bytes_exchanged(layout, program,
                           {.lanes = std::vector(layout.lanes, rows),
                            .pass = choose_pass(layout.passes(), rows.tokens, false)});
  };
  const Limits& limits = layout.limits;
  RankEstimate rank{.memory = memory_account(layout, program),
                    .cache_bytes_per_token = program.cache_bytes_per_token(),
                    .cache_bytes_per_window = bytes_per_window(program, limits),
                    .decode_exchange_bytes = exchanged({limits.max_running, limits.max_running}),
                    .prefill_exchange_bytes = exchanged({limits.max_prompt_tokens, 1})};
  for (const Op& op : program.ops) {
    if (const auto* experts = std::get_if<op::Experts>(&op.body)) {
      rank.experts = {experts->first_expert, experts->first_expert + experts->count};
    }
  }
  return rank;
}

void assess_layout(const Settings& settings, const Model& model, LaunchEstimate& result) {
  const Layout& layout = result.layout.emplace(resolve_layout(settings, model, Device::kCuda));
  resolve_placement(settings.layout.balancing, model.facts(), layout);  // Only to check it.
  for (Argument& argument : result.arguments) {
    correct_status(argument, settings, model.facts(), layout);
  }
  const DeviceReport device = device_of(settings, layout);
  result.device_name = device.name;
  result.device_bytes = device.total_bytes;
  result.path_notes = describe_paths(settings.layout, model.facts(), layout);
  std::vector<Program>& programs = result.programs;
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    programs.push_back(model.build(layout, rank).program);
    result.ranks.push_back(assess_rank(layout, programs.back()));
  }
  const std::optional<Violation> violation = verify(layout, programs);
  result.verified = !violation;
  if (violation) result.problems.push_back(violation->message);
  PoolSizes pools{INT32_MAX, INT32_MAX};
  for (const Program& program : programs) pools = pools.within(pools_of(settings, layout, program));
  result.pools = pools;
  result.cache_tokens = int64_t{pools.pages} * layout.limits.page_size;
  for (size_t rank = 0; rank < programs.size(); ++rank) {
    result.ranks[rank].cache_bytes = cache_bytes(programs[rank], layout.limits, pools);
  }
  for (const Program& program : programs) check_kernels(layout, program);
}

// Earlier ranks take the remainders, so the first of each stage is the fullest.
bool would_start(const Settings& settings, const Model& model) {
  try {
    const Layout layout = resolve_layout(settings, model, Device::kCuda);
    for (int stage = 0; stage < layout.stages(); ++stage) {
      const Program fullest = model.build(layout, layout.rank_at({.stage = stage})).program;
      pools_of(settings, layout, fullest);
      check_kernels(layout, fullest);
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string flags_of(const Settings& settings) {
  const LayoutSettings& flags = settings.layout;
  std::string text = fmt::format("--tp {}", flags.tp);
  if (flags.dp > 1) {
    text += settings.dialect == Dialect::kVllm ? fmt::format(" --data-parallel-size {}", flags.dp)
                                               : fmt::format(" --attn-dp-size {}", flags.dp);
  }
  if (flags.ep > 1) text += fmt::format(" --ep-size {}", flags.ep);
  if (flags.pp > 1) text += fmt::format(" --pipeline-parallel-size {}", flags.pp);
  return text + fmt::format(" --nnodes {}", settings.node.count);
}

// The user's settings with other widths; dp and ep become the nearest values that divide.
Settings resized(Settings settings, int tp, int pp) {
  LayoutSettings& flags = settings.layout;
  const auto nearest_divisor = [tp](int wanted) {
    int best = 1;
    for (int n = 1; n <= tp; ++n) {
      if (tp % n == 0 && std::abs(n - wanted) <= std::abs(best - wanted)) best = n;
    }
    return best;
  };
  flags.tp = tp;
  flags.pp = pp;
  flags.ep = nearest_divisor(flags.ep);
  flags.layer_partition.clear();
  if (settings.dialect == Dialect::kSglang) {
    flags.dp = nearest_divisor(flags.dp);
    flags.dp_attention = flags.dp > 1;
  }
  constexpr int kGpusInNode = 8;
  const int64_t ranks = int64_t{tp} * pp * (settings.dialect == Dialect::kVllm ? flags.dp : 1);
  const bool keeps = ranks % settings.node.count == 0 && ranks / settings.node.count <= kGpusInNode;
  settings.node = {.count = keeps ? settings.node.count
                                  : static_cast<int>(ceil_div(ranks, kGpusInNode))};
  return settings;
}

// The least rounding with which the same layout would start.
std::vector<std::string> find_quantization(Settings settings, const Model& model) {
  for (const auto& [quantization, flag] : {std::pair(Quantization::kInt8, "--quantization int8"),
                                           std::pair(Quantization::kInt4, "--quantization int4")}) {
    settings.layout.quantization = quantization;
    if (would_start(settings, model)) return {flag};
  }
  return {};
}

std::vector<std::string> find_alternatives(const Settings& settings, const Model& model) {
  const LayoutSettings& flags = settings.layout;
  std::vector<std::pair<int, int>> widths = {{std::min(flags.tp, 256), std::min(flags.pp, 64)}};
  for (int tp = 1; tp <= 256; tp *= 2) {
    for (const int pp : {1, 2, 4, 8}) widths.emplace_back(tp, pp);
  }
  const auto distance = [&](std::pair<int, int> to) {
    return std::abs(std::log2(1.0 * to.first / flags.tp)) +
           std::abs(std::log2(1.0 * to.second / flags.pp));
  };
  std::stable_sort(widths.begin(), widths.end(),
                   [&](auto a, auto b) { return distance(a) < distance(b); });
  std::vector<std::string> found = find_quantization(settings, model);
  for (const auto& [tp, pp] : widths) {
    const Settings candidate = resized(settings, tp, pp);
    const std::string text = flags_of(candidate);
    if (std::count(found.begin(), found.end(), text) == 0 && would_start(candidate, model)) {
      found.push_back(text);
    }
    if (found.size() == kMostAlternatives) break;
  }
  return found;
}

}  // namespace

LaunchEstimate assess(const Invocation& invocation, const Model& model) {
  LaunchEstimate result{.invocation = &invocation, .arguments = invocation.arguments};
  Problems problems;
  invocation.add_problems(problems);
  result.problems = problems.messages();
  try {
    assess_layout(invocation.settings, model, result);
    assess_losses(invocation.settings, model, result);
  } catch (const Error& error) {
    result.problems.emplace_back(error.what());
    result.alternatives = find_alternatives(invocation.settings, model);
  }
  return result;
}

}  // namespace lockstep
