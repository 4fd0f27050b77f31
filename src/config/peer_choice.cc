#include "config/peer_choice.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr int32_t kDirectRowsWithoutGraphs = 256;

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

bool wants_device_initiated(const LayoutSettings& flags, const ModelFacts& model,
                            const Layout& layout) {
  return flags.exchange != RequestedExchange::kGather && !insists_on_counting(flags) &&
         model.experts > 0 && layout.stage_width() > 1;
}

bool has_gpu_all_reduce(const Layout& layout) {
  return layout.device == Device::kCuda && layout.lane_width > 1;
}

std::string all_reduce_obstacle(const LayoutSettings& flags, const Layout& layout) {
  return flags.custom_all_reduce ? peer_obstacle(layout, layout.lane_width, "lane")
                                 : "--disable-custom-all-reduce is given";
}

}  // namespace

void resolve_communication(const LayoutSettings& flags, const ModelFacts& model, Layout& layout) {
  PeerPaths& paths = layout.peer_paths;
  if (has_gpu_all_reduce(layout) && all_reduce_obstacle(flags, layout).empty()) {
    paths.all_reduce_tokens =
        static_cast<int32_t>(kMostPeerSumBytes / (model.hidden * size_of(layout.activation_dtype)));
  }
  if (!has_whole_experts(layout) || flags.exchange == RequestedExchange::kGather) return;
  if (insists_on_counting(flags)) layout.graph_buckets.clear();
  if (wants_device_initiated(flags, model, layout) && exchange_obstacle(layout).empty()) {
    const int32_t tokens = std::max(layout.graph_buckets.empty() ? 0 : layout.graph_buckets.back(),
                                    std::min(layout.limits.max_running, kDirectRowsWithoutGraphs));
    paths.exchange_tokens = static_cast<int32_t>(round_up(tokens, layout.lane_width));
  }
  if (layout.graph_buckets.empty() || paths.exchange_tokens > 0) {
    layout.exchange = ExchangeForm::kCounted;
  }
}

std::vector<std::string> describe_paths(const LayoutSettings& flags, const ModelFacts& model,
                                        const Layout& layout) {
  std::vector<std::string> notes;
  if (layout.peer_paths.all_reduce_tokens > 0) {
    notes.push_back(fmt::format("all-reduces of up to {} go through peer memory",
                                format_bytes(kMostPeerSumBytes)));
  } else if (has_gpu_all_reduce(layout)) {
    notes.push_back("all-reduces go through NCCL: " + all_reduce_obstacle(flags, layout));
  }
  if (layout.peer_paths.exchange_tokens > 0) {
    notes.push_back(fmt::format(
        "the expert exchange is device-initiated, through peer memory and with {} dispatch, in "
        "steps of up to {} tokens a lane",
        model.dispatches_fp8(layout.device) ? "FP8" : name_of(layout.activation_dtype),
        layout.peer_paths.exchange_tokens));
  } else if (wants_device_initiated(flags, model, layout)) {
    notes.push_back("the expert exchange is not device-initiated: " + exchange_obstacle(layout));
  }
  return notes;
}

}  // namespace lockstep
