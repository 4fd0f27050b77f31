#include "config/peer_choice.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "config/balancing.h"
#include "config/speculation.h"

namespace lockstep {
namespace {

constexpr int32_t kDirectRowsWithoutGraphs = 256;
constexpr int32_t kLeastOverlapTokens = 128;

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

// Or 1, if it does not consist of whole nodes that a rail can join.
int nodes_of_stage(const Layout& layout) {
  const bool whole = layout.nodes % layout.stages() == 0;
  return whole && layout.nodes / layout.stages() <= kMostRailNodes ? layout.nodes / layout.stages()
                                                                   : 1;
}

std::string exchange_obstacle(const Layout& layout) {
  if (!has_whole_experts(layout)) return "experts are sliced over several ranks";
  if (layout.lanes == 1) return "with one lane, every rank has every token already";
  if (nodes_of_stage(layout) == 1) return peer_obstacle(layout, layout.stage_width(), "stage");
  return peer_obstacle(layout, layout.stage_width() / nodes_of_stage(layout), "node");
}

bool wants_device_initiated(const LayoutSettings& flags, const ModelFacts& model,
                            const Layout& layout) {
  return flags.exchange != RequestedExchange::kGather && !insists_on_counting(flags) &&
         model.experts > 0 && layout.stage_width() > 1;
}

// Each micro-batch reads all the weights, and a small step has too little traffic to make up for
// that. Ranks that share a GPU, and those on CPUs, are for trials.
int32_t resolve_overlap(const LayoutSettings& flags, const Layout& layout) {
  if (!flags.micro_batches || layout.rail_nodes == 1) return 0;
  const bool trial = layout.device == Device::kCpu || flags.share_gpus;
  const int32_t tokens = std::max(flags.least_overlap_tokens, trial ? 2 : kLeastOverlapTokens);
  return tokens <= std::min(layout.peer_paths.exchange_tokens, layout.limits.max_decode_rows())
             ? tokens
             : 0;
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
    int32_t tokens = std::min(layout.limits.max_decode_rows(), kDirectRowsWithoutGraphs);
    for (const GraphShape graph : layout.graphs()) tokens = std::max(tokens, graph.tokens());
    paths.exchange_tokens = static_cast<int32_t>(round_up(tokens, layout.lane_width));
  }
  if (layout.graph_buckets.empty() || paths.exchange_tokens > 0) {
    layout.exchange = ExchangeForm::kCounted;
    layout.rail_nodes = nodes_of_stage(layout);
  }
  layout.overlap_tokens = resolve_overlap(flags, layout);
}

std::vector<std::string> describe_paths(const LayoutSettings& flags, const ModelFacts& model,
                                        const Layout& layout) {
  std::vector<std::string> notes = describe_speculation(flags.speculation, layout.speculation);
  if (layout.deterministic()) notes.emplace_back("a request gives the same bits in any batch");
  if (layout.peer_paths.all_reduce_tokens > 0) {
    notes.push_back(fmt::format("all-reduces of up to {} go through peer memory",
                                format_bytes(kMostPeerSumBytes)));
  } else if (has_gpu_all_reduce(layout)) {
    notes.push_back("all-reduces go through NCCL: " + all_reduce_obstacle(flags, layout));
  }
  const std::string_view values =
      model.dispatches_fp8(layout.device) ? "FP8" : name_of(layout.activation_dtype);
  if (layout.rail_nodes > 1) {
    notes.push_back(
        fmt::format("a token goes once to each node that holds any of its experts, in {}", values));
  }
  if (layout.peer_paths.exchange_tokens > 0) {
    notes.push_back(fmt::format(
        "the expert exchange is device-initiated, through peer memory and with {} dispatch, in "
        "steps of up to {} tokens a lane",
        layout.deterministic() ? name_of(layout.activation_dtype) : values,
        layout.peer_paths.exchange_tokens));
  } else if (wants_device_initiated(flags, model, layout)) {
    notes.push_back("the expert exchange is not device-initiated: " + exchange_obstacle(layout));
  }
  if (layout.overlap_tokens > 0) {
    notes.push_back(fmt::format("decode steps of {} tokens a lane or more run as two micro-batches",
                                layout.overlap_tokens));
  } else if (flags.micro_batches) {
    notes.push_back(
        fmt::format("no step runs as two micro-batches, which pay only with a device-initiated "
                    "exchange between nodes, from {} tokens a lane on",
                    std::max(flags.least_overlap_tokens, kLeastOverlapTokens)));
  }
  if (auto note = describe_balancing(flags.balancing, layout)) notes.push_back(std::move(*note));
  return notes;
}

}  // namespace lockstep
