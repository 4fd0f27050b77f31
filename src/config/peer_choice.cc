#include "config/peer_choice.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr int32_t kDirectRowsWithoutGraphs = 256;
constexpr int64_t kColsPerScale = 128;

// Why groups of `width` consecutive ranks cannot use peer memory; empty if they can.
std::string peer_obstacle(const Layout& layout, int width, std::string_view group) {
  if (layout.ranks_of_node(0).size() % width != 0) return fmt::format("a {} spans nodes", group);
  return width > kMostPeers ? fmt::format("a {} has more than {} ranks", group, kMostPeers) : "";
}

// Sliced experts need every token on every rank, so only whole ones can use an all-to-all.
bool has_whole_experts(const Layout& layout) {
  return layout.expert_sets > 1 && layout.expert_sets == layout.stage_width();
}

bool insists_on_counting(const LayoutSettings& flags) {
  return flags.exchange == RequestedExchange::kAllToAll || flags.deepep_normal;
}

std::string exchange_obstacle(const Layout& layout) {
  if (!has_whole_experts(layout)) return "experts are sliced over several ranks";
  if (layout.lanes == 1) return "with one lane, every rank has every token already";
  return peer_obstacle(layout, layout.stage_width(), "stage");
}

// FP8 experts round their input in the same way, so there it costs nothing to do so before sending.
bool experts_take_fp8(const Model& model, const Layout& layout) {
  const Program program =
      model.build(layout, layout.rank_at({.stage = layout.stages() - 1})).program;
  return std::ranges::any_of(program.ops, [&](const Op& op) {
    const auto* experts = std::get_if<op::Experts>(&op.body);
    return experts != nullptr && program[experts->routed.gate_up].dtype == DType::kF8E4M3 &&
           program[experts->in].cols % kColsPerScale == 0;
  });
}

std::string choose_all_reduce(const LayoutSettings& flags, const Layout& layout, PeerPaths& paths) {
  const std::string obstacle = flags.custom_all_reduce
                                   ? peer_obstacle(layout, layout.lane_width, "lane")
                                   : "--disable-custom-all-reduce is given";
  if (!obstacle.empty()) return "all-reduces go through NCCL: " + obstacle;
  paths.all_reduce = true;
  return fmt::format("all-reduces of up to {} go through peer memory",
                     format_bytes(kMostFusedSumBytes));
}

std::string choose_exchange(const Model& model, const Layout& layout, PeerPaths& paths) {
  if (const std::string obstacle = exchange_obstacle(layout); !obstacle.empty()) {
    return "the expert exchange is not device-initiated: " + obstacle;
  }
  const int32_t tokens = std::max(layout.graph_buckets.empty() ? 0 : layout.graph_buckets.back(),
                                  std::min(layout.limits.max_running, kDirectRowsWithoutGraphs));
  paths.exchange_rows = static_cast<int32_t>(ceil_div(tokens, layout.lane_width));
  paths.fp8_dispatch = experts_take_fp8(model, layout);
  return fmt::format(
      "the expert exchange is device-initiated, through peer memory and with {} dispatch, in steps "
      "of up to {} tokens a lane",
      paths.fp8_dispatch ? "FP8" : "bfloat16", paths.exchange_rows * layout.lane_width);
}

}  // namespace

void resolve_exchange(const LayoutSettings& flags, Layout& layout) {
  if (!has_whole_experts(layout) || flags.exchange == RequestedExchange::kGather) return;
  if (insists_on_counting(flags)) layout.graph_buckets.clear();
  if (layout.graph_buckets.empty() || exchange_obstacle(layout).empty()) {
    layout.exchange = ExpertExchange::kAllToAll;
  }
}

PeerChoice choose_peer_paths(const LayoutSettings& flags, const Model& model,
                             const Layout& layout) {
  PeerChoice choice;
  if (layout.device != Device::kCuda) return choice;
  if (layout.lane_width > 1) choice.notes.push_back(choose_all_reduce(flags, layout, choice.paths));
  if (flags.exchange != RequestedExchange::kGather && !insists_on_counting(flags) &&
      model.facts().experts > 0 && layout.stage_width() > 1) {
    choice.notes.push_back(choose_exchange(model, layout, choice.paths));
  }
  return choice;
}

}  // namespace lockstep
