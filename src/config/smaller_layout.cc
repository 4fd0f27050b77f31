#include "config/smaller_layout.h"

#include <algorithm>
#include <numeric>

#include "config/balancing.h"
#include "config/resolve.h"
#include "program/cuda_checks.h"

namespace lockstep {
namespace {

// Or a whole context, if that is less.
constexpr int64_t kLeastCacheTokens = 4096;

// Dropping whole stages or lanes leaves each rank's share of a layer's attention as it was.
std::vector<int> stage_counts_to_try(const Layout& full, int ranks) {
  std::vector<int> counts;
  for (int stages = full.stages(); stages > 0; --stages) {
    if (ranks % stages != 0) continue;
    counts.insert(ranks / stages == full.stage_width() ? counts.begin() : counts.end(), stages);
  }
  return counts;
}

Settings with_widths(Settings settings, const Layout& full, int nodes, int stages, int width) {
  const bool keeps_lanes =
      full.lanes > 1 && width % full.lane_width == 0 && width <= full.stage_width();
  const int lanes = keeps_lanes ? width / full.lane_width : std::gcd(full.lanes, width);
  const bool whole_experts = full.expert_sets > 1 && full.expert_sets == full.stage_width();
  settings.node = {.count = nodes};
  LayoutSettings& flags = settings.layout;
  flags.tp = settings.dialect == Dialect::kVllm ? width / lanes : width;
  flags.dp = lanes;
  flags.ep = whole_experts ? width : std::gcd(full.expert_sets, width);
  flags.pp = stages;
  if (stages != full.stages()) flags.layer_partition.clear();
  // These were written for another number of ranks.
  flags.balancing.placement.clear();
  flags.balancing.physical_experts.reset();
  return settings;
}

// Throws an input error if the flags allow no layout, the kernels lack its shapes, or the weights
// do not fit.
CellShape shape_of(const Settings& settings, const Model& model, Device kind,
                   const DeviceReport& device) {
  CellShape shape{.layout = resolve_layout(settings, model, kind)};
  const Layout& layout = shape.layout;
  shape.placement = resolve_placement(settings.layout.balancing, model.facts(), layout);
  int32_t pages = INT32_MAX;
  // Earlier ranks take the remainders, so the first of each stage is the fullest.
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const Program program = model.build(layout, layout.rank_at({.stage = stage})).program;
    if (kind == Device::kCuda) cuda::check_ops(program, layout.limits);
    pages = std::min(pages, resolve_budget(settings).estimate_pools(layout, program, device).pages);
  }
  shape.cache_tokens = int64_t{pages} * layout.limits.page_size;
  return shape;
}

}  // namespace

std::string obstacle_to_shrinking(const Settings& settings, const Layout& full) {
  if (settings.failures.policy.min_nodes >= full.nodes) return "--min-nodes asks for all";
  if (full.deterministic()) return "deterministic inference gives other bits in another layout";
  if (full.role != CellRole::kWhole) return "a prefill or decode cell keeps its layout";
  return {};
}

std::optional<CellShape> resolve_smaller_shape(const Settings& settings, const Model& model,
                                               const Layout& full, int nodes,
                                               const DeviceReport& device) {
  if (!obstacle_to_shrinking(settings, full).empty() || nodes < settings.failures.policy.min_nodes)
    return {};
  const int ranks = full.world_size() / full.nodes * nodes;
  const int64_t least_tokens = std::min({kLeastCacheTokens, int64_t{full.limits.context_length},
                                         settings.layout.max_total_tokens.value_or(INT64_MAX)});
  for (const int stages : stage_counts_to_try(full, ranks)) {
    try {
      CellShape shape = shape_of(with_widths(settings, full, nodes, stages, ranks / stages), model,
                                 full.device, device);
      if (shape.layout.lanes <= full.lanes && shape.cache_tokens >= least_tokens) return shape;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
    }
  }
  return {};
}

}  // namespace lockstep
