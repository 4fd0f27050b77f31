#include "cluster/random_layout.h"

#include <map>
#include <numeric>

#include "cluster/simulated_cell.h"

namespace lockstep::test {
namespace {

constexpr int32_t kPageSize = 4;
constexpr int32_t kExperts = 16;  // Of the model, which has 4 layers.

}  // namespace

Layout random_layout(Timeline& time, bool large) {
  Layout layout{.device = time.pick({Device::kCpu, Device::kCuda})};
  const int stages = time.pick({1, 1, 2, 4});
  layout.lane_width = large ? time.pick({1, 8}) : time.pick({1, 2, 4});
  layout.lanes = large ? 320 / stages / layout.lane_width : time.pick({1, 1, 2, 3});
  for (int stage = 0; stage < stages; ++stage)
    layout.stage_layers.push_back(split(4, stages, stage));
  if (layout.stage_width() > 1 && time.chance(0.6)) {
    layout.expert_sets = layout.stage_width();
    layout.exchange = ExchangeForm::kCounted;
  }
  layout.nodes = std::gcd(layout.world_size(), large ? 40 : time.pick({1, 2, 4, 6}));
  const int64_t node_ranks = layout.ranks_of_node(0).size();
  if (layout.exchange == ExchangeForm::kCounted) {
    if (layout.nodes % stages == 0) layout.rail_nodes = layout.nodes / stages;
    if (layout.lanes > 1 && layout.rails() <= kMostPeers && node_ranks % layout.rails() == 0) {
      layout.peer_paths.exchange_tokens = time.pick({0, 4, 4});
      if (layout.rail_nodes > 1 && layout.peer_paths.any())
        layout.overlap_tokens = time.pick({0, 2});
    }
    if (!large && time.chance(0.5)) layout.balancing = {2 * kExperts, 1 + time.below(20), 1};
  }
  layout.groups = make_groups(layout);
  if (layout.device == Device::kCuda && layout.lane_width > 1 &&
      node_ranks % layout.lane_width == 0) {
    layout.peer_paths.all_reduce_tokens = time.pick({0, 8});
  }
  const int slots = 1 + time.below(6);
  layout.limits = {.page_size = kPageSize,
                   .context_length = kPageSize * SimulatedCell::kLeastPages,
                   .max_running = slots,
                   .max_step_tokens = slots + time.below(16),
                   .max_samples = slots + time.below(4),
                   .steps_in_flight = stages + time.below(2)};
  layout.cache = {
      .reuse_prefixes = time.chance(0.7), .host_ratio = time.pick({0.0, 2.0}), .poison = true};
  return layout;
}

// The limits size only buffers, which nothing here reads.
std::span<const Program> programs_for(Layout layout) {
  static const Model model(read_model_source("tests/reference/deepseek_v3"));
  static std::map<uint64_t, std::vector<Program>> built;
  layout.nodes = 1;
  layout.left_out_nodes.clear();
  layout.cache = {};
  layout.balancing.interval = std::min(layout.balancing.interval, 1);
  layout.limits = {kPageSize, 64, 8, 32, 16};
  std::vector<Program>& programs = built[layout.hash()];
  for (auto rank = static_cast<int32_t>(programs.size()); rank < layout.world_size(); ++rank) {
    programs.push_back(model.build(layout, {rank}).program);
  }
  return programs;
}

ExpertPlacement placement_for(const Layout& layout) {
  return {4, default_placement(kExperts, layout.balancing.physical_experts, layout.stage_width())};
}

std::optional<CellShape> smaller_shape(Layout layout, int nodes) {
  // Of 320 ranks, one smaller shape is enough to build Programs for.
  const bool wanted = layout.world_size() < 320 || 2 * nodes == layout.nodes;
  if (!wanted || layout.lanes * nodes % layout.nodes != 0) return {};
  layout.lanes = layout.lanes * nodes / layout.nodes;
  layout.nodes = nodes;
  layout.rail_nodes = 1;
  layout.overlap_tokens = layout.peer_paths.exchange_tokens = 0;
  if (layout.expert_sets > 1) layout.expert_sets = layout.stage_width();
  if (layout.stage_width() == 1) {
    layout.exchange = ExchangeForm::kGathered;
    layout.balancing = {};
  }
  layout.groups = make_groups(layout);
  return CellShape{
      .layout = layout, .placement = placement_for(layout), .programs = programs_for(layout)};
}

}  // namespace lockstep::test
